"""Plain text: one reply, perhaps after its templated prompt."""

from collections.abc import Iterable, Iterator
from itertools import dropwhile

from gencheck.readers.base import MAX_RECORD_CHARS, Fields, Reader, Unreadable, as_printed, whole_text
from gencheck.readers.echo import templated_prompt_in, without_bos
from gencheck.readers.logs import LOG, SHELL_PROMPT, unfenced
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
    prompt = templated_prompt_in(inside := unfenced(text))
    prompt *= bool(inside.removeprefix(prompt).strip())
    text = inside.removeprefix(prompt) if prompt else text
    # The last line end comes from print or from the editor.
    reply = Reply(text=text.removesuffix("\n"))
    yield Exchange(id="", request=Request(prompt=without_bos(prompt.lstrip("\n")) or None), reply=reply)


PLAIN = Reader("plain text", lambda _: True, _read, takes=Fields("the text", "its start, which is in a chat template"))
