"""Tokens and turn markers that belong between the model and the engine, not in a reply."""

import re

from gencheck.checks.defects.base import Defect, Sample

_SPECIAL = re.compile(
    r"<[|｜][\w▁ .:-]{1,40}[|｜]>|</?s>|<(?:eos|bos|pad|unk|mask|sep|EOT|(?:start|end)_of_\w+|unused_?\d+|extra_id_\d+|"
    r"dummy\d+|SPECIAL_\d+|reserved\w*|0x[0-9A-F]{2})>|<</?SYS>>|\[(?:/?INST|PAD\d*|UNK|SEP|CLS|control_\d+)\]|"
    r"</think>"
)
_ENDS = re.compile(
    r"</s>|<eos>|<EOT>|<end_of_turn>|\[SEP\]|<[|｜](?:\w*end\w*|eo[tsm]\w*|end▁of▁\w+|return)[|｜]>", re.I
)
_PADS = re.compile(r"pad|<unk>", re.I)
_TURN_STARTS = re.compile(r"im_start|start_header|start_of_turn|user|assistant|system|INST|begin", re.I)
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`|\"[^\"\n]{1,40}\"|'[^'\s]{1,40}'|<s>[^<\n]{1,200}</s>", re.S)
_ABOUT_TOKENS = re.compile(r"token|template|chatml|prompt format|\beos\b|\bbos\b|vocabular|special marker", re.I)
_ROLE_LINE = re.compile(
    r"(?<=[.!?])(?:assistant|user)\n|\n(?:assistant|user)\n(?=\s*\S)|"
    r"\n(?:#{2,3} ?)?(?:User|Human|USER|Instruction): ?\s*\S"
)
_ASKS_FOR_DIALOGUE = re.compile(
    r"dialog|conversation|\bchat|transcript|script|role|interview|exchange|example|prompt|\buser\b(?!:)|yaml|label",
    re.I,
)
# How many special tokens each innocent reason explains.
_MOST_IN_AN_OPEN_FENCE = 4
_MOST_IN_AN_EXPLANATION = 11
_MOST_AT_THE_END = 2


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
    if "<think>" in text or sample.prompt.rstrip().endswith("<think>"):
        found = [match for match in found if match[0] != "</think>"]
    # A templated prompt holds these tokens too, but one that asks about them holds few.
    in_prompt = _SPECIAL.findall(sample.prompt)
    is_templated = bool(in_prompt) and bool(_SPECIAL.match(sample.prompt.lstrip()))
    is_topic = _ABOUT_TOKENS.search(sample.prompt) or (in_prompt and not is_templated)
    if not found or (is_topic and len(found) <= _MOST_IN_AN_EXPLANATION):
        return None
    first, rest = found[0], text[found[0].end() :]
    token = first[0]
    if not (_ENDS.fullmatch(token) or token in sample.end_tokens or _PADS.search(token)):
        if _TURN_STARTS.search(token) and text[: first.start()].strip():
            return Defect("run-on", first.start(), len(text), f"opens a new turn with {token}", token=token)
        is_bos_echo = len(found) == 1 and first.start() == 0 and token in ("<s>", "<bos>", "<|begin_of_text|>")
        return None if is_bos_echo else Defect("leaked-token", *first.span(), f"shows the token {token}", token=token)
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
        return Defect("leaked-token", *first.span(), f"shows the token {token}", token=token)
    return Defect("eos-ignored", *first.span(), f"goes on after the end token {token}", token=token)


def invented_turn(sample: Sample) -> Defect | None:
    text = sample.text
    if not ("ser" in text or "ssistant" in text or "Human" in text or "USER" in text or "Instruction" in text):
        return None
    match = _ROLE_LINE.search(text)
    if not match or text.count("```", 0, match.start()) % 2:
        return None
    is_glued = not match[0].startswith("\n")
    if not is_glued and _ASKS_FOR_DIALOGUE.search(sample.prompt) and not _SPECIAL.search(sample.prompt):
        return None
    return Defect("run-on", match.start(), len(text), "goes on into turns that nobody asked for", match.end())
