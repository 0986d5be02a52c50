"""From the values that a file holds to exchanges. A stream or a chat may be spread over many of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from gencheck.readers import streams
from gencheck.readers.base import CUT_OFF, READ_FROM, BadLine, Fields, Item, Value
from gencheck.readers.fields import read_record
from gencheck.readers.parts import role_of
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request

_MOST_TURNS = 200
_ASKING = ("system", "developer", "user", "tool")


def items_of(found: Iterable[Item | Value | Request], chosen: Fields) -> Iterator[Item]:
    request = None
    for item in _read(found, chosen):
        if isinstance(item, Request):
            request = item
            continue
        if request and isinstance(item, Exchange) and not item.request.has_prompt:
            item.request, request = request, None
            item.notes[READ_FROM] = item.notes.get(READ_FROM, Fields())._replace(prompt="the request before it")
        yield item


def _read(found: Iterable[Item | Value | Request], chosen: Fields) -> Iterator[Item | Request]:
    events: list[streams.Event] = []
    turns: list[Any] = []
    line = 0
    for value in found:
        if not isinstance(value, Value):
            if events and isinstance(value, Request):
                yield from streams.joined(events, line)
                events = []
            yield value
            continue
        fields = value.content if isinstance(value.content, dict) else {}
        is_event = (
            value.is_event or streams.is_event(fields) or bool(events and "done" in events[0] and "done" in fields)
        )
        if events and not (is_event and fields and _goes_on(events[0], fields)):
            yield from streams.joined(events, line)
            events = []
        line = value.line
        if is_event:
            events += [fields] if fields else []
            if streams.is_last(fields):
                yield from streams.joined(events, line)
                events = []
        elif "role" in fields and role_of(fields) in _ASKING and not chosen.reply:
            turns = [*(() if role_of(fields) == "system" else turns[-_MOST_TURNS:]), fields]
        elif turns and "role" in fields:  # A chat with one message a line.
            yield from read_record({"prompt": turns * (len(turns) <= _MOST_TURNS), **fields}, line)
            turns = [*turns[-_MOST_TURNS:], fields]
        else:
            items = read_record(value.content, line, chosen)
            yield from _cut_off(items, line) if value.is_cut_off else items
    if events:
        yield from streams.joined(events, line)


def _goes_on(first: streams.Event, event: streams.Event) -> bool:
    """Some servers give each chunk an id of its own, so only one that opens a message starts another reply."""
    opens = any(
        "role" in (choice.get("delta") or {"role": None})
        for choice in event.get("choices") or ()
        if isinstance(choice, dict)
    )
    return event.get("id") == first.get("id") or not opens


def _cut_off(items: list[Item], line: int) -> Iterator[Item]:
    """The last reply did not end where its text does."""
    *whole, last = items or [BadLine(line, CUT_OFF)]
    yield from whole
    if isinstance(last, Exchange) and (last.reply.text or last.reply.reasoning or last.reply.calls):
        last.reply.finish_reason = "length" if last.reply.calls else None
        last.reply.token_ids = last.reply.completion_tokens = None
        if named := last.notes.get(READ_FROM):
            last.notes[READ_FROM] = named._replace(reply=f"{named.reply} (cut off)")
        yield last
    else:
        yield BadLine(line, CUT_OFF)
    if whole:
        yield BadLine(0, f"Line {line} is cut off, and may have held more replies; paste all of it.")
