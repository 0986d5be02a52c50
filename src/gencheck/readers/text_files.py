"""From a path to bytes, and from bytes to lines of text."""

import contextlib
import gzip
import io
import sys
import zlib
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

import webencodings

from gencheck.readers.base import MAX_RECORD_CHARS
from gencheck.records.errors import GencheckError, first_line

_GZIP = b"\x1f\x8b\x08"
_CHUNK = 2**16

Bytes = io.BufferedReader | gzip.GzipFile


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def _standard_input() -> io.BufferedReader:
    """With one buffer only. A second would wait until the first is full."""
    return io.BufferedReader(getattr(sys.stdin.buffer, "raw", sys.stdin.buffer))  # type: ignore[arg-type]


@contextlib.contextmanager
def opened(path: str) -> Iterator[Bytes]:
    """`-` is standard input. gzip is unpacked."""
    try:
        with _standard_input() if path == "-" else Path(path).open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(3).startswith(_GZIP) else file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise GencheckError(f"{name_of(path)} is a damaged gzip file ({first_line(error)}); copy it again.") from None
    except UnicodeDecodeError:
        raise GencheckError(f"{name_of(path)} is damaged UTF-16; save it as UTF-8.") from None
    except OSError as error:
        raise GencheckError(f"Cannot read {name_of(path)} ({error.strerror}); check the path.") from None


def lines_of(path: str) -> Generator[str, None, None]:
    with opened(path) as file:
        yield from lines_in(file)


def lines_in(file: Bytes) -> Iterator[str]:
    """Lines keep their ends, and a very long one comes in pieces. Bytes that are not UTF-8 become surrogate escapes."""
    texts, _ = webencodings.iter_decode(iter(partial(file.read1, _CHUNK), b""), "utf-8", "surrogateescape")
    begun: list[str] = []
    for text in texts:
        begun.append(text)
        if "\n" in text or "\r" in text or sum(map(len, begun)) > MAX_RECORD_CHARS:
            *lines, last = io.StringIO("".join(begun).replace("\r\n", "\n"), newline="")
            yield from lines
            begun = [last]
            if last.endswith("\n") or len(last) > MAX_RECORD_CHARS:
                yield begun.pop()
    yield from filter(None, io.StringIO("".join(begun), newline=""))
