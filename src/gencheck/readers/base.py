"""What every reader takes and gives."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange

MAX_RECORD_CHARS = 16 * 2**20
"""One line, one cell, or one reply in plain text. A longer line reaches a reader in pieces of this size."""
MAX_DOCUMENT_CHARS = 256 * 2**20
"""A format that has to be held in memory whole."""
TOO_LONG = f"it is over the limit of {MAX_RECORD_CHARS // 2**20} MB for one record"
TOO_DEEP = "it is nested too deeply"
NOT_UTF8 = "it is not UTF-8"

_UNDECODED = re.compile("[\udc80-\udcff]")


class Unreadable(ValueError):
    """Says what is wrong with a record, or with a whole file."""


@dataclass(frozen=True)
class BadLine:
    number: int
    problem: str


@dataclass(frozen=True)
class Reader:
    name: str
    recognises: Callable[[str], bool]
    """From the start of the text."""
    read: Callable[[Iterable[str]], Iterator[Exchange | BadLine]]
    """From lines that keep their line ends, lazily. An exchange with no id of its own has an empty one."""
    engine: EngineInfo | None = None
    """What the format says of the engine that wrote it."""
    suffixes: tuple[str, ...] = ()
    """A file with such a name is never plain text."""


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
