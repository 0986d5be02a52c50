"""A streamed reply as curl saves it: server-sent events, or Ollama's one object a line."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from gencheck.readers.base import BadLine, Reader
from gencheck.readers.field_names import parts_of
from gencheck.readers.fields import read_record
from gencheck.readers.json_lines import json_values
from gencheck.readers.openai_reply import read_openai_reply
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request

_START = re.compile(r'\s*+(?:(?:event)?:.*\n\s*+)*+(?:data: ?\{"|\{.*(?:"done": ?false|"chat\.completion\.chunk"))')
_END = re.compile(r"data: ?\[DONE\]\s*")

Event = dict[str, Any]


def _events_only(line: str) -> str:
    return "{}\n" if _END.fullmatch(line) else "\n" if line.startswith((":", "event:")) else line


def _read(lines: Iterable[str]) -> Iterator[Exchange | BadLine]:
    events: list[Event] = []
    number = 0
    for number, event in json_values(map(_events_only, lines), prefix="data:"):
        if not isinstance(event, dict):
            yield event if isinstance(event, BadLine) else BadLine(number, "it is not an event")
            continue
        if events and (not event or event.get("id") != events[0].get("id")):
            yield from _joined(events, number)
            events = []
        events += [event] if event else []
        if event.get("done") is True or event.get("stop") is True or event.get("generated_text"):
            yield from _joined(events, number)
            events = []
    if events:
        yield from _joined(events, number)


def _joined(events: list[Event], line: int) -> list[Exchange | BadLine]:
    last = events[-1]
    try:
        if "choices" in events[0]:
            return [Exchange(id=str(events[0].get("id") or ""), request=Request(), reply=read_openai_reply(events))]
        if last.get("generated_text") or "meta_info" in last:  # TGI's and SGLang's last event holds the whole text.
            return read_record(last, line)
        pieces = [parts_of(event.get("token") or event) for event in events]
        text = "".join(piece.get("echoed", piece.get("text", "")) for piece in pieces)
    except (AttributeError, KeyError, TypeError, ValueError):
        return [BadLine(line, "the events up to here do not make a reply")]
    # The last event of a stream holds only its own text and tokens.
    return read_record({**last, "completion": text, "text_output": None, "tokens": None}, line)


EVENT_STREAM = Reader("stream", lambda head: bool(_START.match(head)), _read)
