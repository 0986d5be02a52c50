"""Plain text: one reply, with no prompt."""

from collections.abc import Iterable, Iterator

from gencheck.readers.base import MAX_RECORD_CHARS, Reader, as_printed, whole_text
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    # The last line end comes from print or from the editor.
    text = as_printed(whole_text(lines, MAX_RECORD_CHARS)).removesuffix("\n")
    yield Exchange(id="", request=Request(), reply=Reply(text=text))


PLAIN = Reader("plain text", lambda _: True, _read)
