"""The tool calls of an OpenAI chat reply, put together from a stream's deltas as OpenAI's own client does it."""

import json
from typing import Any

from gencheck.readers.apis.base import id_errors
from gencheck.records.message import ToolCall


def _function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """Inspect puts the name alone under `function`, and the arguments as an object beside it."""
    if isinstance(function := entry.get("function"), str):
        return {"name": function, "arguments": json.dumps(entry.get("arguments"))}
    return function or {}


def call_of(entry: dict[str, Any]) -> ToolCall:
    function = _function_of(entry) or entry
    return ToolCall.of(function.get("name"), function.get("arguments", function.get("args")), entry.get("id"))


class CallCollector:
    def __init__(self) -> None:
        self.calls: list[ToolCall] = []
        self._by_index: dict[object, ToolCall] = {}
        self._errors: list[str] = []

    def add(self, entries: list[dict[str, Any]], *, is_delta: bool) -> None:
        for entry in entries:
            function = _function_of(entry)
            if not isinstance(function.get("arguments") or "", str) or function.get("arguments") == {}:
                self._errors.append("arguments as an object, where the API has a JSON string")
            piece = call_of(entry).model_copy(update={} if function.get("arguments") else {"arguments": ""})
            if is_delta:
                self._merge(piece, entry.get("index"))
            else:
                self.calls.append(call_of(entry))

    def _merge(self, piece: ToolCall, index: object) -> None:
        begun = self._by_index.get(index)
        if begun and not (piece.name and piece.id and begun.id and piece.id != begun.id):
            begun.name, begun.id = begun.name + piece.name, begun.id or piece.id
            begun.arguments += piece.arguments
            return
        if index != len(self.calls):
            self._errors.append("streamed calls whose indices do not count up from 0")
        self._by_index[index] = piece
        self.calls.append(piece)

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys([*self._errors, *id_errors(self.calls)]))
