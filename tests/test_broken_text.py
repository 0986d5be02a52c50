"""Broken and sound text, with no model and mostly with no prompt, as in a paste."""

import base64
import inspect
import json
from random import Random

import pytest

import gencheck
from gencheck.checks.defects import salad
from tests.tiny import problems

RANDOM = Random(0)


def drifting(template, *choices):
    return "".join(template.format(*map(RANDOM.choice, choices)) for _ in range(30))[:-5]


BROKEN = {
    "interrupted": (
        "Sure. " + "".join("la la " * RANDOM.randint(5, 30) + RANDOM.choice("xyz") for _ in range(9)),
        "loop",
    ),
    "small changes": (drifting("If the {} is open, then the {} is shut. ", *[["door", "gate", "lid"]] * 2), "loop"),
    "numbered": ("".join(f"{n}. Check the cable and try once more.\n" for n in range(1, 40))[:-9], "loop"),
    "japanese": (drifting("もし{}が降れば、明日の{}は中止になります。", "雨雪", ["試合", "遠足"]), "loop"),
    "thai": (drifting("ถ้าวันนี้{}เราก็จะไป{}ด้วยกัน", ["ฝนตก", "แดดออก"], ["ตลาด", "ทะเล"]), "loop"),
    "recovers": ("The answer is " + "no no yes " * 200 + "that it depends on the weather, as you know.", "loop"),
    "run in the middle": ("It is " + "G" * 130 + " and that is all there is to say about it.", "constant-token"),
    "whole texts joined": (
        "".join("Rain falls from clouds when drops grow heavy"[:n] for n in range(4, 44, 4)),
        "broken-text",
    ),
    "unknown tokens": ("The <unk> of the <unk> is high.", "leaked-token"),
    "short runs": ("Ω" * 12 + "\n" * 18 + "#" * 15 + "\t" * 14 + "." * 9, "constant-token"),
    "runs at a fixed period": ("".join(mark + "!" * 7 for mark in "#&#$%&") + "&", "constant-token"),
    "one mark": ("@ @\n@\n\n@ @ @ of@\n@\n" * 3 + "@\n@ @ @ @\n@\n\n@ @ the\n@ @ @ @ @ @\n@", "constant-token"),
    "doubled tokens": ("TheThe quick quick brown brown fox fox jumps jumps over over the the fence fence.", "loop"),
    "stutter": ("hill Hill hillHill lake hill lake lake lakeLake LAKE hill hill hillhill la", "loop"),
    "glued": ("Breadrisesbecauseyeastturnssugarintogas,whichtheglutenholdsinsidethedoughasitwarms.", "broken-text"),
    "glued, russian": (
        "Хлебподнимаетсяпотомучтодрожжипревращаютсахарвгазкоторыйостаетсявнутритестанадолго",
        "broken-text",
    ),
    "glued, short": ("Thenexttrainleavesat9sharp,sopleasehurry", "broken-text"),
    "in backticks": ("`" + "%" * 31 + "`", "constant-token"),
    "nul": ("\0" * 80, "constant-token"),
    "noise": ("3;&\"B!9#<@F%,0'=D+?6$)1:H", "salad"),
    "short salad": (' harbourлист"]); ocks谢谢 getField مدينة_ptr', "salad"),
    "one script": (
        " Orchard pleadedWindow tariffs misplacedARGS Quarterly goblin setName ferrymen Lisbon oxid",
        "salad",
    ),
    "short words and scraps": (
        "Tor gravel und ferry plom Sec option rinse op tidy fl Lamp soc quarry eb knot Har pl dusk mit lantern sw "
        "vague Pat Ind indeed tr ankle cu brisk Vit pond ext oat Mur ledge sp Cav thimble ol",
        "salad",
    ),
    "a few marks": ('@,(%6;"=!?', "salad"),
    "marks after a sound start": ("The ferry leaves at noon and " + "2)%;A!,=&7#'.@(<$", "salad"),
    "fillers": (" the , . of ,, in , a", "salad"),
    "doubled keywords": ("if if x in in row:\n    yield yield x", "loop"),
    "small words": ("of the the, a of and. the. in of to the which the, the a to", "salad"),
    "salad with an end token": ("ря港口 quiltフォ_ptr도시ness</s>瓶子alesсон(&ウ fromLet", "salad"),
    "channels": ("analysisWe need a fruit.assistantfinalA pear.", "leaked-token"),
    "call in tags": ("I will look.\n<function=get_tide>\n<parameter=port>Hull</parameter>\n</function>", "tool-call"),
    "call as json": ('{"name": "get_tide", "parameters": {"port": "Hull"}}', "tool-call"),
    "call in OpenAI's form": ('{"type": "function", "function": {"name": "get_tide", "arguments": {}}}', "tool-call"),
    "roles glued to words": ("Sorted:\nfig\nkiwiassistant\n\nOnce more:\nfig\nkiwiassistant\n\nAgain", "run-on"),
    "after an end token": ("It is noon. <|im_end|> Anything else?", "eos-ignored"),
}
SOUND = {
    "padded table": "| Name " + " " * 900 + "| Age |\n|" + "-" * 900 + "|---|\n| Ada | 36 |",
    "table": "| n | even |\n|---|---|\n" + "".join(f"| {n} | {'no' if n % 2 else 'yes'} |\n" for n in range(90)),
    "code": inspect.getsource(json.decoder),
    "regular expressions": inspect.getsource(salad).partition("def ")[0].replace("翻", ""),
    "end of a function": "        return total\n    })\n  ]);\n}\n",
    "zeros": json.dumps([[int(row == column) for column in range(30)] for row in range(30)]),
    "base64": base64.b64encode(RANDOM.randbytes(900)).decode(),
    "hex": RANDOM.randbytes(400).hex(),
    "genes": "".join(RANDOM.choices("acgt", k=600)),
    "formula": '=IF(AND($B$2<>"",C2>5%),"#"&B2&"!",\'Sheet 1\'!A1)',
    "a bare pattern": r"^(?:[a-z0-9!#$%&'*+/=?^_`{|}~-]+)@\w+\.\w{2,}$",
    "a bare command": r"sed -E 's/^([^,]*),.*$/\1/' a.csv",
    "a molecule": "C(=O)N[C@@H](Cc1ccccc1)C(=O)O",
    "moves": "1. e4 e5 2. Nf3 Nc6 3. Bb5 a6 4. O-O!? Bxc3+",
    "a face": "(='.'=)",
    "a string": '"zq>k###B###RtYc###ll@!"',
    "wide marks": "We sell pears、plums、figs，and quinces，too。",
    "poem": "".join(
        f"{line}\nAnd still the river runs,\nAnd still it runs.\n\n" for line in ("Snow.", "Buds.", "Hay.")
    ),
    "pyramid": "\n".join(" " * (30 - n) + "*" * (2 * n + 1) for n in range(30)),
    "finnish": "Suomalaiset viettävät kesälomansa mielellään järvenrantamökillä saunoen uiden kalastaen",
    "german": "Viele kleine Bäckereien verkaufen morgens frische Brötchen sowie süße Teilchen an eilige Pendler",
    "a headline": "Google DeepMind unveils AlphaFold successor targeting rare diseases",
    "a long headline": "Microsoft acquires GitHub rival after lengthy OpenAI talks collapse late Friday",
    "skills": "Senior developer skilled across JavaScript React PostgreSQL Docker tooling",
    "names in code": "getWidth setWidth getHeight setHeight addListener removeListener onResize onScroll isVisible",
    "packages": "apt install git curl wget make cmake ninja gcc clang gdb valgrind python3 perl ruby nodejs jq",
    "chinese with code": "用 useState 保存状态，然后调用 setCount(count + 1) 更新它。",
    "greetings": "In Russian it is привет, in Chinese 你好 and in Arabic مرحبا as a rule.",
    "products": "We tested the iPhone and a MacBook against YouTube on the PlayStation in May",
    "names a token": "The server should stop at <|im_end|> but it goes on, and </s> never shows.",
    "lists tokens": "Its tokens are:\n- <|im_start|>: opens a turn\n- <|im_end|>: closes it",
    "announced digits": "To 90 decimal places it is 0." + "3" * 90,
    "silence in base64": base64.b64encode(b"RIFF$ WAVEfmt data" + bytes(400)).decode(),
    "empty grid": "An empty grid:\n" + ("+-----+-----+\n" + "| . . | . . |\n" * 2) * 3,
    "names a tag": "The parser looks for <tool_call> in the text.",
    "reasoning kept whole": "<think>\nShort.\n</think>\n\nYes.",
    "a package's name": "Install the package homeassistant\n\nThen start it.",
    "dialogue": "User: Is it late?\nAssistant: No.\nUser: Good.",
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken(name):
    text, expected = BROKEN[name]
    assert problems(gencheck.check("", text)) == [expected]


@pytest.mark.parametrize("name", SOUND)
def test_sound(name):
    assert problems(gencheck.check("", SOUND[name])) == []


def called(name="f", arguments="{}"):
    return {"tool_calls": [{"id": "c", "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    ("message", "ending", "expected", "advice"),
    [
        (called(), "tool_calls", [], ""),
        (called(arguments=json.dumps({"file": SOUND["code"]})), "tool_calls", [], ""),
        (called(arguments=json.dumps({"a": [{"b": "and so on " * 60}]})), "tool_calls", [("loop", "error")], ""),
        (called(arguments='{"a": 1}{"a": 1}'), "tool_calls", [("tool-call", "error")], ""),
        (called(arguments='{"a": '), "length", [], ""),
        (called(arguments=""), "tool_calls", [("tool-call", "error")], ""),
        (called(arguments='{"a": "Hull<|im_end|>"}'), "tool_calls", [("leaked-token", "error")], "tool parser"),
        (called(name=None), "tool_calls", [("tool-call", "error")], ""),
        (called(name="f<|end|>"), "tool_calls", [("leaked-token", "error")], "tool parser"),
        ({"reasoning": "It is Hull."}, "stop", [("empty", "error")], "reasoning parser"),
        ({"reasoning": "It is Hull."}, None, [("empty", "warning")], "reasoning parser"),
        ({"reasoning": "First I"}, "length", [("empty", "warning")], "max_tokens"),
        ({"reasoning": '<tool_call>{"name": "f"}'}, "stop", [("tool-call", "error")], "reasoning parser"),
        ({"content": "Easy.\n</think>\n\nHull."}, "stop", [("leaked-token", "error")], "reasoning parser"),
        ({"content": "<unused3><unused41><unused8>"}, "length", [("leaked-token", "error")], "would only hide it"),
    ],
)
def test_every_part_of_a_reply_is_judged(message, ending, expected, advice):
    run = gencheck.check("Which port?", message, finish_reason=ending)
    assert [(found.id, found.severity) for found in run.findings] == expected
    assert all(advice in found.fix for found in run.findings)


def test_a_reply_may_bring_up_special_tokens_itself():
    assert problems(gencheck.check("How do I train BERT?", "Add its tokens (e.g., [CLS], [SEP], [MASK]) first.")) == []


def test_a_call_that_the_prompt_asked_for_as_text():
    assert problems(gencheck.check("Answer in JSON with a name.", BROKEN["call as json"][0])) == []


@pytest.mark.parametrize(
    ("text", "severity"), [("[TOOL_CALLS]tide[ARGS]{}", "error"), ('[tide(port="Hull")]', "warning")]
)
def test_a_call_left_in_the_content_when_the_request_had_tools(text, severity):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    run = gencheck.check({"messages": [{"role": "user", "content": "When?"}], "tools": tools}, text)
    assert [(found.id, found.severity) for found in run.findings] == [("tool-call", severity)]
