"""The way in: recognises the format of saved output and reads it."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from gencheck.readers import inspect_archive, parquet
from gencheck.readers.base import (
    MAX_RECORD_CHARS,
    BadLine,
    Fields,
    Item,
    Reader,
    UnclearLine,
    Unreadable,
    undecoded_bytes,
)
from gencheck.readers.fields import BY_THEIR_NAMES
from gencheck.readers.habana import HABANA_PRINTOUT, HABANA_RESULTS
from gencheck.readers.json_document import JSON_DOCUMENT, parse_json
from gencheck.readers.json_lines import EVENT_STREAM, JSON_LINES
from gencheck.readers.logs import unfenced
from gencheck.readers.plain import PLAIN, require_one_reply
from gencheck.readers.printed_dict import PASTED_JSON, PRINTED_DICT
from gencheck.readers.table import TABLE
from gencheck.readers.terminals.llama_cli import LLAMA_CLI
from gencheck.readers.terminals.mlx_lm import MLX_LM
from gencheck.readers.terminals.ollama import OLLAMA_RUN
from gencheck.readers.terminals.vllm import VLLM_LOG, VLLM_PRINTOUT
from gencheck.readers.text_files import lines_in, name_of, opened
from gencheck.readers.trtllm_run import TRTLLM_PRINTOUT
from gencheck.readers.values import items_of
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.files import LFS_POINTER, parse_run
from gencheck.records.run import Run

# The first that recognises a text reads it. Records may quote a printout, so they come first.
RECORD_READERS = (EVENT_STREAM, PASTED_JSON, JSON_LINES, HABANA_RESULTS, JSON_DOCUMENT, TABLE)
PRINTOUT_READERS = (HABANA_PRINTOUT, TRTLLM_PRINTOUT, PRINTED_DICT)
TERMINAL_READERS = (VLLM_PRINTOUT, VLLM_LOG, MLX_LM, OLLAMA_RUN, LLAMA_CLI)

MAX_BAD_LINES_AT_START = 1000

_HEAD_CHARS = 2**16
_HEAD_LINES = 3
_RUN_FIELDS = (r'"format"\s*:\s*\d', r'"verdict"\s*:', r'"(?:findings|exchanges)"\s*:')
_NEXT_STEP = "check that it is whole, in UTF-8, and in a format that docs/audit.md lists"
_BINARY = {
    parquet.MAGIC: ("Parquet", parquet.rows_of),
    inspect_archive.MAGIC: ("Inspect's log", inspect_archive.samples_of),
}


class ReplyUnclear(GencheckError):
    """No verdict can be given on the file, however much of it was read before."""


@dataclass(frozen=True)
class Saved:
    format: str
    items: Iterator[Item]
    """Lazy. It raises GencheckError if the file turns out to be cut off or over a limit."""
    engine: EngineInfo | None = None
    run: Run | None = None
    takes: Fields | None = None


def read_saved(path: str, chosen: Fields = BY_THEIR_NAMES) -> Saved:
    """`-` is standard input. `chosen` are the fields that the user named."""
    content, name = _content(path), name_of(path)
    if reader := next(content):
        return _saved(reader, content, name, chosen)
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    return _read(content, name, suffix, chosen, PRINTOUT_READERS + TERMINAL_READERS)


def read_lines(lines: Iterator[str], name: str, chosen: Fields) -> Saved:
    return _read(lines, name, "", chosen, PRINTOUT_READERS + TERMINAL_READERS)


def read_printed(text: str, name: str) -> Saved:
    """What a script wrote to its standard output."""
    return _read(io.StringIO(text, newline=""), name, "", BY_THEIR_NAMES, PRINTOUT_READERS)


def _content(path: str) -> Iterator[Any]:
    """Its reader if it is binary, and then its records or its lines."""
    with opened(path) as file:
        name, read = _BINARY.get(file.peek(4)[:4], ("", lines_in))
        yield name and Reader(name, lambda _: False, iter)  # type: ignore[arg-type]
        yield from read(file)


def _read(lines: Iterator[str], name: str, suffix: str, chosen: Fields, of_logs: Sequence[Reader]) -> Saved:
    try:
        reader, head, top = _recognise(lines, suffix, of_logs)
        _require_text(head, name)
        if reader is PLAIN and of_logs is not PRINTOUT_READERS:  # All that a script prints is its reply.
            require_one_reply(head, name)
        if reader is JSON_DOCUMENT and all(re.search(field, head) for field in _RUN_FIELDS):
            run = parse_run(parse_json(chain(top, lines)), name)
            return Saved("run file", iter(run.exchanges), run.engine, run)
    except Unreadable as problem:
        raise _refusal(name, str(problem)) from None
    if chosen.reply and reader.takes:
        raise GencheckError(f"{name} reads as {reader.name}, which has no named fields; leave --reply-field out.")
    return _saved(reader, chain(top, lines), name, chosen)


def _saved(reader: Reader, lines: Iterable[str], name: str, chosen: Fields) -> Saved:
    items = _items(reader, lines, name, chosen)
    engine = reader.engine.model_copy(deep=True) if reader.engine else None
    return Saved(reader.name, chain(_up_to_first_exchange(items, name, reader), items), engine, takes=reader.takes)


def _require_text(head: str, name: str) -> None:
    """A garbage reply may have NULs or broken UTF-8, but not scattered among all other characters."""
    if not head:
        raise GencheckError(f"{name} is empty; check what wrote it.")
    if head.startswith(LFS_POINTER):
        raise GencheckError(f"{name} is a Git LFS pointer, not the file itself; run git lfs pull.")
    start = head[:_HEAD_CHARS]
    scattered = len(re.findall("\0+", start)) * 2 + undecoded_bytes(start)
    if "\0" in start and scattered > len(start) / 10 and len(set(start)) > 12:
        raise GencheckError(f"{name} is not a text file in UTF-8; save it as UTF-8 text, JSONL, CSV or Parquet.")


def _recognise(lines: Iterator[str], suffix: str, of_logs: Sequence[Reader]) -> tuple[Reader, str, list[str]]:
    """The reader, the text by which it was chosen, and the lines that were taken for that."""
    top: list[str] = []
    readers: Iterable[Reader] = (*RECORD_READERS, *of_logs)
    # A log may be long before its first reply, so nothing is called plain text until all of it has been seen.
    for limit in (_HEAD_CHARS, MAX_RECORD_CHARS):
        size = sum(map(len, top))
        for line in lines:
            top.append(line)
            if (size := size + len(line)) > (limit if len(top) >= _HEAD_LINES else MAX_RECORD_CHARS):
                break
        head = "".join(top).replace("\r", "\n")
        inside, is_whole = unfenced(head), size <= limit or limit == MAX_RECORD_CHARS
        # A terminal's log lines may come before any other printout.
        by_content = (r for r in readers if (is_whole or r not in TERMINAL_READERS) and r.recognises(inside))
        by_name = (reader for reader in RECORD_READERS if suffix in reader.suffixes)
        if reader := next(chain(by_content, by_name), None):
            is_fenced = inside != head and is_whole
            return reader, head, list(io.StringIO(inside)) if is_fenced else top
        if is_whole:
            break
        readers = (JSON_DOCUMENT, *of_logs)
    return PLAIN, head, top


def _items(reader: Reader, lines: Iterable[str], name: str, chosen: Fields) -> Iterator[Item]:
    try:
        for item in items_of(reader.read(lines), chosen):
            if isinstance(item, UnclearLine):
                raise unclear_reply(name, item)
            yield item
    except Unreadable as problem:
        raise _refusal(name, str(problem), reader) from None


def unclear_reply(name: str, line: UnclearLine) -> ReplyUnclear:
    return ReplyUnclear(f"In {name}, {line.problem}")


def _up_to_first_exchange(items: Iterator[Item], name: str, reader: Reader) -> list[Item]:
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
    problem, _, step = (problem + f"; {_NEXT_STEP}" * ("; " not in problem)).rpartition("; ")
    if "no reply field" in problem:
        step = 'name it with --reply-field, or if the file is itself one reply, save it as {"text": "…"}'
    elif "over the limit" in problem:
        step = "split it, or save it as JSONL with one reply a line"
    return GencheckError(f"Cannot read {name} as {reader.name} ({problem}); {step}.")
