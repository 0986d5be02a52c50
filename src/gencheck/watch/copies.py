"""From the relay's copy of a request and its answer to the replies in it."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import httpx2

from gencheck.readers import streams
from gencheck.readers.base import Fields, Value
from gencheck.readers.json_lines import JSON_LINES
from gencheck.readers.parts import Ambiguous, is_list_of, parts_of
from gencheck.readers.prompts import request_of
from gencheck.readers.saved_reply import failed_reply
from gencheck.readers.values import items_of
from gencheck.records.exchange import ABORTED, Call, Exchange, Reply
from gencheck.records.request import Original, Request
from gencheck.records.secrets import also_hiding, keys_in_fields, without_keys, without_keys_within
from gencheck.reports.keys import exchange_without_keys
from gencheck.watch.relay import MAX_COPIED_BYTES, Copy
from gencheck.watch.traffic import ABANDONED, MODEL, OTHER_ROUTE, STREAMED, NotSeen, Seen, fields_in

_KNOWN = re.compile(r"/(completions?|responses|messages|api/chat|api/generate)/?$")
_ASKS_FOR_NO_TEXT = re.compile(
    r"/(embed\w*|(de)?tokenize|count_tokens|input_tokens|re-?rank\w*|score|classify|pooling|encode|moderations|render|"
    r"apply-template|(un)?load\w*|flush_cache|reset_\w+|sleep|wake_up|abort\w*|cancel|lora-adapters|props|slots/\d+|"
    r"audio/speech|images/\w+|videos|files|uploads|batches|ping|api/(show|pull|push|create|copy|blobs/.+))/?$"
)
_PROMPT_FIELDS = ("prompt", "text", "inputs", "text_input", "input_prefix")


def traffic_in(copy: Copy, upstream: str, replica_field: str | None) -> list[Seen | NotSeen]:
    """Every request for text gives at least one entry, and none holds its client's keys."""
    if _ASKS_FOR_NO_TEXT.search(copy.path) or 300 <= copy.status < 400:
        return []
    body = _body(copy)
    with also_hiding(keys_in_fields([*copy.request_headers, *parse_qsl(copy.query), *body.items()])):
        try:
            traffic = list[Seen | NotSeen](_read(copy, body, upstream, replica_field))
        except (ValueError, RecursionError, httpx2.DecodingError):
            traffic = []
        return traffic or [_without_a_reply(copy)]


def _without_a_reply(copy: Copy) -> NotSeen:
    if not copy.is_whole:
        return NotSeen("no-reply")
    if not _KNOWN.search(copy.path):
        return NotSeen(OTHER_ROUTE)
    problem = "was over the size limit" if len(copy.response) >= MAX_COPIED_BYTES else "could not be read"
    return NotSeen("unreadable", f"A reply on {without_keys(copy.path)[:60]} {problem}.")


def _read(copy: Copy, body: dict[str, Any], upstream: str, replica_field: str | None) -> Iterator[Seen]:
    text = httpx2.Response(200, headers=copy.headers, content=bytes(copy.response)).content.decode("utf-8", "replace")
    try:
        values = [Value(1, json.loads(text))]
    except ValueError:
        values = [value for value in JSON_LINES.read(io.StringIO(text)) if isinstance(value, Value)]
    first = values[0].content if values else None
    is_known = bool(_KNOWN.search(copy.path) or (isinstance(first, dict) and "choices" in first))
    was_cut_short = False
    if copy.status >= 400:
        error = first or text
        replies = [failed_reply(error.get("error", error) if isinstance(error, dict) else error, copy.status)]
    else:
        replies, was_cut_short = _as_they_ended(copy, values, is_known=is_known)
    found = fields_in({"headers": copy.headers, "body": first}, replica_field)
    found |= {STREAMED: len(values) > 1} | ({MODEL: body["model"]} if isinstance(body.get("model"), str) else {})
    prompts = body.get("prompt")
    is_a_batch = is_list_of(str, prompts) and len(prompts) == len(replies)  # type: ignore[arg-type]
    for place, reply in enumerate(replies):
        if not (is_known or reply.error or reply.text.strip() or "generate" in copy.path):
            return  # On a route such as a transcription's, no text may be the right answer.
        own = body | {"prompt": body["prompt"][place]} if is_a_batch else body
        request = _request(own, copy.path) if is_known else _of_another_route(own)
        # llama-server answers a malformed request with 500.
        reply.refused |= reply.error_status == 500 and not (reply.text or request.has_prompt or _may_be_valid(body))
        with suppress(Ambiguous, AttributeError, LookupError, TypeError, ValueError):
            reply.max_tokens_used = 0 if parts_of(own).get("max_tokens") == 0 else None
        reply.call = Call(url=upstream.rstrip("/").removesuffix("/v1") + copy.path, body=own)
        exchange = exchange_without_keys(Exchange(id="", request=request, reply=reply))
        if exchange.notes.pop("held_key", None):  # What is left of its text is still checked.
            exchange.request.omitted = "key"
        seen = Seen.of(exchange, without_keys_within(found))
        seen.counts_as = OTHER_ROUTE if not is_known else ABANDONED if was_cut_short else None
        yield seen


def _as_they_ended(copy: Copy, values: list[Value], *, is_known: bool) -> tuple[list[Reply], bool]:
    """Also whether its client or the relay cut it short. Otherwise a missing end is the engine's failure."""
    replies = [item.reply for item in items_of(values, Fields()) if isinstance(item, Exchange)]
    is_stream = bool(values) and streams.is_event_value(values[0])
    # A client may hang up as soon as it has the last event.
    has_ended = streams.have_ended([value.content for value in values]) if is_stream else bool(replies)
    is_all_here = copy.is_whole and len(copy.response) < MAX_COPIED_BYTES
    if has_ended or (is_all_here and not (is_stream and is_known)):
        aborted = {"error": f"HTTP {copy.status}: the engine aborted its reply", "refused": False}
        is_unasked = not copy.was_left
        return [
            r.model_copy(update=aborted) if r.finish_reason == ABORTED and is_unasked else r for r in replies
        ], False
    if not (copy.has_failed or (is_all_here and not copy.was_left)):
        return [reply.model_copy(update={"finish_reason": reply.finish_reason or ABORTED}) for reply in replies], True
    what = f"HTTP {copy.status}: the engine cut its reply off" if copy.status else "the engine hung up with no reply"
    return [reply.model_copy(update={"error": what}) for reply in replies or [Reply()]], False


def _body(copy: Copy) -> dict[str, Any]:
    try:
        return body if isinstance(body := json.loads(copy.request), dict) else {}
    except (ValueError, RecursionError):
        return {}


def _may_be_valid(body: dict[str, Any]) -> bool:
    """Though gencheck cannot read it, as with audio."""
    turns = body.get("messages")
    has_turns = is_list_of(dict, turns) and all("role" in turn for turn in body["messages"])
    return bool(has_turns or body.get("prompt") or body.get("input"))


def _request(body: dict[str, Any], path: str) -> Request:
    """Without it, the reply's text is still checked."""
    try:
        return request_of(body, path)
    except (ValueError, RecursionError):
        return Request()


def _of_another_route(body: dict[str, Any]) -> Request:
    """Its prompt is a guess, which serves the text checks and must not be replayed."""
    prompt = next((body[name] for name in _PROMPT_FIELDS if isinstance(body.get(name), str)), None)
    return Request(prompt=prompt, original=Original(api="completions", body=body, unknown_fields=["its route"]))
