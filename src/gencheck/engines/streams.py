"""Splits a byte stream into events, without the repairs that would hide an engine's mistakes."""

from collections.abc import Iterable, Iterator


def lines(chunks: Iterable[bytes]) -> Iterator[str]:
    """Only LF ends a line (U+2028 is text), and an unterminated last line still counts."""
    pending = b""
    for chunk in chunks:
        *whole, pending = (pending + chunk).split(b"\n")
        for line in whole:
            yield line.removesuffix(b"\r").decode("utf-8", "replace")
    if pending:
        yield pending.removesuffix(b"\r").decode("utf-8", "replace")


def event_data(chunks: Iterable[bytes]) -> Iterator[str]:
    """The payload of each server-sent event, or each line of a stream of JSON lines."""
    data: list[str] = []
    for line in lines(chunks):
        if line.startswith(("data:", "error:")):
            data.append(line.partition(":")[2].removeprefix(" "))
        elif line.startswith(("{", "<")):
            yield line
        elif not line and data:
            yield "\n".join(data)
            data = []
    if data:
        yield "\n".join(data)
