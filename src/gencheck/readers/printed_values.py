"""Finds the values that a script printed among other text, and mends those that a paste cut off."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gencheck.readers.base import Unreadable
from gencheck.readers.literals import DECODER, MAX_LITERAL_CHARS, parse_literal

_START = re.compile(r"""\{\s*+(['"])[\w .-]{1,60}\1\s*:|\b[A-Z]\w{1,60}\(\s*+\w+=""")
# Where the opening bracket is missing: a field that holds the reply, or else the end of its text.
_FIELD = re.compile(
    r"""(['"])(?:choices|message|delta|text|content|response|generated_text|reasoning(?:_content)?|thinking)\1\s*:|"""
    r"""\b(?:choices=\[|outputs=\[|message=\w+\(|(?:prompt|text|content|response)=['"])"""
)
_END_OF_A_TEXT = re.compile(
    r"""(?<!\\)(['"])\s*+\}?,\s*+['"]?(?:index|logprobs|finish_reason|done|token_ids|refusal|tool_calls)['"]?\s?[:=]"""
)
_TOKEN = re.compile(
    # A terminal may have broken a string over several lines.
    r"""(?P<string>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+"|"""
    r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")(?=\s*+[,}\])]))"""
    r"""|(?P<cut>['"][^\n]*+)|(?P<open>[{\[(])|(?P<close>[}\])])|(?P<comma>,)|(?P<left_out>(?:\.{3}|…)\s*+,?)"""
    r"""|(?P<object><[^<>\n]{1,200}>)|(?P<end>\n(?![\s'"}\])])(?<![\[,(]\n))|[^'"{}\[\](),<\n.…]++|.""",
    re.S,
)
_AFTER_A_STRING = re.compile(r"""[ \t]*+(?:[\n,:}\])'"]|\w+=|\Z)""")
_CLOSING = {"{": "}", "[": "]", "(": ")"}
_MOST_LEVELS = 200


class Printed(NamedTuple):
    start: int
    end: int
    value: Any
    """Or an `Unreadable`."""
    is_cut_off: bool = False
    """Inside a string."""


def values_in(text: str) -> Iterator[Printed]:
    place = 0
    if headless := _without_its_start(text):
        yield headless
        place = headless.end
    while start := _START.search(text, place):
        try:
            value, place = DECODER.raw_decode(text[start.start() : start.start() + 2**16])
            found = Printed(start.start(), start.start() + place, value)
        except (ValueError, RecursionError):
            found = _mended(text, start.start())
        yield found
        place = max(found.end, start.end())


def _without_its_start(text: str) -> Printed | None:
    limit = whole.start() if (whole := _START.search(text)) else len(text)
    if field := _FIELD.search(text, 0, limit + 1):
        return _mended(text, field.start(), "{" if field[1] else "Reply(")
    if end := _END_OF_A_TEXT.search(text, 0, limit):
        start = text.rfind("\n", 0, end.start()) + 1
        opening = "Reply(text=" if end[0].endswith("=") else '{"text": '
        return _mended(text, start, opening, end[1])
    return None


def _mended(text: str, start: int, opening: str = "", quote: str = "") -> Printed:
    """`opening` and `quote` stand for what is missing before `start`."""
    source, offset, pieces = (quote + text[start:], 0, [opening]) if quote else (text, start, [opening])
    closing = _CLOSING["{" if opening.startswith("{") else "("] if opening else ""
    sound, is_cut_off, end = (0, ""), False, 0
    for token in _TOKEN.finditer(source, offset, offset + MAX_LITERAL_CHARS):
        kind, piece, end = token.lastgroup, token[0], token.end() - offset
        if kind == "end" or len(closing) > _MOST_LEVELS:
            break
        if kind == "cut":  # It may end in half an escape.
            piece, is_cut_off = re.sub(r"(?<!\\)((?:\\\\)*+)\\(?:[uxU][0-9a-fA-F]*)?$", r"\1", piece) + piece[0], True
        elif kind == "string":  # What follows may be the mark of whoever shortened it.
            is_cut_off = not _AFTER_A_STRING.match(source, token.end())
        elif kind == "comma":
            sound = len(pieces), closing
        elif kind == "open":
            closing = _CLOSING[piece] + closing
        elif kind == "close":
            piece, closing = closing[:1], closing[1:]
        is_string = kind in ("string", "cut")
        pieces.append(
            piece.replace("\n", "\\n") if is_string else {"left_out": "", "object": "None"}.get(kind or "", piece)
        )
        if is_cut_off or (kind == "close" and not closing):
            break
    if end >= MAX_LITERAL_CHARS:
        with contextlib.suppress(ValueError, RecursionError):
            return Printed(start, *reversed(DECODER.raw_decode(text, start)))
        too_long = Unreadable(f"it is over the limit of {MAX_LITERAL_CHARS // 2**20} MB for a printed value")
        return Printed(start, start + end, too_long)
    end += start - len(quote)
    try:
        with contextlib.suppress(Unreadable):
            return Printed(start, end, parse_literal("".join(pieces) + closing), is_cut_off)
        return Printed(start, end, parse_literal("".join(pieces[: sound[0]]) + sound[1]))
    except Unreadable as problem:
        return Printed(start, end, problem)
