"""The replies in a log, each as soon as its lines are written."""

import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from gencheck.readers.base import MAX_RECORD_CHARS, READ_FROM, BadLine, Fields, Item, Reader, Unreadable, Value
from gencheck.readers.json_lines import EVENT_STREAM, JSON_LINES, record_on
from gencheck.readers.parts import Ambiguous
from gencheck.readers.sources import read_lines, unclear_reply
from gencheck.readers.table import TABLE, is_a_header
from gencheck.readers.terminals.vllm import VLLM_LOG
from gencheck.readers.text_files import lines_in, name_of, opened
from gencheck.readers.values import Found, items_of
from gencheck.records.errors import GencheckError
from gencheck.watch.follow import GrowingFile
from gencheck.watch.traffic import STREAMED, NotSeen, Seen, fields_in

_FORMATS = "give a log in JSONL, CSV or server-sent events, or vLLM's own; gencheck audit reads the other formats"
_DOCUMENT = re.compile(r"\ufeff?\s*[{\[]\s*")


def lines_of_log(source: str) -> Iterator[str]:
    """A file that cannot be read is refused at once."""

    def of_standard_input() -> Iterator[str]:
        with opened(source) as file:
            yield from lines_in(file)

    return of_standard_input() if source == "-" else lines_in(GrowingFile(source))  # type: ignore[arg-type]


def traffic_in(
    lines: Iterator[str], source: str, chosen: Fields, replica_field: str | None
) -> Iterator[Seen | NotSeen]:
    name, latest = name_of(source), dict[str, Any]()
    reader, head = _recognise(lines, source, chosen)

    def noting_fields(values: Iterable[Found]) -> Iterator[Found]:
        for value in values:
            if isinstance(value, Value) and value.content:
                latest.clear()
                latest.update(fields_in(value.content, replica_field) | ({STREAMED: True} if value.is_event else {}))
            yield value

    items: Iterator[Item] = (
        items_of(noting_fields(reader.read(chain(head, lines))), chosen)
        if reader
        else read_lines(head, name, chosen).items
    )
    try:
        for item in items:
            if isinstance(item, BadLine):
                yield NotSeen("unreadable", problem=f"{name}, line {item.number}: {item.problem}")
            else:
                item.notes.pop(READ_FROM, None)
                yield Seen.of(item, latest)
    except Ambiguous as names:
        raise unclear_reply(name, names) from None
    except Unreadable as problem:
        raise GencheckError(f"Cannot read {name} ({problem}); {_FORMATS}.") from None


def _recognise(lines: Iterator[str], source: str, chosen: Fields) -> tuple[Reader | None, Iterator[str]]:
    """By the first line that tells, since a second may be long in coming. None if the input ended before any did."""
    head, size, is_a_document = deque[str](), 0, False
    for line in lines:
        is_a_document |= not size and bool(_DOCUMENT.fullmatch(line))
        head.append(line)
        size += len(line)
        if is_a_document and source != "-":
            raise GencheckError(f"{source} is one JSON document, which does not grow by lines; {_FORMATS}.")
        if reader := None if is_a_document else _reader_of(line, source, chosen):
            return reader, iter(head)
        while size > MAX_RECORD_CHARS:
            size -= len(head.popleft())
            if is_a_document:
                raise GencheckError(f"{name_of(source)} is one large JSON document; use gencheck audit.")
    return None, iter(io.StringIO("".join(head), newline=""))


def _reader_of(line: str, source: str, chosen: Fields) -> Reader | None:
    if EVENT_STREAM.recognises(line) or record_on(line.strip("\ufeff \t\r\n")):
        return JSON_LINES
    if VLLM_LOG.recognises(line):
        return VLLM_LOG
    is_named = source.lower().endswith(TABLE.suffixes) or (
        chosen.reply and chosen.reply in re.split(r'[,;\t"\s]', line)
    )
    return TABLE if is_named or is_a_header(line) else None
