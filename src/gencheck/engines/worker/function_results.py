"""From whatever a user's function returns to the fields of a reply."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import re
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
_SPECIAL_TOKEN = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,20}\]")
_SKIPPABLE = re.compile(rf"(?:\s|{_SPECIAL_TOKEN.pattern})*")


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


class EchoRemover:
    """A model may repeat its prompt, so the first reply decides whether the function echoes."""

    def __init__(self) -> None:
        self._echoes: dict[str, bool] = {}

    def remove(self, request: dict[str, Any], reply: dict[str, Any]) -> dict[str, Any]:
        prompt_ids = reply.get("prompt_ids") or request.get("prompt_ids")
        for field, prompt, find in (("text", request.get("prompt"), _text_end), ("token_ids", prompt_ids, _ids_end)):
            if prompt and reply.get(field):
                end = find(prompt, reply[field])
                if self._echoes.setdefault(field, end > 0):
                    reply[field] = reply[field][end:]
        if self._echoes.get("text") and not prompt_ids:  # The ids may hold the prompt too, and its end is not known.
            reply.pop("token_ids", None)
        return reply


def _ids_end(prompt: Any, ids: Any) -> int:
    """Where the echo ends, or 0. The function may have put a BOS before it."""
    return next((start + len(prompt) for start in (0, 1) if ids[start : start + len(prompt)] == prompt), 0)


def _text_end(prompt: Any, text: Any) -> int:
    """Where the echo ends, or 0. Decoding may have added or dropped special tokens and spaces."""
    if not isinstance(text, str):
        return 0
    if text.startswith(prompt):
        return len(prompt)
    end = 0
    for character in "".join(_SPECIAL_TOKEN.sub("", prompt).split()):
        end = _SKIPPABLE.match(text, end).end()  # type: ignore[union-attr]
        if text[end : end + 1] != character:
            return 0
        end += 1
    # What follows the prompt's last word is taken only as far as the prompt has it: the rest is the reply's.
    for piece in reversed(_tail(prompt)) if end else ():
        end += len(piece) if text.startswith(piece, end) else 0
    return end


def _tail(prompt: str) -> list[str]:
    """The special tokens and white space with which the prompt ends, the last first."""
    pieces = reversed(re.findall(rf"{_SPECIAL_TOKEN.pattern}|.", prompt, re.S))
    return list(itertools.takewhile(lambda piece: len(piece) > 1 or piece.isspace(), pieces))
