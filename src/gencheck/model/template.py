"""A model's chat template, rendered by transformers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from gencheck.model.hub import quieten_libraries
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.request import Message

_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "Zebra"


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class TemplateRefuses(GencheckError):
    """Some templates refuse a system message, or roles that do not alternate."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]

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
        *,
        generation_prompt: bool = True,
        today: datetime | None = None,
        **names: Any,
    ) -> str:
        # transformers takes only plain data for a template, so the calls are replaced by what they would give.
        source = _DATE_CALL.sub(lambda call: repr(today.strftime(call[2])), self.source) if today else self.source
        chat = [message.model_dump() for message in messages]
        if self.wants_content_parts:
            chat = [message | {"content": _as_parts(message["content"])} for message in chat]
        return self._rendered(chat, source, generation_prompt, **names)

    def _rendered(self, chat: list[dict[str, Any]], source: str, generation_prompt: bool, **names: Any) -> str:
        quieten_libraries()
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered, _ = render_jinja_template(
                conversations=[chat],
                chat_template=source,
                add_generation_prompt=generation_prompt,
                **self.special_tokens,
                **names,
            )
        except Exception as error:
            raise TemplateRefuses(
                f"The model's chat template cannot render this chat ({first_line(error)}); send it already templated."
            ) from None
        return str(rendered[0])
