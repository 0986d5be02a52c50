"""The format of calls and reasoning is learnt from the template alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.checks.chat.forced_texts import NOTE_TOOLS, forced_calls, forced_reasoning
from gencheck.model.calls import read_calls
from gencheck.model.card import read_card
from gencheck.model.turns import reply
from gencheck.records.message import ToolCall
from gencheck.records.request import Request
from rig.paths import HOME, converter
from tests.chat.templates import CALLS, KEEPS_OLD, OPENS, template, thinking, with_template

FUNCTIONS = Request(tools=NOTE_TOOLS).functions
# Written out here, so that the reader is not tested against its own writer alone.
WRITTEN = {
    "JSON in tags": '<tool_call>\n{"name": "save_note", "arguments": {"text": "12", "copies": 7}}\n</tool_call>',
    "bare JSON": '{"name":"save_note","parameters":{"text":"12","copies":7}}',
    "a JSON list": '[TOOL_CALLS][{"name": "save_note", "arguments": {"text": "12", "copies": 7}, "id": "a1b2c3d4e"}]',
    "the name as a key": '<use>[{"save_note": {"text": "12", "copies": 7}}]</use>',
    "the name, then JSON": '[TOOL_CALLS]save_note[ARGS]{"text": "12", "copies": 7}',
    "a numbered name": '<calls><one>fn.save_note:3<with>{"text": "12", "copies": 7}</one></calls>',
    "a tag for each argument": "<tool_call><function=save_note><parameter=text>12</parameter>"
    "<parameter=copies>\n7\n</parameter></function></tool_call>",
    "key and value tags": "<do>save_note<k>text</k><v>12</v><k>copies</k><v>7</v></do>",
    "Python": '<py>[save_note(text="12", copies=7)]</py>',
}


@pytest.fixture(scope="module")
def card_with(tiny, tmp_path_factory):
    return lambda source: read_card(with_template(tiny, source, tmp_path_factory.mktemp("card") / "model"))


@pytest.fixture(scope="module")
def cards(card_with):
    return {shape: card_with(template(calls)) for shape, calls in CALLS.items()}


def values_in(text, card):
    read = read_calls(text, card.chat_format.calls, FUNCTIONS)
    return read and [(call.name, call.values) for call in read.calls]


@pytest.mark.parametrize("shape", CALLS)
def test_a_call_is_read_in_each_shape(cards, shape):
    assert values_in(WRITTEN[shape], cards[shape]) == [("save_note", {"text": "12", "copies": 7})]
    assert values_in(WRITTEN[shape].partition("copies")[0], cards[shape]) is None
    assert values_in("I could use save_note for that.", cards[shape]) is None
    assert len(forced_calls(cards[shape], None)) >= 7


notes = st.fixed_dictionaries(
    {"text": st.from_regex(r"[\w]([\w ]{0,12}\w)?", fullmatch=True)},
    optional={"copies": st.integers(), "place": st.fixed_dictionaries({"locked": st.booleans()})},
)


@given(st.sampled_from(list(CALLS)), st.lists(notes, min_size=1, max_size=3))
def test_what_the_template_writes_reads_back(cards, shape, several):
    turn = reply("", *(ToolCall.of("save_note", note) for note in several))
    text = cards[shape].turn_writer({"tools": NOTE_TOOLS}).answer(turn)
    assert values_in(text, cards[shape]) == [("save_note", note) for note in several]


@given(st.sampled_from(list(CALLS)), st.integers(0, 120), st.integers(0, 9), st.text('<>[]{}"=,\\ a1', max_size=6))
def test_a_damaged_call_never_raises(cards, shape, place, lost, added):
    found = values_in(WRITTEN[shape][:place] + added + WRITTEN[shape][place + lost :], cards[shape])
    assert all(name == "save_note" and isinstance(values, dict) for name, values in found or ())


def test_a_template_that_only_describes_calls_has_no_format(card_with):
    format = card_with(template(calls="")).chat_format
    assert (format.takes_tools, format.calls) == (True, None)
    assert not card_with(template(tools="")).chat_format.takes_tools


@pytest.mark.parametrize(
    ("source", "switch", "written"),
    [
        (thinking(), "enable_thinking", "<think>\nThree and four make seven.\n</think>\n\nIt is 7."),
        (thinking(opening=OPENS), None, "Three and four make seven.\n</think>\n\nIt is 7."),
        (
            template(thought=KEEPS_OLD.replace("<think>", "[THINK]").replace("</think>", "[/THINK]")),
            None,
            "[THINK]\nThree and four make seven.\n[/THINK]\n\nIt is 7.",
        ),
    ],
    ids=["a switch", "opened by the prompt", "other tags"],
)
def test_reasoning(card_with, source, switch, written):
    card = card_with(source)
    assert card.chat_format.thinking_switch == switch
    assert forced_reasoning(card, None)["reasoning and an answer"].request.forced.whole == written


# For each public template that comes with llama.cpp's source: a call as that family documents it.
PUBLIC = {
    "Qwen-Qwen3-0.6B": WRITTEN["JSON in tags"],
    "ibm-granite-granite-4.0": WRITTEN["JSON in tags"],
    "meta-llama-Llama-3.1-8B-Instruct": WRITTEN["bare JSON"],
    "mistralai-Mistral-Nemo-Instruct-2407": WRITTEN["a JSON list"],
    "mistralai-Ministral-3-14B-Reasoning-2512": WRITTEN["the name, then JSON"],
    "Qwen3-Coder": WRITTEN["a tag for each argument"],
    "GLM-4.7-Flash": "<tool_call>save_note<arg_key>text</arg_key><arg_value>12</arg_value>"
    "<arg_key>copies</arg_key><arg_value>7</arg_value></tool_call>",
    "MiniMax-M2": '<minimax:tool_call><invoke name="save_note"><parameter name="text">12</parameter>'
    '<parameter name="copies">7</parameter></invoke></minimax:tool_call>',
    "moonshotai-Kimi-K2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.save_note:0"
    '<|tool_call_argument_begin|>{"text": "12", "copies": 7}<|tool_call_end|><|tool_calls_section_end|>',
    "deepseek-ai-DeepSeek-V3.2": '<|DSML|function_calls><|DSML|invoke name="save_note">'
    '<|DSML|parameter name="text" string="true">12</|DSML|parameter><|DSML|parameter name="copies" string="false">7'
    "</|DSML|parameter></|DSML|invoke></|DSML|function_calls>".replace("|", "\uff5c"),
    "openai-gpt-oss-120b": " to=functions.save_note<|channel|>commentary json<|message|>"
    '{"text":"12","copies":7}<|call|>',
    "google-gemma-4-31B-it": '<|tool_call>call:save_note{copies:7,text:<|"|>12<|"|>}<tool_call|><|tool_response>',
}


@pytest.mark.long
@pytest.mark.parametrize("name", PUBLIC)
def test_public_templates(card_with, name):
    converter()
    card = card_with((HOME / "llama.cpp-source" / "models" / "templates" / f"{name}.jinja").read_text())
    assert values_in(PUBLIC[name], card) == [("save_note", {"text": "12", "copies": 7})]
