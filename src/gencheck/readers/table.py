"""CSV and TSV with a header row, in constant memory."""

import contextlib
import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from gencheck.readers.base import (
    CAUGHT_UP,
    MAX_RECORD_CHARS,
    NOT_UTF8,
    TOO_LONG,
    BadLine,
    Reader,
    Unreadable,
    Value,
    undecoded_bytes,
)
from gencheck.readers.field_names import PROMPT_PARTS, REPLY_PARTS, SETTINGS, part_named
from gencheck.readers.literals import parse_literal

HEADER_WITHIN_LINES = 20

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 10_000
_SAMPLED_ROWS, _ROWS_IN_NO_CELL = 20, 8
_COLUMN_NAME = re.compile(r"(?:[^\W\d][\w.-]*)?")
_DECIMAL_COMMA = re.compile(r"-?(?:\d+,\d\d?|0,\d+)")
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}(?:\.00?)?")
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(?:[.,'\s]\d{3})+")
_SIGNS_OF_AN_EXCHANGE = PROMPT_PARTS | REPLY_PARTS | {"finish_reason", "error"}
_NOTHING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    spaced: bool
    """A space follows each delimiter. Otherwise a leading space belongs to the cell."""

    @property
    def parts(self) -> set[str]:
        return {part for name in self.names if (part := part_named(name))}


def _header(lines: list[str]) -> _Header | None:
    """The first row that names the most fields, since a title or notes may stand above it."""
    rows = []
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
        for delimiter in _DELIMITERS if line.strip() and len(line) < _LONGEST_HEADER else "":
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                spaced = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
                rows.append(_Header(number, delimiter, [cell.strip() for cell in cells], spaced))
    return max(rows, key=lambda row: (len(row.parts), -row.line, len(row.names)), default=None)


def is_a_header(line: str) -> bool:
    """Beyond doubt: it names a prompt and a reply, and has only names."""
    header = _header([line])
    if not header or not all(map(_COLUMN_NAME.fullmatch, header.names)):
        return False
    return bool(header.parts & PROMPT_PARTS and header.parts & REPLY_PARTS)


def _rows(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str] | Unreadable]]:
    """With the line on which each starts. The lines that a stray quote swallowed are read once more."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            if line == CAUGHT_UP:
                if _has_swallowed_rows(taken, header):
                    raise csv.Error
                continue
            taken.append(line)
            if len(line) >= MAX_RECORD_CHARS:
                raise Unreadable(TOO_LONG)
            yield line

    number = header.line + 1
    while True:
        read_before = len(again)
        try:
            for row in csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True):
                yield number, row
                number, read_before = number + len(taken), len(again)
                taken.clear()
            return
        except csv.Error:
            # TSV is often written with no quoting at all.
            cells = taken[0].rstrip("\r\n").split("\t")
            is_whole = header.delimiter == "\t" and len(cells) == len(header.names)
            yield number, cells if is_whole else Unreadable("its quotes do not pair up")
            spent = min(len(taken), max(1, read_before))  # No line is read a third time.
            again.extend(taken[spent:])
            number += spent
            taken.clear()


def _has_swallowed_rows(taken: list[str], header: _Header) -> bool:
    """A cell that is still open when its writer pauses, and goes on in whole rows, was cut off."""
    latest = [line for line in taken[1:][-2 * _ROWS_IN_NO_CELL :] if line.strip()][-_ROWS_IN_NO_CELL:]
    widths = [len(next(csv.reader([line], delimiter=header.delimiter))) for line in latest]
    return len(header.names) > 1 and widths == [len(header.names)] * _ROWS_IN_NO_CELL


def _recognises(head: str) -> bool:
    """Prose has commas too, so the rows have to agree with the header."""
    lines = head.splitlines(keepends=True)
    header = _header(lines)
    if not header or len(head) >= MAX_RECORD_CHARS or "```" in "".join(lines[: header.line]):
        return False
    names = [name for name in header.names if name]
    if len(set(names)) < max(1, len(names) - 1) or lines[header.line - 1].lstrip().startswith("|"):
        return False
    found = (row for _, row in _rows(iter(lines[header.line :]), header) if row)
    rows = list(islice(found, _SAMPLED_ROWS))
    fitting = sum(isinstance(row, list) and len(row) == len(header.names) and row != header.names for row in rows)
    on_top = not "".join(lines[: header.line - 1]).strip()
    if len(names) == 1:
        return on_top and names[0].islower() and bool(header.parts & REPLY_PARTS) and 2 * fitting > len(rows)
    if header.parts & (REPLY_PARTS | PROMPT_PARTS) and len(header.parts) > 1:
        return fitting > 0 or (on_top and not header.spaced)
    is_named = on_top and not header.spaced and all(map(_COLUMN_NAME.fullmatch, names))
    return is_named and fitting >= max(1 if header.parts else 2, len(rows) - 1)


def _value(part: str | None, cell: str) -> Any:
    """Every cell is a string, but only the text of a prompt or a reply is meant as one."""
    if part in ("text", "echoed", None):
        return cell
    if part in ("prompt", "instruction", "system", "reasoning", "message", "suffix"):
        return cell or None
    bare = cell.strip()
    if part in ("id", "custom_id"):
        return bare
    if bare.lower() in _NOTHING:
        return None
    if part in ("token_ids", "prompt_ids", "stop_token_ids") and re.fullmatch(r"\d+(?:[ ,;]+\d+)+", bare):
        return [int(number) for number in re.findall(r"\d+", bare)]
    if part == "stop" and not bare.startswith(('["', "['", "[]")):
        return cell
    if bare.startswith(("[", "{")) and part != "error":
        return parse_literal(bare)
    if _WHOLE_NUMBER.fullmatch(bare):
        return int(bare.partition(".")[0])
    if part.endswith("tokens") and _GROUPED_DIGITS.fullmatch(bare):
        return int(re.sub(r"\D", "", bare))
    return bare.replace(",", ".") if part in SETTINGS and _DECIMAL_COMMA.fullmatch(bare) else bare


def _read(lines: Iterable[str]) -> Iterator[Value | BadLine]:
    rest = iter(lines)
    top: list[str] = []
    for line in islice(filter(None, rest), HEADER_WITHIN_LINES):
        top.append(line)
        if is_a_header(line):  # A growing file may not have more yet.
            break
    if not (header := _header(top)):
        raise Unreadable("it has no header row")
    columns = [(name, part_named(name)) for name in header.names]
    has_prompts, names = bool(header.parts & PROMPT_PARTS), set(header.names)
    width = max((place for place, name in enumerate(header.names, 1) if name), default=0)
    for number, row in _rows(chain(top[header.line :], rest), header):
        try:
            if isinstance(row, Unreadable):
                raise row
            if not (text := "".join(row)).strip(" \x1a") or row == [name for name, _ in columns] or row == ["```"]:
                continue
            if not names.isdisjoint(row) and is_a_header(header.delimiter.join(row)):  # Another file's.
                columns, width = [(name, part_named(name)) for name in row], len(row)
                continue
            if undecoded_bytes(text):
                raise Unreadable(NOT_UTF8)
            if "".join(row[width:]).strip():
                raise Unreadable(f"it has {len(row)} cells and the header has {width}")
            record = {name: _value(part, cell) for (name, part), cell in zip(columns, row, strict=False)}
            if has_prompts and not any(record.get(name) for name, part in columns if part in _SIGNS_OF_AN_EXCHANGE):
                raise Unreadable("it has neither a prompt nor a reply")  # A row of totals or of units.
        except ValueError as problem:
            yield BadLine(number, str(problem))
        else:
            yield Value(number, record)


TABLE = Reader("CSV", _recognises, _read, suffixes=(".csv", ".tsv"))
