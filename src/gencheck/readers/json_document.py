"""JSON: one value, a list of records, or several values one after the other as jq prints them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from gencheck.readers.base import NOT_UTF8, BadLine, Reader, Unreadable, Value, undecoded_bytes, whole_text
from gencheck.readers.field_names import names_an_exchange
from gencheck.readers.json_lines import json_problem
from gencheck.readers.literals import DECODER

_START = re.compile(r'[\s\[]*+(?:\{\s*"[^"\n]*"\s*:|(?<=[\s\[])")')
_OF_AN_EXPORT = re.compile(r'"(?:resource(?:Spans|Logs)|attributes|resps|request_throughput|call_type|columns)"\s*:')
_COMMENTS = re.compile(r"\A(?:\s*(?://|#).*)++")
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]\x1a]++|(?://|#|```).*)*+")


def parse_json(lines: Iterable[str]) -> Any:
    try:
        return DECODER.decode(whole_text(lines))
    except Unreadable:
        raise
    except (ValueError, RecursionError) as error:
        line = f" of line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise Unreadable(json_problem(error) + line) from None


def _recognises(head: str) -> bool:
    """A garbage reply may begin like JSON, but it neither parses nor names the fields of a record."""
    head = _COMMENTS.sub("", head)
    if not head.lstrip().startswith(("{", "[")) or not _START.match(head):
        return False
    try:
        value = DECODER.decode(head)
    except (ValueError, RecursionError):
        return names_an_exchange(head) or bool(_OF_AN_EXPORT.search(head))
    return not all(map(_is_a_call, value if isinstance(value, list) and value else [value]))


def _is_a_call(value: Any) -> bool:
    """A reply that is a tool call, and no record."""
    return isinstance(value, dict) and value.keys() in ({"name", "arguments"}, {"name", "parameters"})


def _read(lines: Iterable[str]) -> Iterator[Value | BadLine]:
    """Record by record, so that each has its line number and a broken one costs only itself."""
    text, place, line, counted = whole_text(lines), 0, 1, 0
    while (start := _BETWEEN_RECORDS.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, place = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield BadLine(getattr(error, "lineno", line), json_problem(error))
            place = _next_record(text, start)
            continue
        if undecoded_bytes(text[start:place]):
            yield BadLine(line, NOT_UTF8)
        else:
            yield Value(line, {"text": value} if isinstance(value, str) else value)


def _next_record(text: str, start: int) -> int:
    """The next line that opens a record at the indentation of the broken one."""
    indent = text[text.rfind("\n", 0, start) + 1 : start]
    found = -1 if indent.strip() else text.find(f"\n{indent}{{", start)
    return len(text) if found < 0 else found


JSON_DOCUMENT = Reader("JSON", _recognises, _read, suffixes=(".json",))
