"""Learns from a chat template how the model writes calls and reasoning, by rendering replies with known values."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gencheck.model.calls import ARGUMENT, TOOL, json_values_in, object_format, read_calls
from gencheck.model.markup import TAG, between, pieces, shared_end, shared_start, words
from gencheck.model.template import ChatTemplate, TemplateRefuses
from gencheck.model.turns import ANSWER, QUESTION, TurnWriter, reply
from gencheck.records.chat_format import CallFormat, ChatFormat, ReasoningFormat, ValueMarkup
from gencheck.records.message import Message, ToolCall

_THOUGHT, _OTHER_TOOL, _OTHER_ARGUMENT = "Quagga", "okapiB", "tapirB"
_TEXTS, _NUMBERS = ("Ibex", "Gnu"), (90417, 53862)
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A word."} for key in (ARGUMENT, _OTHER_ARGUMENT)},
    "required": [ARGUMENT],
}
_FUNCTIONS = {name: {"name": name, "description": "A tool.", "parameters": _SCHEMA} for name in (TOOL, _OTHER_TOOL)}
_WITH_TOOLS = {"tools": [{"type": "function", "function": function} for function in _FUNCTIONS.values()]}
_ABOUT_REASONING = re.compile(r"\b[a-z_]*(?:think|reason)[a-z_]*\b")
_USUAL_SWITCHES = ("enable_thinking", "thinking")


def learn_chat_format(template: ChatTemplate, end_tokens: Sequence[str], special_tokens: Sequence[str]) -> ChatFormat:
    names = list(dict.fromkeys([*_USUAL_SWITCHES, *_ABOUT_REASONING.findall(template.source)]))
    switch = _first_switch(names[: len(_USUAL_SWITCHES)], lambda arguments: template.render([QUESTION], arguments))
    writer = TurnWriter(template, end_tokens, {switch: True} if switch else {})
    learnt = ChatFormat(bos_token=template.special_tokens.get("bos_token", ""), is_dated=template.is_dated)
    with suppress(TemplateRefuses):
        learnt.reasoning = _reasoning(writer)
        writer = replace(writer, reasoning=learnt.reasoning)
        learnt.answer_opening = writer.answer(reply(ANSWER)).partition(ANSWER)[0].strip()
    if learnt.reasoning:
        history = [QUESTION, reply(ANSWER, reasoning=_THOUGHT), QUESTION]
        learnt.history_switch = _first_switch(names, lambda arguments: _THOUGHT in template.render(history, arguments))
        learnt.thinking_switch = switch
    with suppress(TemplateRefuses):
        writer = replace(writer, arguments={**writer.arguments, **_WITH_TOOLS})
        learnt.takes_tools = TOOL in writer.prompt
        learnt.calls = _calls(writer, special_tokens) if learnt.takes_tools else None
    return learnt


def _first_switch(names: Sequence[str], outcome: Callable[[dict[str, Any]], object]) -> str | None:
    for name in names:
        with suppress(TemplateRefuses):
            if outcome({name: True}) != outcome({name: False}):
                return name
    return None


def _reasoning(writer: TurnWriter) -> ReasoningFormat | None:
    """Some templates render reasoning only beside a call, and some name its tags but never render it."""
    with_tools = replace(writer, arguments={**writer.arguments, **_WITH_TOOLS})
    for each, turn, mark in ((writer, reply(ANSWER), ANSWER), (with_tools, reply("", ToolCall(name=TOOL)), TOOL)):
        with suppress(TemplateRefuses):
            thinking = turn.model_copy(update={"reasoning": _THOUGHT})
            if (found := _around_the_thought(each, thinking, turn, mark)) and found.closing.strip():
                return found
    return ReasoningFormat() if "<think>" in writer.template.source or "</think>" in writer.template.source else None


def _around_the_thought(writer: TurnWriter, thinking: Message, plain: Message, mark: str) -> ReasoningFormat | None:
    opening, found, rest = writer.added(thinking).partition(_THOUGHT)
    if not found:
        return None
    if not opening.strip():  # The prompt has opened it.
        before = writer.whole_chat(thinking).partition(_THOUGHT)[0]
        opening = before[max((tag.start() for tag in TAG.finditer(before)), default=0) :]
    closing, without = rest.partition(mark)[0], writer.added(plain).partition(mark)[0]
    if mark == TOOL and (tag := TAG.search(closing)):
        return ReasoningFormat(opening=opening, closing=closing[: tag.end()])
    first = next((piece for piece in pieces(closing) if piece.strip()), "")
    # What stands before the answer without reasoning too is not part of the closing, unless it is an empty block.
    return ReasoningFormat(opening=opening, closing=closing if first in without else closing.removesuffix(without))


def _calls(writer: TurnWriter, special_tokens: Sequence[str]) -> CallFormat | None:
    def written(*values: object) -> str:
        return writer.answer(reply("", ToolCall.of(TOOL, dict(zip(_SCHEMA["properties"], values, strict=False)))))

    call, one = ToolCall.of(TOOL, {ARGUMENT: _TEXTS[0]}), written(_TEXTS[0])
    if TOOL not in one or _TEXTS[0] not in one:
        return None
    two = ""
    with suppress(TemplateRefuses):
        two = writer.answer(reply("", call, ToolCall(name=_OTHER_TOOL)))
    learnt = object_format(one, _FUNCTIONS) or _after_its_name(written, two)
    learnt.words = sorted({*words(one), *words(two)} - {*words(f"{call} {_OTHER_TOOL}")})
    learnt.special_tokens = [token for token in special_tokens if token in one + two]
    read = read_calls(one, learnt, _FUNCTIONS)
    return learnt if read and [(c.name, c.values) for c in read.calls] == [(call.name, call.values)] else None


def _after_its_name(written: Callable[..., str], two: str) -> CallFormat:
    one = written(_TEXTS[0])
    opening, _, rest = one.partition(TOOL)
    later = between(two, _TEXTS[0], _OTHER_TOOL) if _OTHER_TOOL in two else opening
    learnt = CallFormat(
        shape="json",
        opening=opening,
        closing="".join(TAG.findall(rest.partition(_TEXTS[0])[2])[-1:]),
        before_later_name=shared_end(opening, later) if shared_end(opening, later).strip() else later.rstrip()[-1:],
    )
    if start := next((start for start, _, value in json_values_in(rest) if value == {ARGUMENT: _TEXTS[0]}), None):
        return learnt.model_copy(update={"after_name": rest[:start]})
    if rest.startswith("{") and _TEXTS[0] in str(next(json_values_in(rest), "")):
        return learnt
    texts, numbers = (written(*values).partition(TOOL)[2] for values in (_TEXTS, _NUMBERS))
    before_keys = texts.partition(ARGUMENT)[0], between(texts, _TEXTS[0], _OTHER_ARGUMENT)
    learnt.shape, learnt.before_key = "pairs", shared_end(*before_keys)
    learnt.after_name = shared_start(rest, written().partition(TOOL)[2])
    learnt.values = [_value_markup(texts, *_TEXTS), _value_markup(numbers, *map(str, _NUMBERS))]
    return learnt


def _value_markup(text: str, first: str, second: str) -> ValueMarkup:
    ends = between(text, first, _OTHER_ARGUMENT), text.partition(second)[2]
    shared = shared_start(*ends)
    tagged = TAG.search(shared)
    after = [shared[: tagged.end()] if tagged else shared] if shared.strip() else [end.strip()[:1] for end in ends]
    return ValueMarkup(before=between(text, ARGUMENT, first), after=after)
