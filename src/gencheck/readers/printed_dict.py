"""Replies that a script, a notebook or curl printed, as Python or JSON values, perhaps among other lines."""

import re
from collections.abc import Iterable, Iterator

from gencheck.readers import streams
from gencheck.readers.base import BadLine, Item, Reader, Unreadable, Value, as_printed, whole_text
from gencheck.readers.field_names import names_an_exchange
from gencheck.readers.fields import holds_reply
from gencheck.readers.literals import DECODER, ENGINE_FIELD
from gencheck.readers.printed_values import Printed, values_in
from gencheck.readers.saved_request import request_in
from gencheck.records.request import Request

_FENCED = re.compile(r"^ *```.*?(?:^ *```|\Z)", re.S | re.M)
_DATA = re.compile(r"\bdata: ?\Z")
_ANOTHER_RECORD = re.compile(r'\}\s*\n[{\[]|\n\{"')
_STREAM_FOLLOWS = re.compile(r""".*\s+(?:event: |data: |\{.*"done": ?false)""")
_MOST_COMMENT = 400
_REACH = 200


def _is_an_engines(text: str, found: Printed) -> bool:
    """The field that shows it may lie outside a value that lacks its opening bracket."""
    reach = _REACH * (text[found.start] != "{")
    return bool(ENGINE_FIELD.search(text, max(0, found.start - reach), found.end + reach))


def _recognises(head: str) -> bool:
    """A reply may hold code with a dict in it, so a dict counts only by an engine's fields or by its place."""
    is_explained = "```" in head and len(_FENCED.sub("", head)) > _MOST_COMMENT
    for found in values_in(head):
        source = head[found.start : found.end]
        if _is_an_engines(head, found) and not (is_explained and head.count("```", 0, found.start) % 2):
            return True
        is_dict = source.startswith("{")
        if is_dict and found.start < 100 and not head[: found.start].strip("[ \n") and names_an_exchange(source):
            return True
        if is_dict and head[found.start - 1 : found.start] == "\n" and len(head) - found.end < 3:
            return holds_reply(found.value) and not found.is_cut_off
    return False


def _is_one_reply_in_a_paste(head: str) -> bool:
    """It starts like a file of JSON, but is cut off or has other text after it."""
    if not (text := head.lstrip()).startswith("{") or not ENGINE_FIELD.search(text):
        return False
    try:
        return DECODER.decode(text) is None
    except (ValueError, RecursionError):
        return not _ANOTHER_RECORD.search(text) and not re.search(r'\[\s*\{\s*"(?:id|prompt)"', text[:_REACH])


def _read(lines: Iterable[str]) -> Iterator[Item | Value | Request]:
    text, line, counted = as_printed(whole_text(lines)), 1, 0
    # Logs print other dicts too, and source code has some that look like replies.
    has_an_engines = bool(ENGINE_FIELD.search(text))
    for found in values_in(text):
        line, counted = line + text.count("\n", counted, found.start), found.start
        source, is_dict = text[found.start : found.end], isinstance(found.value, dict)
        is_event = bool(_DATA.search(text, max(0, found.start - 7), found.start))
        if is_dict and (is_event or streams.is_event(found.value)):
            yield Value(line, found.value, is_event=True)
        elif request := is_dict and not ENGINE_FIELD.search(source) and request_in(found.value):
            yield request
        elif not source.startswith("{") and _STREAM_FOLLOWS.match(text, found.end):
            continue  # The rest of an event.
        elif _is_an_engines(text, found) if has_an_engines else names_an_exchange(source):
            is_bad = isinstance(found.value, Unreadable)
            yield BadLine(line, str(found.value)) if is_bad else Value(line, found.value, is_cut_off=found.is_cut_off)
        elif is_dict and found.value.keys() & {"error"} and found.value["error"]:
            yield Value(line, found.value)


PRINTED_DICT = Reader("printed dict", _recognises, _read)
PASTED_JSON = Reader("JSON", _is_one_reply_in_a_paste, _read)
