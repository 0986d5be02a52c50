"""A model's chat template, rendered by transformers."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from gencheck.model.hub import quieten_libraries
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.image import Image
from gencheck.records.message import Message

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "Zebra"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def _as_parts(*parts: str | Image) -> list[dict[str, str]]:
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]


class TemplateRefuses(GencheckError):
    """Some templates refuse a system message, or roles that do not alternate."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]
    source_for_tools: str | None = None

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in self.source or "date_string" in self.source

    @cached_property
    def wants_content_parts(self) -> bool:
        """Many multimodal templates render nothing of a plain string. Engines then wrap it, as is done here."""

        def shows(content: object) -> bool:
            with suppress(TemplateRefuses):
                return _MARK in self._rendered([{"role": "user", "content": content}], self.source, True)
            return False

        return not shows(_MARK) and shows(_as_parts(_MARK))

    def render(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any] = {},
        *,
        generation_prompt: bool = True,
        today: datetime | None = None,
        **names: Any,
    ) -> str:
        """`arguments` are the template's own, and the tools."""
        source = self.source_for_tools if self.source_for_tools and arguments.get("tools") else self.source
        # transformers takes only plain data for a template, so the calls are replaced by what they would give.
        source = _DATE_CALL.sub(lambda call: repr(today.strftime(call[2])), source) if today else source
        names |= arguments
        try:
            return self._rendered([self._turn(message) for message in messages], source, generation_prompt, names)
        except TemplateRefuses:
            if not any(message.tool_calls for message in messages):
                raise
        # Some templates want the arguments of a call as JSON text.
        return self._rendered([self._turn(m, parsed=False) for m in messages], source, generation_prompt, names)

    def _turn(self, message: Message, *, parsed: bool = True) -> dict[str, Any]:
        turn = message.as_openai(*_REASONING_FIELDS)
        in_parts = self.wants_content_parts or message.images
        turn["content"] = _as_parts(*message.texts_and_images) if in_parts else message.content
        if message.role == "developer" and "developer" not in self.source:
            turn["role"] = "system"
        if message.tool_calls and parsed:
            turn["tool_calls"] = [call.as_openai(call.values) for call in message.tool_calls]
        return turn

    def _rendered(
        self, chat: list[dict[str, Any]], source: str, generation_prompt: bool, names: Mapping[str, Any] = {}
    ) -> str:
        quieten_libraries()
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered, _ = render_jinja_template(
                conversations=[chat],
                chat_template=source,
                add_generation_prompt=generation_prompt,
                **{**self.special_tokens, **names},
            )
        except Exception as error:
            raise TemplateRefuses(
                f"The model's chat template cannot render this chat ({first_line(error)}); send it already templated."
            ) from None
        return str(rendered[0])
