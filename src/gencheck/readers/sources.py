"""The way in: recognises the format of saved output and reads it."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from gencheck.readers.base import MAX_RECORD_CHARS, BadLine, Reader, Unreadable
from gencheck.readers.event_stream import EVENT_STREAM
from gencheck.readers.habana import HABANA_PRINTOUT, HABANA_RESULTS
from gencheck.readers.json_document import JSON_DOCUMENT, parse_json
from gencheck.readers.json_lines import JSON_LINES
from gencheck.readers.plain import PLAIN
from gencheck.readers.printed_dict import PRINTED_DICT
from gencheck.readers.table import TABLE
from gencheck.readers.text_files import lines_of, name_of
from gencheck.readers.trtllm_run import TRTLLM_PRINTOUT
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.files import parse_run
from gencheck.records.run import Run

# The first that recognises a text reads it. Records may quote a printout, so they come first.
RECORD_READERS = (EVENT_STREAM, JSON_LINES, HABANA_RESULTS, JSON_DOCUMENT, TABLE)
LOG_READERS = (HABANA_PRINTOUT, TRTLLM_PRINTOUT, PRINTED_DICT)

MAX_BAD_LINES_AT_START = 1000

_HEAD_CHARS = 2**16
_HEAD_LINES = 3
_RUN_FIELDS = (r'"format"\s*:\s*\d', r'"verdict"\s*:', r'"(?:findings|exchanges)"\s*:')
_NEXT_STEP = "check that it is whole, in UTF-8, and in a format that docs/audit.md lists"


@dataclass(frozen=True)
class Saved:
    format: str
    items: Iterator[Exchange | BadLine]
    """Lazy. It raises GencheckError if the file turns out to be cut off or over a limit."""
    engine: EngineInfo | None = None
    run: Run | None = None


def read_saved(path: str) -> Saved:
    """`-` is standard input."""
    return _read(lines_of(path), name_of(path), Path(path.lower().removesuffix(".gz")).suffix)


def read_printed(text: str, name: str) -> Saved:
    """What a script wrote to its standard output."""
    return _read(io.StringIO(text, newline=""), name, suffix="")


def _read(lines: Iterator[str], name: str, suffix: str) -> Saved:
    try:
        reader, head, top = _recognise(lines, suffix)
        if not head:
            raise GencheckError(f"{name} is empty; check what wrote it.")
        if reader is JSON_DOCUMENT and all(re.search(field, head) for field in _RUN_FIELDS):
            run = parse_run(parse_json(chain(top, lines)), name)
            return Saved("run file", iter(run.exchanges), run.engine, run)
    except Unreadable as problem:
        raise _refusal(name, str(problem)) from None
    items = _items(reader, chain(top, lines), name)
    engine = reader.engine.model_copy(deep=True) if reader.engine else None
    return Saved(reader.name, chain(_up_to_first_exchange(items, name, reader), items), engine)


def _recognise(lines: Iterator[str], suffix: str) -> tuple[Reader, str, list[str]]:
    """The reader, the text by which it was chosen, and the lines that were taken for that."""
    top: list[str] = []
    readers: Iterable[Reader] = RECORD_READERS + LOG_READERS
    # A log may be long before its first reply, so nothing is called plain text until all of it has been seen.
    for limit in (_HEAD_CHARS, MAX_RECORD_CHARS):
        size = sum(map(len, top))
        for line in lines:
            top.append(line)
            if (size := size + len(line)) > (limit if len(top) >= _HEAD_LINES else MAX_RECORD_CHARS):
                break
        head = "".join(top).replace("\r", "\n")
        by_content = (reader for reader in readers if reader.recognises(head))
        by_name = (reader for reader in RECORD_READERS if suffix in reader.suffixes)
        if reader := next(chain(by_content, by_name), None):
            return reader, head, top
        if size <= limit:
            break
        readers = (JSON_DOCUMENT, *LOG_READERS)
    return PLAIN, head, top


def _items(reader: Reader, lines: Iterable[str], name: str) -> Iterator[Exchange | BadLine]:
    try:
        yield from reader.read(lines)
    except Unreadable as problem:
        raise _refusal(name, str(problem), reader) from None


def _up_to_first_exchange(items: Iterator[Exchange | BadLine], name: str, reader: Reader) -> list[Exchange | BadLine]:
    """So that a file with nothing to judge is refused at once."""
    bad: list[BadLine] = []
    for item in items:
        if isinstance(item, Exchange):
            return [*bad, item]
        bad.append(item)
        if len(bad) > MAX_BAD_LINES_AT_START:
            break
    raise _refusal(name, f"line {bad[0].number}: {bad[0].problem}" if bad else "it holds no reply", reader)


def _refusal(name: str, problem: str, reader: Reader = JSON_DOCUMENT) -> GencheckError:
    step = _NEXT_STEP
    if "no reply field" in problem:
        step = 'rename the reply\'s field to text, or if the file is itself one reply, save it as {"text": "…"}'
    elif "over the limit" in problem:
        step = "split it, or save it as JSONL with one reply a line"
    return GencheckError(f"Cannot read {name} as {reader.name} ({problem}); {step}.")
