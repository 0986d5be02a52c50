"""The probes of tools and reasoning. Each carries what the model's template makes of it, for a baseline to hold."""

from collections.abc import Iterator
from contextlib import suppress
from random import Random

from gencheck.checks import prompts
from gencheck.checks.chat.forced_texts import NOTE_TOOLS, forced_calls, forced_reasoning
from gencheck.model.card import ModelCard
from gencheck.model.template import TemplateRefuses
from gencheck.model.turns import reply
from gencheck.readers.apis.base import function_tool, named_choice
from gencheck.records.chat_format import ChatFormat, ChatProbe, ChatProbes
from gencheck.records.message import Message, ToolCall
from gencheck.records.request import Request

HISTORY, CALL, RESULT, TWO_CALLS, HARD_CALL = "history", "a call", "a result", "two calls", "a hard call"
NAMED, REQUIRED, NONE, ONE_AT_A_TIME = "a named tool", "a required call", "no call", "one call at a time"
EARLIER_TURNS, TOOL_LOOP, THINKING, NO_THINKING = "earlier turns", "a tool loop", "thinking on", "thinking off"

TOOLS, CALLS, RESULTS = "the tools", "earlier calls", "tool results"
OLD_REASONING, LOOP_REASONING = "earlier reasoning", "the reasoning in a tool loop"

_CALL_TOKENS, _ANSWER_TOKENS = 64, 24
_WEATHER, _TIME = "get_weather", "get_time"
_MORE = " " + " ".join(prompts.NOUNS[:20])


def longer(probe: str, part: str) -> str:
    """The name of a probe that differs only in the length of one part. The count then shows whether it is rendered."""
    return f"{probe}, with more of {part}"


def chat_probes(card: ModelCard | None, seed: int) -> ChatProbes:
    format, random = card.chat_format if card else None, Random(f"{seed}:tools")
    requests: dict[str, Request] = {}
    made = ChatProbes(format=format)
    if not format or format.takes_tools:
        requests |= _with_tools(random, format)
    if not format or format.reasoning:
        requests |= _with_reasoning(random, card)
    for name, request in requests.items():
        with suppress(TemplateRefuses):
            made.probes[name] = ChatProbe(request=request.but(wants_details=True), notes=_as_declared(card, request))
    if card and card.template:
        made.probes |= forced_calls(card, _thinking(format, False)) | forced_reasoning(card, _thinking(format, True))
    return made


def _as_declared(card: ModelCard | None, request: Request) -> dict[str, object]:
    if not card:
        return {}
    prompt = card.render(request.messages or [], request.template_arguments)
    return {"prompt": prompt, "prompt_tokens": len(card.vocabulary.encode(prompt))}


def _thinking(format: ChatFormat | None, is_on: bool) -> dict[str, bool] | None:
    switch = format.thinking_switch if format else "enable_thinking"
    return {switch: is_on} if switch else None


def _tools(more: str = "") -> list[dict[str, object]]:
    city = {"type": "string", "description": "The name of the city.", "maxLength": 60}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return [
        function_tool(_WEATHER, f"Get the current weather in a city.{more}", parameters),
        function_tool(_TIME, "Get the local time in a city.", parameters),
    ]


def _tool_loop(city: str, *, call: str = "", result: str = "", reasoning: str | None = None) -> list[Message]:
    turn = reply("", ToolCall.of(_WEATHER, {"city": f"{city}, old harbour{call}"}), reasoning=reasoning)
    text, call_id = f"Light snow at 3 degrees, with gusts from the northwest.{result}", (turn.tool_calls or [])[0].id
    question = Message(role="user", content=f"What is the weather in {city}, and what should I wear?")
    return [question, turn, Message(role="tool", content=text, tool_call_id=call_id, name=_WEATHER)]


def _chat(messages: list[Message], tokens: int = 1, **fields: object) -> Request:
    return Request(messages=messages).but(temperature=0, max_tokens=tokens, **fields)


def _with_tools(random: Random, format: ChatFormat | None) -> dict[str, Request]:
    city, other = random.sample(prompts.PLACES, 2)
    # The switch keeps a model from spending the probe on its reasoning.
    plain = _chat([], _CALL_TOKENS, tools=_tools(), chat_template_kwargs=_thinking(format, False))

    def asking(question: str, **changes: object) -> Request:
        return plain.but(messages=[Message(role="user", content=question)], **changes)

    one, two = f"What is the weather in {city}?", f"What is the weather in {city}, and what is it in {other}?"
    note = f'Save a note with the text: She said "{random.choice(prompts.NOUNS)} & café". Its code is 007.'
    return {
        HISTORY: _chat(_tool_loop(city), tools=_tools()),
        longer(HISTORY, TOOLS): _chat(_tool_loop(city), tools=_tools(_MORE)),
        longer(HISTORY, CALLS): _chat(_tool_loop(city, call=_MORE), tools=_tools()),
        longer(HISTORY, RESULTS): _chat(_tool_loop(city, result=_MORE), tools=_tools()),
        CALL: asking(one),
        RESULT: plain.but(messages=_tool_loop(city), max_tokens=_ANSWER_TOKENS),
        NAMED: asking(one, tool_choice=named_choice(_TIME)),
        REQUIRED: asking("Say hello.", tool_choice="required"),
        NONE: asking(one, tool_choice="none"),
        TWO_CALLS: asking(two, max_tokens=2 * _CALL_TOKENS),
        ONE_AT_A_TIME: asking(two, max_tokens=2 * _CALL_TOKENS, parallel_tool_calls=False),
        HARD_CALL: asking(note, tools=NOTE_TOOLS, max_tokens=2 * _CALL_TOKENS),
    }


def _with_reasoning(random: Random, card: ModelCard | None) -> dict[str, Request]:
    format, city = card.chat_format if card else None, random.choice(prompts.PLACES)
    question = [Message(role="user", content=f"What is {random.randint(2, 9)} plus 4? Be brief.")]
    requests = {THINKING: _chat(question, _ANSWER_TOKENS, chat_template_kwargs=_thinking(format, True))}
    if not card or not format:
        return requests
    if format.thinking_switch:
        requests[NO_THINKING] = _chat(question, _ANSWER_TOKENS, chat_template_kwargs=_thinking(format, False))
    for more, turns, loop in (
        ("", EARLIER_TURNS, TOOL_LOOP),
        (_MORE, longer(EARLIER_TURNS, OLD_REASONING), longer(TOOL_LOOP, LOOP_REASONING)),
    ):
        with suppress(TemplateRefuses):
            requests[turns] = _chat([*_earlier_turns(card, more), *question])
        if format.takes_tools:
            thought = f"Perhaps a forecast would settle this quickly.{more}"
            requests[loop] = _chat(_tool_loop(city, reasoning=thought), tools=_tools())
    return requests


def _earlier_turns(card: ModelCard, more: str) -> Iterator[Message]:
    """Clients send reasoning back in its own field, or inside the content."""
    question, marks = Message(role="user", content="Name an animal."), card.chat_format.reasoning
    yield from (question, reply("A zebra.", reasoning=f"Stripes would surely please whoever wrote that.{more}"))
    thought = f"Something spotted might balance my previous pick.{more}"
    inline = reply(f"{marks.opening}{thought}{marks.closing}A leopard." if marks else "")
    if thought not in card.render([question, inline, question]):
        yield from (Message(role="user", content="Name another."), inline)
