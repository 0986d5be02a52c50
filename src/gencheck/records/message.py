"""One turn of a chat, with its images, its tool calls and its reasoning."""

import json
from contextlib import suppress
from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer

from gencheck.records.base import Record
from gencheck.records.image import Image


class ToolCall(Record):
    name: str = ""
    arguments: str = "{}"
    """JSON as it came, which may be broken."""
    id: str | None = None

    @classmethod
    def of(cls, name: object, arguments: object, call_id: object = None) -> "ToolCall":
        """`arguments` is JSON text, or the value itself."""
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
        return cls(name=str(name or ""), arguments=text, id=str(call_id) if call_id else None)

    @property
    def values(self) -> dict[str, Any] | None:
        """None if the arguments are not one JSON object."""
        with suppress(ValueError, RecursionError):
            if isinstance(values := json.loads(self.arguments.strip() or "{}"), dict):
                return values
        return None

    def as_openai(self, arguments: object = None) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments if arguments is None else arguments}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


class Message(Record):
    role: str
    content: str
    parts: list[str] | None = None
    """The texts of its content parts, if it came in several. `content` joins them with line ends."""
    images: list[Image] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None

    @model_serializer(mode="wrap")
    def _without_absent_fields(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}

    @property
    def is_plain(self) -> bool:
        return self.role != "tool" and not (self.parts or self.reasoning or self.tool_calls or self.name)

    @property
    def texts_and_images(self) -> list[str | Image]:
        texts = self.parts or [self.content] * bool(self.content or not self.images)
        placed: list[tuple[int, str | Image]] = [(image.place, image) for image in self.images or ()]
        placed += enumerate(texts)
        return [part for _, part in sorted(placed, key=lambda pair: pair[0])]

    def as_openai(self, *reasoning_fields: str) -> dict[str, Any]:
        """Servers and templates each read reasoning from a field of their own."""
        parts = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image_url", "image_url": {"url": part.url}}
            for part in self.texts_and_images
        ]
        fields = {
            "role": self.role,
            "content": parts if self.parts or self.images else self.content,
            "tool_calls": [call.as_openai() for call in self.tool_calls] if self.tool_calls else None,
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            **dict.fromkeys(reasoning_fields, self.reasoning),
        }
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def in_words(self) -> str:
        """For a report. Plain content stands as it is."""
        if not (self.reasoning or self.tool_calls):
            return self.content
        texts = [f"{name}: {text}" for name, text in (("reasoning", self.reasoning), ("content", self.content)) if text]
        return "\n".join([*texts, *(f"call: {call}" for call in self.tool_calls or ())])
