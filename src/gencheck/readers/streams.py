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
    if not failure.error_status and not failure.refused:  # The engine said so itself, in a reply that had begun.
        failure.error = f"HTTP 200: {failure.error}"
    begun = [item for item in joined(events[:-1], line) if isinstance(item, Exchange)] if events[:-1] else []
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
    for item in items:
        if isinstance(item, Exchange):
            if not (item.reply.message.in_words or item.reply.finish_reason or is_last(events[-1])):
                return [BadLine(line, "the stream is cut off before its text")]
            if item.reply.calls and not item.reply.finish_reason and not is_last(events[-1]):
                item.reply.finish_reason = "length"  # Or its arguments would look broken.
            item.notes[READ_FROM] = Fields("the events of each stream")
    return items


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


def _replies(events: list[Event]) -> list[Reply]:
    kind = str(events[0].get("type"))
    if "choices" in events[0]:
        reply = read_openai_reply([*events, {}])
        others, reply.other_texts = reply.other_texts or [], None
        return [reply, *(Reply(text=text) for text in others)]
    if "done" in events[0]:
        return [read_ollama_reply(events)]
    if kind.startswith(_ANTHROPICS):
        opened = {event.get("index") for event in events if event.get("type") == "content_block_start"}
        missing = {event["index"] for event in events if "index" in event} - opened  # Its start was not pasted.
        starts = [{"type": "content_block_start", "index": i, "content_block": {"type": "text"}} for i in missing]
        return [ANTHROPIC.reply([*starts, *events])]
    return [RESPONSES.reply(events)] if kind.startswith("response.") else []
