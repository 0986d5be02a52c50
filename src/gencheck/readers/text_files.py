"""From a path to lines of text: standard input, gzip, byte-order marks and Windows line ends."""

import contextlib
import gzip
import io
import re
import sys
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import IO, Any

from gencheck.readers.base import MAX_RECORD_CHARS, undecoded_bytes
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.files import encoding_of

_START_BYTES = 4096
_GZIP = b"\x1f\x8b\x08"
_BINARY = re.compile(
    rb"GGUF.\0|PK\x03\x04|PAR1\x15|ARROW1\0|\x93NUMPY|%PDF-\d|\x89PNG|\xff\xd8\xff|\x7fELF|SQLite format|\xd0\xcf\x11"
    rb'|\x80[\x04\x05]\x95|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x1f\x8b\x08|\xff\xfe\0\0|.{4}\0{4}\{"|.{257}ustar[\0 ]',
    re.S,
)
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a]")
_UNMARKED_UTF16 = re.compile(rb"\0?(?:[\t-~]\0){12}")


class _Rewound(io.RawIOBase):
    """A pipe cannot seek, so the bytes that were looked at are served again."""

    def __init__(self, stream: IO[bytes] | gzip.GzipFile) -> None:
        self.start = self._unread = stream.read(_START_BYTES)
        self._stream: Any = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._unread[: len(buffer)] or self._stream.read1(len(buffer))
        self._unread = self._unread[len(content) :]
        buffer[: len(content)] = content
        return len(content)


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def lines_of(path: str) -> Generator[str, None, None]:
    """Lines keep their ends. Bytes that are not UTF-8 become surrogate escapes."""
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            source = _Rewound(file)
            if source.start.startswith(_GZIP):
                source = _Rewound(gzip.GzipFile(fileobj=io.BufferedReader(source)))
            encoding = _encoding(source.start, path)
            errors = "replace" if encoding == "utf-16" else "surrogateescape"
            text = io.TextIOWrapper(io.BufferedReader(source), encoding, errors, newline="")
            while line := text.readline(MAX_RECORD_CHARS):
                yield line[:-2] + "\n" if line.endswith("\r\n") else line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise GencheckError(f"{name_of(path)} is a damaged gzip file ({first_line(error)}); copy it again.") from None
    except OSError as error:
        raise GencheckError(f"Cannot read {name_of(path)} ({error.strerror}); check the path.") from None


def _encoding(start: bytes, path: str) -> str:
    if not start:
        raise GencheckError(f"{name_of(path)} is empty; check what wrote it.")
    encoding = encoding_of(start)
    if _BINARY.match(start) or (encoding != "utf-16" and _is_noise(start)):
        raise GencheckError(f"{name_of(path)} is not a text file; save it as UTF-8 text, JSONL or CSV.")
    if (wide := _UNMARKED_UTF16.match(start)) and len(set(wide[0])) > 5:
        raise GencheckError(f"{name_of(path)} is UTF-16 with no byte-order mark; save it as UTF-8.")
    return encoding


def _is_noise(start: bytes) -> bool:
    """A garbage reply may have control characters or broken UTF-8. Binary data has plenty of both, and of all kinds."""
    undecoded = undecoded_bytes(start.decode("utf-8", "surrogateescape"))
    return min(undecoded / 10, len(_CONTROL.findall(start))) > len(start) / 100 and len(set(start)) > 32
