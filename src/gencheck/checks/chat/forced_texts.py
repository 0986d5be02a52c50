"""Hard texts for an engine's parser. The model's template writes each from a known reply, which is the right parse."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gencheck.model.calls import read_calls
from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.model.turns import reply
from gencheck.readers.apis.base import function_tool
from gencheck.records.chat_format import CallFormat, ChatProbe
from gencheck.records.message import Message, ToolCall
from gencheck.records.request import ForcedText, Request

ONE_CALL, CUT_CALL, CALL_IN_REASONING = "one call", "a reply cut in mid-call", "a call inside the reasoning"
REASONING_AND_ANSWER = "reasoning and an answer"

_SAVE, _LIST = "save_note", "list_notes"
_NOTE = {
    "text": {"type": "string", "description": "What the note says."},
    "code": {"type": "string", "description": "Its reference code."},
    "copies": {"type": "integer", "description": "How many to keep."},
    "place": {
        "type": "object",
        "description": "Where it goes.",
        "properties": {"shelves": {"type": "array", "items": {"type": "integer"}}, "locked": {"type": "boolean"}},
    },
}
NOTE_TOOLS = [
    function_tool(_SAVE, "Save a note.", {"type": "object", "properties": _NOTE, "required": ["text"]}),
    function_tool(_LIST, "List the notes.", {"type": "object", "properties": {}}),
]
_THOUGHT = "A note would do."
_CUT_AT = "milk"

Arguments = dict[str, Any] | None


def _save(text: str, **others: object) -> ToolCall:
    return ToolCall.of(_SAVE, {"text": text, **others})


def _replies_with_calls(format: CallFormat) -> dict[str, Message]:
    # Where values are not quoted, one cannot hold the markup that would end it.
    markup = "" if format.shape == "pairs" else f" {format.closing.strip()} {format.opening.strip()[:40]}".rstrip()
    return {
        ONE_CALL: reply("", _save(f"Buy {_CUT_AT} today")),
        "several calls": reply("", _save("Buy tea"), _save("Call Ann"), ToolCall.of(_SAVE, {"text": "Sweep"})),
        "text before a call": reply("I will save that.", _save("Buy tea")),
        "no arguments": reply("", ToolCall(name=_LIST)),
        "nested objects": reply("", _save("Tea", place={"shelves": [1, 2], "locked": True})),
        "numbers as strings": reply("", _save("12", code="007", copies=7)),
        "quotes, line ends and Unicode": reply("", _save('Say "hi"\nin C:\\new to Zoë, 猫 🦊')),
        "markup inside a string": reply("", _save(f"<b>a</b> &amp; {{x}} ]{markup} end")),
    }


def _probe(tools: Any, arguments: Arguments, turn: Message, forced: ForcedText) -> ChatProbe:
    request = Request.chat("Save my notes.", temperature=0, max_tokens=len(forced.whole.encode()) // 2 + 16)
    request = request.but(tools=tools, chat_template_kwargs=arguments, forced=forced, wants_details=True)
    is_parallel = len(turn.tool_calls or ()) > 1
    return ChatProbe(
        request=request.but(parallel_tool_calls=is_parallel or None), notes={"expected": turn.model_dump()}
    )


def _calls(
    format: CallFormat, write: Callable[[Message], str], arguments: Arguments
) -> Iterator[tuple[str, ChatProbe]]:
    """A text counts only if it reads back as it was meant: a template may be unable to write it."""
    functions = Request(tools=NOTE_TOOLS).functions
    for name, turn in _replies_with_calls(format).items():
        with suppress(TemplateRefuses):
            read = read_calls(text := write(turn), format, functions)
            wanted = [(call.name, call.values) for call in turn.tool_calls or ()]
            if read and [(call.name, call.values) for call in read.calls] == wanted and turn.content in read.before:
                yield name, _probe(NOTE_TOOLS, arguments, turn, ForcedText(answer=text, whole=text))
                if name == ONE_CALL:
                    start = text[: text.index(_CUT_AT) + len(_CUT_AT)]
                    yield (
                        CUT_CALL,
                        _probe(NOTE_TOOLS, arguments, turn, ForcedText(answer=start, whole=start, is_cut=True)),
                    )


def forced_calls(card: ModelCard, arguments: Arguments) -> dict[str, ChatProbe]:
    if not (format := card.chat_format.calls):
        return {}
    return dict(_calls(format, card.turn_writer((arguments or {}) | {"tools": NOTE_TOOLS}).answer, arguments))


def forced_like(format: CallFormat, example: Any, arguments: Arguments) -> dict[str, ChatProbe]:
    """For a template that renders no call: in the markup, and with the keys, of the JSON that the model wrote."""
    fields = example[0] if isinstance(example, list) else example
    name_key = next((key for key, value in fields.items() if isinstance(value, str)), "name")

    def as_json(call: ToolCall) -> dict[str, Any]:
        return {key: call.name if key == name_key else call.values for key in fields}

    def write(turn: Message) -> str:
        calls = [as_json(call) for call in turn.tool_calls or ()]
        values = [calls] if isinstance(example, list) else calls
        texts = (format.opening + json.dumps(value, ensure_ascii=False) + format.closing for value in values)
        return "\n".join([*filter(None, [turn.content]), *texts])

    return dict(_calls(format, write, arguments)) if len(fields) == 2 else {}


def forced_reasoning(card: ModelCard, arguments: Arguments) -> dict[str, ChatProbe]:
    if not (marks := card.chat_format.reasoning):
        return {}
    part_of_a_tag = marks.closing.strip()[:-2]
    turns = {
        REASONING_AND_ANSWER: reply("It is 7.", reasoning="Three and four make seven."),
        "part of a tag in the reasoning": reply("Done.", reasoning=f"Is 1 < 2? See {part_of_a_tag} and\n\nZoë, 猫."),
        "part of a tag in the answer": reply(f"Type {marks.opening.strip()[:-2]} or <b>.", reasoning=_THOUGHT),
    }
    probes = {}
    with suppress(TemplateRefuses):
        writer = card.turn_writer(arguments or {})
        for name, turn in turns.items():
            forced = ForcedText(
                reasoning=turn.reasoning, answer=turn.content, whole=writer.written(turn, writer.prompt)
            )
            probes[name] = _probe(None, arguments, turn, forced)
        if card.chat_format.calls:
            writer = card.turn_writer((arguments or {}) | {"tools": NOTE_TOOLS})
            turn = reply("", _save("Buy tea"), reasoning=_THOUGHT)
            call, draft = writer.answer(turn), reply("No need.", reasoning=f"Maybe {writer.answer(turn)} or not.")
            for name, each, answer in (
                ("reasoning before a call", turn, call),
                (CALL_IN_REASONING, draft, draft.content),
            ):
                forced = ForcedText(reasoning=each.reasoning, answer=answer, whole=writer.written(each, writer.prompt))
                probes[name] = _probe(NOTE_TOOLS, arguments, each, forced)
    return probes
