"""JSONL: one record a line, in constant memory."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from gencheck.readers.base import MAX_RECORD_CHARS, NOT_UTF8, TOO_DEEP, TOO_LONG, BadLine, Reader, undecoded_bytes
from gencheck.readers.fields import holds_reply, read_record
from gencheck.records.exchange import Exchange

# Raw control characters in a string are what a careless logger makes of a garbage reply.
DECODER = json.JSONDecoder(strict=False)

_SAMPLED_LINES = 50
_TITLE = re.compile(r'[^{}"]{1,200}')
_MARGIN = " \t\r\n\ufeff\x1a"


def json_problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error.msg.lower().removesuffix(' at')} at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else "it holds a number that is too long"


def json_values(lines: Iterable[str], prefix: str = "") -> Iterator[tuple[int, Any]]:
    """Each line's number with its value, or with a BadLine. Blank lines, comments and code fences are left out."""
    number, inside_long_line = 0, False
    for line in lines:
        is_rest, inside_long_line = inside_long_line, len(line) >= MAX_RECORD_CHARS and line[-1] != "\n"
        if is_rest:
            continue
        number += 1
        text = line.strip(_MARGIN).removeprefix(prefix)
        if inside_long_line:
            yield number, BadLine(number, TOO_LONG)
        elif undecoded_bytes(text):
            yield number, BadLine(number, NOT_UTF8)
        elif text and not text.startswith(("#", "//", "```")):
            try:
                value = DECODER.decode(text.removesuffix(","))
            except (ValueError, RecursionError) as error:
                value = BadLine(number, json_problem(error))
            yield number, value


def _record(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        value = DECODER.decode(line.removesuffix(","))
        if value and isinstance(value[0] if isinstance(value, list) else value, dict):
            return value
    return None


def _recognises(head: str) -> bool:
    lines = [text for line in head.split("\n") if (text := line.strip(_MARGIN))][:_SAMPLED_LINES]
    if len(lines) < 2 or any(line.startswith("```") for line in lines):
        return False
    if _record(lines[0]):
        return True
    if lines[0].startswith(("{", "[")) and any(line.endswith(("[", "{", "}]", "}]}")) for line in lines):
        return False
    return 2 * sum(holds_reply(_record(line)) for line in lines) >= len(lines)


def _read(lines: Iterable[str]) -> Iterator[Exchange | BadLine]:
    rest = iter(lines)
    first = next(rest, "")
    for number, value in json_values(chain(["\n" if _TITLE.fullmatch(first) else first], rest)):
        if isinstance(value, BadLine):
            yield value
        else:
            yield from read_record(value, number)


JSON_LINES = Reader("JSONL", _recognises, _read, suffixes=(".jsonl", ".ndjson"))
