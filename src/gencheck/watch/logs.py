"""The replies in a log, each as soon as its lines are written."""

import io
import queue
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from gencheck.readers.base import (
    CAUGHT_UP,
    MAX_RECORD_CHARS,
    READ_FROM,
    BadLine,
    Fields,
    Reader,
    UnclearLine,
    Unreadable,
    Value,
)
from gencheck.readers.json_lines import EVENT_STREAM, JSON_LINES, record_on
from gencheck.readers.sources import read_lines, unclear_reply
from gencheck.readers.table import TABLE, is_a_header
from gencheck.readers.terminals.vllm import VLLM_LOG
from gencheck.readers.text_files import lines_in, lines_of, name_of
from gencheck.readers.values import Found, items_of
from gencheck.records.background import in_background
from gencheck.records.errors import GencheckError
from gencheck.watch.follow import GrowingFile
from gencheck.watch.traffic import STREAMED, NotSeen, Seen, fields_in

_FORMATS = "give a log in JSONL, CSV or server-sent events, or vLLM's own; gencheck audit reads the other formats"
_DOCUMENT = re.compile(r"\ufeff?\s*[{\[]\s*")
_LINES_AHEAD = 64
# Less than one poll of the watcher, and three of them.
_SECONDS_OF_A_PAUSE, _SECONDS_FOR_THE_LAST_LINES = 0.02, 0.3


class Log:
    """A file that cannot be read is refused at once."""

    def __init__(self, source: str, chosen: Fields, replica_field: str | None) -> None:
        self._source, self._chosen, self._replica_field = source, chosen, replica_field
        self._file = None if source == "-" else GrowingFile(source)
        self._stopped_at: float | None = None

    def stop(self) -> None:
        """Its traffic then ends with what has been written, so that no reader holds anything back."""
        self._stopped_at = time.monotonic()

    def traffic(self) -> Iterator[Seen | NotSeen]:
        name, latest, lines = name_of(self._source), dict[str, Any](), self._lines()
        reader, head = _recognise(filter(None, lines), self._source, self._chosen)

        def noting_fields(values: Iterable[Found]) -> Iterator[Found]:
            for value in values:
                if isinstance(value, Value) and value.content:
                    latest.clear()
                    latest.update(
                        fields_in(value.content, self._replica_field), **{STREAMED: True} if value.is_event else {}
                    )
                yield value

        if reader:
            values = reader.read(chain(head, lines if reader is TABLE else filter(None, lines)))
            items = items_of(noting_fields(values), self._chosen)
        else:
            items = iter(()) if self._stopped_at else read_lines(head, name, self._chosen).items
        unclear, has_a_reply = None, False
        try:
            for item in items:
                if isinstance(item, BadLine):
                    unclear = unclear or (item if isinstance(item, UnclearLine) else None)
                    yield NotSeen("unreadable", problem=f"{name}, line {item.number}: {item.problem}")
                else:
                    item.notes.pop(READ_FROM, None)
                    has_a_reply = True
                    yield Seen.of(item, latest)
        except Unreadable as problem:
            raise GencheckError(f"Cannot read {name} ({problem}); {_FORMATS}.") from None
        if unclear and not has_a_reply:
            raise unclear_reply(name, unclear)

    def _lines(self) -> Iterator[str]:
        """With CAUGHT_UP wherever the writer has paused."""
        waiting = queue.Queue[str](_LINES_AHEAD)
        lines = lines_in(self._file) if self._file else lines_of(self._source)  # type: ignore[arg-type]
        reading, line = in_background(lambda: any(map(waiting.put, lines))), CAUGHT_UP
        while True:
            is_over = self._stopped_at and time.monotonic() > self._stopped_at + _SECONDS_FOR_THE_LAST_LINES
            pause = _SECONDS_OF_A_PAUSE if line else _SECONDS_FOR_THE_LAST_LINES / 3
            try:  # Once stopped, only a backlog keeps it going, and not a busy writer.
                line = waiting.get(timeout=_SECONDS_OF_A_PAUSE / 20 if is_over else pause)
            except queue.Empty:
                line = CAUGHT_UP
                if reading.done() and waiting.empty():
                    reading.result()
                    return
                if is_over:
                    return
            yield line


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
