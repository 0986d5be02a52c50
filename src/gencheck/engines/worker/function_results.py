"""From whatever a user's function returns to the fields of a reply."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_NAMES = {
    "text": ("text", "generated_text", "content", "output", "completion", "response"),
    "token_ids": ("token_ids", "output_ids", "ids"),
    "finish_reason": ("finish_reason",),
    "prompt_ids": ("prompt_ids", "prompt_token_ids"),
    "prompt_tokens": ("prompt_tokens",),
    "completion_tokens": ("completion_tokens",),
}


class ResultReader:
    def read(self, result: Any, request: dict[str, Any]) -> dict[str, Any]:
        if inspect.isawaitable(result) or inspect.isasyncgen(result):
            loop, thread = self._event_loop
            result = thread.submit(loop.run_until_complete, _awaited(result)).result()
        if isinstance(result, Iterator):
            return _joined([_fields(piece) for piece in result])
        if request["settings"].get("n", 1) > 1 and isinstance(result, (list, tuple)):
            first, *others = map(_fields, result)
            return {**first, "other_texts": [other.get("text", "") for other in others]}
        reply = _fields(result)
        if "text" not in reply and "token_ids" not in reply:
            raise TypeError(f"the function returned a {type(result).__name__} with neither text nor token ids")
        return reply

    @functools.cached_property
    def _event_loop(self) -> tuple[asyncio.AbstractEventLoop, ThreadPoolExecutor]:
        """One for all calls, as async clients expect; on its own thread, since a notebook's is already running."""
        return asyncio.new_event_loop(), ThreadPoolExecutor(1)


async def _awaited(result: Any) -> Any:
    return iter([piece async for piece in result]) if inspect.isasyncgen(result) else await result


def _joined(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    reply = {name: value for piece in pieces for name, value in piece.items()}
    reply["text"] = "".join(piece.get("text", "") for piece in pieces)
    reply["token_ids"] = [token for piece in pieces for token in piece.get("token_ids", [])] or None
    return reply


def _fields(result: Any) -> dict[str, Any]:
    result = _plain(result)
    if isinstance(result, str):
        return {"text": result}
    if isinstance(result, int):
        return {"token_ids": [result]}
    if isinstance(result, (list, tuple)):
        items = [_plain(item) for item in result]
        if all(isinstance(item, int) for item in items):
            return {"token_ids": items}
        parts = [_fields(item) for item in items]  # A batch of one, or a pair of text and ids.
        return {name: value for part in reversed(parts) for name, value in part.items()}
    found = {name: _plain(_first(result, *spellings)) for name, spellings in _NAMES.items()}
    fields = {name: value for name, value in found.items() if value is not None}
    if "finish_reason" in fields:
        fields["finish_reason"] = str(getattr(fields["finish_reason"], "value", fields["finish_reason"]))
    # The shapes of OpenAI's and vLLM's replies.
    for inner in (_first(result, "choices", "outputs", "message", "delta"), _first(result, "usage")):
        if inner:
            fields = {**_fields(inner), **fields}
    return fields


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def _first(holder: Any, *names: str) -> Any:
    values = (holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None) for name in names)
    return next((value for value in values if value is not None), None)
