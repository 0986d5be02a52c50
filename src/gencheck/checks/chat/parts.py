"""The parts of a request, and which of them a prompt lacks. Words are compared, so that markup does not matter."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gencheck.checks.chat.probes import CALLS, LOOP_REASONING, OLD_REASONING, RESULTS, TOOLS
from gencheck.model.markup import words
from gencheck.records.chat_format import ReasoningFormat
from gencheck.records.request import Request
from gencheck.stats.thresholds import DROPPED_SHARE

_BY_ROLE = {"tool": RESULTS, "system": "the system message", "developer": "the system message"}


class Part(NamedTuple):
    kind: str
    words: list[str]


def parts_of(request: Request, marks: ReasoningFormat | None) -> list[Part]:
    return [part for kind, text in _texts(request, marks) if (part := Part(kind, words(text))).words]


def _texts(request: Request, marks: ReasoningFormat | None) -> Iterator[tuple[str, str]]:
    if request.settings.tool_choice in (None, "auto", "required"):  # Otherwise an engine may leave tools out.
        yield from ((TOOLS, f"{name} {tool.get('description') or ''}") for name, tool in request.functions.items())
    messages, marks = request.messages or [], marks or ReasoningFormat()
    last_question = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    for place, message in enumerate(messages):
        content, reasoning = message.content, message.reasoning or ""
        if message.role == "assistant" and marks.closing.strip() in content:
            inline, _, content = content.partition(marks.closing.strip())
            reasoning += re.sub(rf"\A\s*{re.escape(marks.opening.strip())}", " ", inline)
        yield OLD_REASONING if place < last_question else LOOP_REASONING, reasoning
        beside = (
            "text beside a call"
            if message.tool_calls
            else f"a message of the {'user' if message.role == 'user' else 'assistant'}"
        )
        yield _BY_ROLE.get(message.role, beside), content
        yield from ((CALLS, str(call)) for call in message.tool_calls or ())


def lacking(parts: list[Part], having: str | None, prompt: str) -> list[str]:
    """The kinds of parts that `having` holds and the prompt does not. None stands for the request itself."""
    theirs = words(prompt)
    ours = [word for part in parts for word in part.words] if having is None else words(having)
    lost, texts, kinds = Counter(ours) - Counter(theirs), [f" {' '.join(each)} " for each in (ours, theirs)], set()
    # The longest first, since a short part shares its few words with others.
    for kind, own in sorted(parts, key=lambda part: -len(part.words)):
        gone, phrase = Counter(own) & lost, f" {' '.join(own)} "
        is_still_there = 0 < texts[1].count(phrase) >= texts[0].count(phrase)
        if gone.total() >= DROPPED_SHARE * len(own) and not is_still_there:
            kinds.add(kind)
            lost -= gone
    return [kind for kind in dict.fromkeys(part.kind for part in parts) if kind in kinds]
