"""A chat in a terminal, where a marker opens each prompt and all that is no log line is a reply."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gencheck.readers.base import as_printed, whole_text
from gencheck.readers.logs import FENCE, LOG, SHELL_PROMPT, as_shown, unfenced
from gencheck.readers.saved_reply import failed_reply
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.message import Message
from gencheck.records.request import Request

_THINKING = re.compile(
    r"\A(?:Thinking\.\.\.|\[Start thinking\])\n+(.*?)(?:\n*(?:\.\.\.done thinking\.|\[End thinking\])\s*|\Z)", re.S
)
_FAILURE = re.compile(r"^Error: [^\n]+\Z", re.M)
_INTERRUPTED = re.compile(r"(?:\^[CZD])+\s*\Z")
_MOST_TURNS = 200


class Turn(NamedTuple):
    prompt: str | None
    """None where the paste starts inside a reply."""
    lines: list[str]
    starts_a_chat: bool = False


def shown_lines(lines: Iterable[str]) -> list[str]:
    """A progress bar goes back over its line, and a web page has no-break spaces."""
    text = as_printed(whole_text(lines)).replace("\xa0", " ")
    text = unfenced(text if "\n" in text else text.replace("\r", "\n"))
    return [as_shown(line).rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]


def is_around_a_reply(line: str) -> bool:
    return bool(LOG.match(line) or SHELL_PROMPT.match(line))


def exchanges_of(turns: list[Turn]) -> Iterator[Exchange]:
    history: list[Message] | None = []
    for turn in turns:
        text = _text(turn.lines)
        if not text and (turn.prompt is None or turn is turns[-1]):  # The paste ends before the reply.
            continue
        history = [] if turn.starts_a_chat else history
        # Without the earlier turns, the model would seem to answer out of nowhere.
        is_whole = history is not None and turn.prompt and len(history) < _MOST_TURNS
        history = [*(history or ()), Message(role="user", content=turn.prompt or "")] if is_whole else None
        for reply in _replies(text):
            yield Exchange(id="", request=Request(messages=history), reply=reply)
            history = history and [*history, Message(role="assistant", content=reply.text)]


def _text(lines: list[str]) -> str:
    """A fence that the reply did not open ends the paste, and what follows is its author's comment."""
    fences = [place for place, line in enumerate(lines) if FENCE.match(line)]
    is_closing = len(fences) % 2 and lines[fences[-1]].strip() == "```"
    text = _INTERRUPTED.sub("", "\n".join(lines[: fences[-1]] if is_closing else lines))
    return text if text.count("\n") > 16 and text.isspace() else text.strip("\n").rstrip(" ") if text.strip() else ""


def _replies(text: str) -> list[Reply]:
    if failure := _FAILURE.search(text):
        before = text[: failure.start()].strip("\n")
        return [*(_replies(before) if before else ()), failed_reply(failure[0].removeprefix("Error: "))]
    if thinking := _THINKING.match(text):
        return [Reply(text=text[thinking.end() :], reasoning=thinking[1])]
    return [Reply(text=text)]
