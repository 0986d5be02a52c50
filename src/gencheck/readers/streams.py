"""A streamed reply, from its events."""

from typing import Any

from gencheck.readers.apis.anthropic import ANTHROPIC
from gencheck.readers.apis.ollama import read_ollama_reply
from gencheck.readers.apis.responses import RESPONSES
from gencheck.readers.base import READ_FROM, BadLine, Fields, Item, Value
from gencheck.readers.fields import read_record
from gencheck.readers.openai_reply import read_openai_reply
from gencheck.readers.parts import Ambiguous, is_list_of, parts_of
from gencheck.readers.saved_reply import failed_reply
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request

Event = dict[str, Any]

_ANTHROPICS = ("message_start", "message_delta", "message_stop", "content_block_", "ping")
_LAST = ("message_stop", "response.completed", "response.incomplete", "response.failed", "error")


def is_event(value: Event) -> bool:
    """By its own fields, for a stream that was saved without `data:`."""
    if "choices" in value:
        is_chunk = str(value.get("object")).endswith(".chunk")
        return is_chunk or (is_list_of(dict, value["choices"]) and "delta" in value["choices"][0])
    if "type" in value:
        return str(value["type"]).startswith((*_ANTHROPICS, "response."))
    return value.get("done") is False or (value.get("stop") is False and "content" in value)


def is_event_value(value: Value) -> bool:
    return value.is_event or (isinstance(value.content, dict) and is_event(value.content))


def is_last(event: Event) -> bool:
    is_done = event.get("done") is True or event.get("stop") is True or event.get("generated_text")
    return bool(is_done or event.get("type") in _LAST or _error_in(event))


def _error_in(event: Event) -> Any:
    inner = event.get("response") if event.get("type") == "response.failed" else None
    is_itself_one = "error" in (event.get("type"), event.get("object")) or inner
    return event.get("error") or (isinstance(inner, dict) and inner.get("error")) or (is_itself_one and event)


def _failed(events: list[Event], line: int) -> list[Item]:
    """It counts once, as a failure, and keeps the text that came before."""
    failure = failed_reply(_error_in(events[-1]))
    begun = [item for item in joined(events[:-1], line) if isinstance(item, Exchange)] if events[:-1] else []
    if not failure.error_status and (begun or not failure.refused):  # The engine had taken the request.
        failure.error, failure.refused = f"HTTP 200: {failure.error}", False
    for exchange in begun:
        exchange.reply.error, exchange.reply.refused = failure.error, failure.refused
    return [*begun] or [Exchange(id="", request=Request(), reply=failure)]


def joined(events: list[Event], line: int) -> list[Item]:
    try:
        if _error_in(events[-1]):
            return _failed(events, line)
        items = _read(events, line)
    except (Ambiguous, AttributeError, LookupError, TypeError, ValueError):
        return [BadLine(line, "the events up to here do not make a reply")]
    if not is_last(events[-1]):
        items = [i for i in items if isinstance(i, BadLine) or i.reply.message.in_words or i.reply.finish_reason]
    for item in items:
        if isinstance(item, Exchange):
            if item.reply.calls and not item.reply.finish_reason and not is_last(events[-1]):
                item.reply.finish_reason = "length"  # Or its arguments would look broken.
            item.notes[READ_FROM] = Fields("the events of each stream")
    return items or [BadLine(line, "the stream is cut off before its text")]


def _read(events: list[Event], line: int) -> list[Item]:
    first, last = events[0], events[-1]
    if last.get("generated_text") or "meta_info" in last:  # TGI's and SGLang's last event holds the whole text.
        return read_record(last, line)
    if replies := _replies(events):
        return [Exchange(id=str(first.get("id") or ""), request=Request(), reply=reply) for reply in replies]
    pieces = [parts_of(event.get("token") or event) for event in events]
    if not any(piece.keys() & {"echoed", "text"} for piece in pieces):
        raise ValueError("no event has text")
    text = "".join(piece.get("echoed", piece.get("text")) or "" for piece in pieces)
    # The last event of a stream holds only its own text and tokens.
    return read_record({**last, "tokens": None, "joined": text}, line, Fields("joined"))


def _choices_in(events: list[Any]) -> dict[int, bool]:
    """By index, whether each has its finish reason."""
    finished: dict[int, bool] = {}
    for event in events:
        choices = event.get("choices") if isinstance(event, dict) else None
        for place, choice in enumerate(choices or () if is_list_of(dict, choices) else ()):
            index = choice["index"] if isinstance(choice.get("index"), int) else place
            finished[index] = finished.get(index, False) or bool(choice.get("finish_reason"))
    return finished


def _only(index: int, event: Event) -> Event:
    """Without the usage, which is that of all the choices."""
    own = [each for place, each in enumerate(event.get("choices") or ()) if each.get("index", place) == index]
    return event | {"choices": [choice | {"index": 0} for choice in own], "usage": None}


def have_ended(events: list[Any]) -> bool:
    """`[DONE]` stands as an empty event."""
    finished, has_a_last = _choices_in(events), any(isinstance(e, dict) and (not e or is_last(e)) for e in events[-3:])
    return has_a_last or (bool(finished) and all(finished.values()))


def _replies(events: list[Event]) -> list[Reply]:
    kind = str(events[0].get("type"))
    if "choices" in events[0]:
        if len(indices := _choices_in(events)) < 2:
            return [read_openai_reply([*events, {}])]
        return [read_openai_reply([*(_only(index, event) for event in events), {}]) for index in indices]
    if "done" in events[0]:
        return [read_ollama_reply(events)]
    if kind.startswith(_ANTHROPICS):
        opened = {event.get("index") for event in events if event.get("type") == "content_block_start"}
        missing = {event["index"] for event in events if "index" in event} - opened  # Its start was not pasted.
        starts = [{"type": "content_block_start", "index": i, "content_block": {"type": "text"}} for i in missing]
        return [ANTHROPIC.reply([*starts, *events])]
    return [RESPONSES.reply(events)] if kind.startswith("response.") else []
