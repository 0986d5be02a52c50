"""Plain text: one reply, with no prompt."""

from collections.abc import Iterable, Iterator
from itertools import dropwhile

from gencheck.readers.base import MAX_RECORD_CHARS, Fields, Reader, Unreadable, as_printed, whole_text
from gencheck.readers.logs import LOG, SHELL_PROMPT
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request


def _is_no_reply(line: str) -> bool:
    return bool(line.isspace() or LOG.match(line) or SHELL_PROMPT.match(line))


def _read(lines: Iterable[str]) -> Iterator[Exchange]:
    text = as_printed(whole_text(lines, MAX_RECORD_CHARS))
    if text.strip() and _is_no_reply(text.lstrip()):
        rest = list(dropwhile(_is_no_reply, text.splitlines(keepends=True)))
        if not (text := "".join(list(dropwhile(_is_no_reply, reversed(rest)))[::-1])):
            raise Unreadable("it holds log lines and no reply")
    # The last line end comes from print or from the editor.
    yield Exchange(id="", request=Request(), reply=Reply(text=text.removesuffix("\n")))


PLAIN = Reader("plain text", lambda _: True, _read, takes=Fields("the whole text"))
