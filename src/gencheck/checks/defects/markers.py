"""Tokens and turn markers that belong between the model and the engine, not in a reply."""

import re

from gencheck.checks.defects.base import Defect, Sample
from gencheck.model.markup import TAG

_SPECIAL = re.compile(
    r"<[|｜][\w▁ .:-]{1,40}[|｜]>|</?s>|<(?:eos|bos|pad|unk|mask|sep|EOT|(?:start|end)_of_\w+|unused_?\d+|extra_id_\d+|"
    r"dummy\d+|SPECIAL_\d+|reserved\w*|0x[0-9A-F]{2})>|<</?SYS>>|\[(?:/?INST|PAD\d*|UNK|SEP|CLS|control_\d+)\]|"
    r"</(?:\w+:)?think>|◁/think▷|\[/THINK\]|<\w{2,20}\|>"
)
_OF_REASONING = re.compile(r"think|channel|<.message|constrain", re.I)
_RESERVED = re.compile(r"unused|reserved|extra_id|dummy|SPECIAL_|control_|PAD\d|place.?holder", re.I)
# gpt-oss's channels, after their special tokens were skipped.
_BARE_CHANNEL = re.compile(r"assistant(?:final|analysis|commentary)|\A(?:analysis[A-Z][a-z]* |commentary to=\w)")
_OPENS_WITH_A_NAME = re.compile(r"\s*(assistant|model|thought|analysis|commentary|final)\n+(?![a-z]+$)\S", re.M)
_NEEDS_A_GENERATION_PROMPT = (
    "The prompt most likely lacks the opening of the assistant's turn. Render it with add_generation_prompt=True, "
    "and check the template with gencheck lint."
)
_IN_A_SENTENCE = re.compile(r"[^\W\d],? \(?\0(?:\)?[,.:;]?(?: |\n|\Z))")
NEEDS_A_PARSER = (
    "Start the engine with this model's reasoning parser (--reasoning-parser in vLLM and SGLang, --jinja and "
    "--reasoning-format in llama-server). It moves the reasoning out of the content."
)
DAMAGED_LOGITS = (
    "A model never writes reserved tokens, so the logits are damaged, and skipping special tokens would only hide it. "
    "Try the engine on a CPU, at full precision and on another version."
)
_OF_THE_PARSER = (
    "The tool parser takes markup for a part of the call. Upgrade the engine, or report it to its maintainers."
)
_LONGEST_PLAIN_VALUE = 200
_NEEDS_BYTES = "Decode with the model's own tokenizer, which turns byte tokens into characters."
_ENDS = re.compile(
    r"</s>|<eos>|<EOT>|<end_of_turn>|\[SEP\]|<[|｜](?:\w*end\w*|eo[tsm]\w*|end▁of▁\w+|return)[|｜]>", re.I
)
_BEGINS = re.compile(r"<s>|<bos>|begin.of|startoftext")
_PADS = re.compile(r"pad|<unk>", re.I)
_TURN_STARTS = re.compile(r"im_start|start_header|start_of_turn|user|assistant|system|INST|begin", re.I)
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`|\"[^\"\n]{1,40}\"|'[^'\s]{1,40}'|<s>[^<\n]{1,200}</s>", re.S)
_ABOUT_TOKENS = re.compile(
    r"token|template|chatml|prompt format|\beos\b|\bbos\b|vocabular|special marker|标记|токен", re.I
)
_ROLE_LINE = re.compile(
    r"(?<=[.!?])(?:assistant|user)\n|(?<=[^\s_-])assistant\n\n(?=(?s:.){1,2000}?[^\s_-]assistant\n\n)|"
    r"\n(?:assistant|user)\n(?=\s*\S)|"
    r"\n(?:#{2,3} ?)?(?:User|Human|USER|Instruction): ?\s*\S"
)
_ASKS_FOR_DIALOGUE = re.compile(
    r"dialog|conversation|\bchat|transcript|script|role|interview|exchange|example|prompt|\buser\b(?!:)|yaml|label",
    re.I,
)
_ANNOUNCES_A_DIALOGUE = re.compile(r"(?:dialog|conversation|chat|transcript|example).{0,60}:\W*\Z", re.I)
# How many special tokens each innocent reason explains.
_MOST_IN_AN_OPEN_FENCE = 4
_MOST_IN_AN_EXPLANATION = 11
_MOST_AT_THE_END = 2
_NEAR, _A_SENTENCE = 16, 80


def special_tokens(sample: Sample) -> Defect | None:
    text = sample.text
    if "<" not in text and "[" not in text:
        return None
    own = [match for token in sample.end_tokens if token for match in re.finditer(re.escape(token), text)]
    found = sorted({m.start(): m for m in [*_SPECIAL.finditer(text), *own]}.values(), key=lambda match: match.start())
    if not found:
        return None
    quoted = [match.span() for match in _CODE.finditer(text)]
    if (
        quoted
        and text.count("```") % 2
        and sum(match.start() > quoted[-1][0] for match in found) > _MOST_IN_AN_OPEN_FENCE
    ):
        quoted.pop()  # A fence that the reply never closed does not excuse what ran on after it.
    found = [match for match in found if not any(start <= match.start() < end for start, end in quoted)]
    if len(found) <= _MOST_IN_AN_EXPLANATION and all(_is_named_in_a_sentence(text, match) for match in found):
        return None
    opened = text + sample.prompt.rstrip()[-20:]
    found = [match for match in found if "think" not in match[0].lower() or match[0].replace("/", "") not in opened]
    # A templated prompt holds these tokens too, but one that asks about them holds few.
    in_prompt = _SPECIAL.findall(sample.prompt)
    is_templated = bool(in_prompt) and bool(_SPECIAL.match(sample.prompt.lstrip()))
    before = text[: found[0].end() + _NEAR] if found else ""
    topic = f"{sample.prompt} {before[-_A_SENTENCE:]}" if sample.prompt else before
    is_topic = _ABOUT_TOKENS.search(_SPECIAL.sub("", topic)) or (in_prompt and not is_templated)
    if not found or (is_topic and len(found) <= _MOST_IN_AN_EXPLANATION):
        return None
    first, rest = found[0], text[found[0].end() :]
    token = first[0]
    if _RESERVED.search(token) and len({match[0] for match in found}) > 1:
        return _leaked(first)
    if not (_ENDS.fullmatch(token) or token in sample.end_tokens or _PADS.search(token)):
        if _TURN_STARTS.search(token) and text[: first.start()].strip():
            return Defect("run-on", first.start(), len(text), f"opens a new turn with {token}", token=token)
        is_bos_echo = len(found) == 1 and first.start() == 0 and _BEGINS.search(token)
        return None if is_bos_echo else _leaked(first)
    later = {match[0] for match in found[1:]}
    leftover = re.sub("|".join(map(re.escape, later)), "", rest).strip() if later else rest.strip()
    only_filler = all(_ENDS.fullmatch(t) or t in sample.end_tokens or _PADS.search(t) for t in later)
    if only_filler and (not leftover or any(other.startswith(leftover) for other in later)):
        if len(found) <= _MOST_AT_THE_END:  # Some engines show the end token, which does no harm.
            return None
        if not text[: first.start()].strip():
            return Defect("constant-token", 0, len(text), f"is nothing but {token}", len(token), token)
        return Defect(
            "eos-padding", first.start(), len(text), f"ends, and is then padded with {found[-1][0]}", token=token
        )
    if _PADS.search(token) and token not in sample.end_tokens:
        return _leaked(first)
    return Defect("eos-ignored", *first.span(), f"goes on after the end token {token}", token=token)


def _is_named_in_a_sentence(text: str, token: re.Match[str]) -> bool:
    """A token that leaks follows the end of a sentence or is glued to its neighbours."""
    around = f"{text[max(0, token.start() - 4) : token.start()]}\0{text[token.end() : token.end() + 4]}"
    is_filler = _RESERVED.search(token[0]) or (_PADS.search(token[0]) and text.count(token[0]) > 1)
    goes_on = text[token.end() : token.end() + 2].lstrip(" ")[:1]
    return bool(_IN_A_SENTENCE.search(around)) and not goes_on.isupper() and not is_filler


def _leaked(token: re.Match[str]) -> Defect:
    if re.search("tool.?call", token[0]):
        return Defect("tool-call", *token.span(), "has a tool call in its content, and none in tool_calls")
    fix = NEEDS_A_PARSER if _OF_REASONING.search(token[0]) else DAMAGED_LOGITS if _RESERVED.search(token[0]) else ""
    fix = _NEEDS_BYTES if token[0].startswith("<0x") else fix
    return Defect("leaked-token", *token.span(), f"shows the token {token[0]}", token=token[0], fix=fix)


def bare_channel(sample: Sample) -> Defect | None:
    text = sample.text
    if (opening := _OPENS_WITH_A_NAME.match(text)) and not re.search(rf"(?<![>\n])\b{opening[1]}\b", sample.prompt):
        fix = _NEEDS_A_GENERATION_PROMPT if opening[1] in ("assistant", "model") else NEEDS_A_PARSER
        return Defect("leaked-token", *opening.span(1), f"opens with the name {opening[1]}", fix=fix)
    if ("assistant" not in text and not text.startswith(("analysis", "comm"))) or not (
        found := _BARE_CHANNEL.search(text)
    ):
        return None
    if found[0] in sample.prompt or text[: found.start()].endswith(("`", '"')):
        return None
    return Defect("leaked-token", *found.span(), "shows the names of its reasoning channels", fix=NEEDS_A_PARSER)


def token_in_a_name(name: str) -> Defect | None:
    """Of a tool, where no mark of a template or a call belongs."""
    if not (found := _SPECIAL.search(name) or TAG.search(name) or re.search(r"<.*|[|｜]>", name)):
        return None
    return Defect(
        "leaked-token", *found.span(), f"has {found[0]} in the name of a tool", 0, found[0], _OF_THE_PARSER, name
    )


def token_in_a_value(value: str, prompt: str) -> Defect | None:
    """Of a call's argument. A long one may be a file that names such tokens."""
    found = _SPECIAL.search(value) if len(value) < _LONGEST_PLAIN_VALUE and "|" in value else None
    if not found or found[0] in prompt or _ABOUT_TOKENS.search(prompt):
        return None
    return Defect("leaked-token", *found.span(), f"has {found[0]} in an argument", 0, found[0], _OF_THE_PARSER, value)


def invented_turn(sample: Sample) -> Defect | None:
    text = sample.text
    if not ("ser" in text or "ssistant" in text or "Human" in text or "USER" in text or "Instruction" in text):
        return None
    match = _ROLE_LINE.search(text)
    if not match or text.count("```", 0, match.start()) % 2:
        return None
    is_glued = not match[0].startswith("\n")
    is_announced = not sample.prompt and _ANNOUNCES_A_DIALOGUE.search(text, 0, match.start())
    if not is_glued and (is_announced or text.startswith(match[0].strip()[:4])):
        return None
    if not is_glued and _ASKS_FOR_DIALOGUE.search(sample.prompt) and not _SPECIAL.search(sample.prompt):
        return None
    return Defect("run-on", match.start(), len(text), "goes on into turns that nobody asked for", match.end())
