"""The text that a model writes for a given reply: what its template adds to a chat when that reply joins it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gencheck.model.markup import shared_end, shared_start
from gencheck.model.template import ChatTemplate
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.message import Message, ToolCall

QUESTION = Message(role="user", content="Name an animal.")
ANSWER = "Zebra"


def reply(content: str = "", *calls: ToolCall, reasoning: str | None = None) -> Message:
    """Its calls get ids of nine letters and digits, on which Mistral's templates insist."""
    numbered = [call.model_copy(update={"id": call_id(place, call)}) for place, call in enumerate(calls)]
    return Message(role="assistant", content=content, reasoning=reasoning, tool_calls=numbered or None)


def call_id(place: int, call: ToolCall | None = None) -> str:
    return call.id if call and call.id and re.fullmatch("[A-Za-z0-9]{9}", call.id) else f"Qx7Lm2Z{place % 100:02}"


@dataclass(frozen=True)
class TurnWriter:
    template: ChatTemplate
    end_tokens: Sequence[str]
    arguments: Mapping[str, Any]
    reasoning: ReasoningFormat | None = None

    @cached_property
    def prompt(self) -> str:
        return self.template.render([QUESTION], self.arguments)

    def whole_chat(self, turn: Message) -> str:
        return self.template.render([QUESTION, turn], self.arguments, generation_prompt=False)

    def added(self, turn: Message) -> str:
        """From where the chat with this turn parts from the prompt. It holds the end of the turn too."""
        whole = self.whole_chat(turn)
        return whole[len(shared_start(self.prompt, whole)) :]

    def answer(self, turn: Message) -> str:
        """The content and the calls, without reasoning and without the end token."""
        text = self.added(turn.model_copy(update={"reasoning": None}))
        if marks := self.reasoning:  # Many templates give every turn a block, even an empty one.
            opening, closing = re.escape(marks.opening.strip()), re.escape(marks.closing.strip())
            text = re.sub(rf"\A\s*(?:{opening})?\s*{closing}\s*", "", text)
        ends = [place for token in self.end_tokens if token and (place := text.find(token, 1)) > 0]
        return text[: min(ends)] if ends else text.removesuffix(shared_end(text, self._end_of_turn))

    def written(self, turn: Message, prompt: str) -> str:
        """All that the model writes after this prompt, which may have opened its reasoning."""
        answer = self.answer(turn) if turn.content or turn.tool_calls else ""
        if not (marks := self.reasoning) or not (turn.reasoning or marks.is_open_after(prompt)):
            return answer
        # White space that the server left at an edge is the model's own.
        thought = turn.reasoning or ""
        opening = "" if marks.is_open_after(prompt) else marks.opening
        opening = opening.rstrip() if thought[:1].isspace() else opening
        closing = marks.closing.lstrip() if thought[-1:].isspace() else marks.closing
        closing = closing.rstrip() if answer[:1].isspace() else closing
        return opening + thought + (closing + answer if answer else "")

    @cached_property
    def _end_of_turn(self) -> str:
        return self.added(reply(ANSWER)).partition(ANSWER)[2]
