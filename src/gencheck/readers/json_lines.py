"""JSONL and saved streams: one value a line, in constant memory."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gencheck.readers.base import (
    MAX_RECORD_CHARS,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LONG,
    BadLine,
    Reader,
    Value,
    undecoded_bytes,
)
from gencheck.readers.curl import COMMAND
from gencheck.readers.fields import holds_reply
from gencheck.readers.literals import DECODER
from gencheck.readers.logs import is_beside_records

_SAMPLED_LINES = 50
_TITLE = re.compile(r'[^{}"]{1,200}')
_MARGIN = " \t\r\n\ufeff\x1a"
_STREAM = re.compile(r'\s*+(?:(?:event)?:.*\n\s*+)*+data: ?\{"')


def json_problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON: {error.msg.lower().removesuffix(' at')} at column {error.colno}"
    return TOO_DEEP if isinstance(error, RecursionError) else "it holds a number that is too long"


def _read(lines: Iterable[str]) -> Iterator[Value | BadLine]:
    """Blank lines, comments, a title and the lines around a paste are left out."""
    number, inside_long_line = 0, False
    for line in lines:
        is_rest, inside_long_line = inside_long_line, len(line) >= MAX_RECORD_CHARS and line[-1] != "\n"
        if is_rest:
            continue
        number += 1
        whole = line.strip(_MARGIN)
        # Older releases of llama-server end a stream with a field of their own.
        text = f'{{"error":{whole[6:]}}}' if whole.startswith("error: {") else whole.removeprefix("data:")
        if len(line) >= MAX_RECORD_CHARS:
            yield BadLine(number, TOO_LONG)
        elif undecoded_bytes(text):
            yield BadLine(number, NOT_UTF8)
        elif text and not text.startswith(("#", "//", "```")):
            try:
                value = {} if text.strip() == "[DONE]" else DECODER.decode(text.removesuffix(","))
                if not (isinstance(value, int) and is_beside_records(text)):
                    yield Value(number, value, is_event=text != whole)
            except (ValueError, RecursionError) as error:
                if text != whole or not (is_beside_records(text) or (number == 1 and _TITLE.fullmatch(line))):
                    yield BadLine(number, json_problem(error))


def record_on(line: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        value = DECODER.decode(line.removesuffix(","))
        if value and isinstance(value[0] if isinstance(value, list) else value, dict):
            return value
    return None


def _recognises(head: str) -> bool:
    lines = [text for line in head.split("\n") if (text := line.strip(_MARGIN))][:_SAMPLED_LINES]
    if len(lines) < 2 or any(line.startswith("```") or COMMAND.match(line) for line in lines):
        return False
    if record_on(lines[0]):
        return True
    if lines[0].startswith(("{", "[")) and any(line.endswith(("[", "{", "}]", "}]}")) for line in lines):
        return False
    return 2 * sum(holds_reply(record_on(line)) for line in lines) >= len(lines)


JSON_LINES = Reader("JSONL", _recognises, _read, suffixes=(".jsonl", ".ndjson"))
EVENT_STREAM = Reader("stream", lambda head: bool(_STREAM.match(head)), _read)
