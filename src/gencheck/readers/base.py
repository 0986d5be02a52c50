"""What every reader takes and gives."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request

MAX_RECORD_CHARS = 16 * 2**20
"""One line, one cell, or one reply in plain text. A longer line may reach a reader in pieces."""
MAX_DOCUMENT_CHARS = 256 * 2**20
"""A format that has to be held in memory whole."""
TOO_LONG = f"it is over the limit of {MAX_RECORD_CHARS // 2**20} MB for one record"
TOO_DEEP = "it is nested too deeply"
NOT_UTF8 = "it is not UTF-8"
CUT_OFF = "it is cut off before its reply"
CAUGHT_UP = ""
"""Stands among the lines of a growing table wherever its writer has paused."""
READ_FROM = "read_from"
"""The note that holds an exchange's `Fields`, until the audit has taken them for its report."""

_UNDECODED = re.compile("[\udc80-\udcff]")


class Unreadable(ValueError):
    """Says what is wrong with a record, or with a whole file."""


@dataclass(frozen=True)
class BadLine:
    number: int
    problem: str


@dataclass(frozen=True)
class UnclearLine(BadLine):
    """Several of its fields could be the reply."""

    @classmethod
    def of(cls, number: int, names: Iterable[str]) -> "UnclearLine":
        return cls(number, f"the reply could be {' or '.join(names)}; name its field with --reply-field.")


class Value(NamedTuple):
    """One record or one event of a stream, as it was parsed."""

    line: int
    content: Any
    is_event: bool = False
    """It followed `data:`."""
    is_cut_off: bool = False
    """Inside a string, whose end is therefore unknown."""


class Fields(NamedTuple):
    """Where the reply and the prompt are."""

    reply: str | None = None
    prompt: str | None = None
    logprobs: str | None = None


Item = Exchange | BadLine


@dataclass(frozen=True)
class Reader:
    name: str
    recognises: Callable[[str], bool]
    """From the start of the text."""
    read: Callable[[Iterable[str]], Iterator[Item | Value | Request]]
    """From lines that keep their line ends, lazily. A request is that of the next reply."""
    engine: EngineInfo | None = None
    """What the format says of the engine that wrote it."""
    suffixes: tuple[str, ...] = ()
    """A file with such a name is never plain text."""
    takes: Fields | None = None
    """In words, for a format that has no named fields."""


def undecoded_bytes(text: str) -> int:
    """Bytes that were not UTF-8 arrive as surrogate escapes."""
    return 0 if text.isascii() else len(_UNDECODED.findall(text))


def as_printed(text: str) -> str:
    """In raw output a byte that is not UTF-8 is the engine's doing, so it is marked and kept."""
    return text if text.isascii() else _UNDECODED.sub("\ufffd", text)


def whole_text(lines: Iterable[str], limit: int = MAX_DOCUMENT_CHARS) -> str:
    text = io.StringIO(newline="")
    for line in lines:
        if text.tell() + len(line) > limit:
            raise Unreadable(f"it is over the limit of {limit // 2**20} MB for its format")
        text.write(line)
    return text.getvalue()
