"""From the values that a file holds to exchanges. A stream or a chat may be spread over many of them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gencheck.readers import streams
from gencheck.readers.base import CUT_OFF, READ_FROM, BadLine, Fields, Item, Value
from gencheck.readers.fields import read_record
from gencheck.readers.parts import is_list_of, role_of
from gencheck.readers.saved_request import request_in
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request

_MOST_TURNS = 200
_ASKING = ("system", "developer", "user", "tool")

Found = Item | Value | Request


class _Asked(NamedTuple):
    request: Request
    if_unanswered: list[Item]


def items_of(found: Iterable[Found], chosen: Fields) -> Iterator[Item]:
    """A request that no reply follows is a bad line, unless a log printed it."""
    request, unanswered = None, list[Item]()
    for item in _read(_without_cut_events(found), chosen):
        if isinstance(item, _Asked | Request):
            yield from unanswered
            request, unanswered = (item, []) if isinstance(item, Request) else item
            continue
        if request and isinstance(item, Exchange) and not item.request.has_prompt:
            item.request, unanswered = request, []
            item.notes[READ_FROM] = item.notes.get(READ_FROM, Fields())._replace(prompt="the request before it")
        if request:
            yield from unanswered
            request, unanswered = None, []
        yield item
    yield from unanswered


def _is_event(value: Found | None) -> bool:
    return isinstance(value, Value) and streams.is_event_value(value)


def _without_cut_events(found: Iterable[Found]) -> Iterator[Found]:
    """A paste of a stream may start or end in the middle of a line."""
    before: Found | None = None
    held = None
    for value in found:
        if held and (before or not _is_event(value)):
            yield held
        if isinstance(value, BadLine):
            before, held = held or before, value
        else:
            before, held = value, None
            yield value
    if held and not _is_event(before):
        yield held


def _read(found: Iterable[Found], chosen: Fields) -> Iterator[Item | Request | _Asked]:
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
        ends_a_stream = events and (("done" in events[0] and "done" in fields) or fields.keys() == {"error"})
        is_event = value.is_event or streams.is_event(fields) or bool(ends_a_stream)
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
            if items and type(items[0]) is BadLine and "model" in fields and (request := request_in(fields)):
                yield _Asked(request, items)
            else:
                yield from _cut_off(items, line) if value.is_cut_off else items
    if events:
        yield from streams.joined(events, line)


def _goes_on(first: streams.Event, event: streams.Event) -> bool:
    """Some servers give each chunk an id of its own, so only one that opens a message starts another reply."""
    deltas = [choice.get("delta") for choice in event["choices"]] if is_list_of(dict, event.get("choices")) else []
    return event.get("id") == first.get("id") or all(isinstance(each, dict) and "role" not in each for each in deltas)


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
