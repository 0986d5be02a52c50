"""From the relay's copy of a request and its answer to the replies in it."""

import io
import json
from collections.abc import Iterator
from typing import Any

import httpx2

from gencheck.readers.base import Fields, Value
from gencheck.readers.json_lines import JSON_LINES
from gencheck.readers.parts import Ambiguous, is_list_of
from gencheck.readers.prompts import request_of
from gencheck.readers.saved_reply import failed_reply
from gencheck.readers.values import items_of
from gencheck.records.exchange import Call, Exchange, Reply
from gencheck.records.request import Request
from gencheck.watch.relay import MAX_COPIED_BYTES, Copy
from gencheck.watch.traffic import MODEL, STREAMED, NotSeen, Seen, fields_in


def traffic_in(copy: Copy, upstream: str, replica_field: str | None) -> Iterator[Seen | NotSeen]:
    if copy.size > MAX_COPIED_BYTES:
        yield NotSeen("unreadable", problem="A request and its reply were over the size limit.")
        return
    try:
        yield from _read(copy, upstream, replica_field)
    except (ValueError, RecursionError, Ambiguous, httpx2.DecodingError):
        yield NotSeen("unreadable", problem=f"A reply on {copy.path[:60]} could not be read.")


def _read(copy: Copy, upstream: str, replica_field: str | None) -> Iterator[Seen | NotSeen]:
    text = httpx2.Response(200, headers=copy.headers, content=bytes(copy.response)).content.decode("utf-8", "replace")
    try:
        values = [Value(1, json.loads(text))]
    except ValueError:
        values = [value for value in JSON_LINES.read(io.StringIO(text)) if isinstance(value, Value)]
    if copy.status >= 400:
        error = values[0].content if values else text[:200]
        replies = [failed_reply(error.get("error", error) if isinstance(error, dict) else error, copy.status)]
    elif copy.failure:
        replies = [Reply(error=f"HTTP 502: {copy.failure}")]
    else:
        replies = [item.reply for item in items_of(values, Fields()) if isinstance(item, Exchange)]
    # A client may hang up as soon as it has the last event.
    if not (copy.is_whole or copy.failure or (replies and replies[0].finish_reason)):
        yield NotSeen("abandoned")
        return
    if not replies:
        raise ValueError("it holds no reply")
    body = _body(copy)
    found = fields_in({"headers": copy.headers, "body": values[0].content if values else None}, replica_field)
    found |= {STREAMED: len(values) > 1} | ({MODEL: body["model"]} if isinstance(body.get("model"), str) else {})
    prompts = body.get("prompt")
    is_a_batch = is_list_of(str, prompts) and len(prompts) == len(replies)  # type: ignore[arg-type]
    for place, reply in enumerate(replies):
        own = body | {"prompt": body["prompt"][place]} if is_a_batch else body
        request = _request(own, copy.path)
        # llama-server answers a malformed request with 500.
        reply.refused |= reply.error_status == 500 and not (request.has_prompt or isinstance(prompts, list))
        reply.call = Call(url=upstream.rstrip("/").removesuffix("/v1") + copy.path, body=own)
        yield Seen.of(Exchange(id="", request=request, reply=reply), found)


def _body(copy: Copy) -> dict[str, Any]:
    try:
        return body if isinstance(body := json.loads(copy.request), dict) else {}
    except (ValueError, RecursionError):
        return {}


def _request(body: dict[str, Any], path: str) -> Request:
    """Without it, the reply's text is still checked."""
    try:
        return request_of(body, path)
    except (ValueError, RecursionError):
        return Request()
