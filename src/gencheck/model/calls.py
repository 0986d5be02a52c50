"""Reads the tool calls in a model's raw output. It reads only what is well formed, and guesses at nothing."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from gencheck.model.markup import pieces, words
from gencheck.model.turns import call_id
from gencheck.records.chat_format import CallFormat
from gencheck.records.message import ToolCall

TOOL, ARGUMENT = "okapiA", "tapirA"
"""In a format, these stand for any tool's name and any argument's."""

_DECODER = json.JSONDecoder()
_JSON_START = re.compile(r'\[\s*\{|\{\s*["}]')
_MOST_JSON_VALUES = 200
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_VARIES = re.compile(rf"{TOOL}|{ARGUMENT}|{call_id(0)[:-2]}\d\d|\d+")

Functions = Mapping[str, Mapping[str, Any]]


class ReadCalls(NamedTuple):
    before: str
    """The text before the first call."""
    calls: list[ToolCall]


def json_values_in(text: str) -> Iterator[tuple[int, int, Any]]:
    """Each outermost object or list of objects, with its start and end."""
    end = 0
    for match in islice(_JSON_START.finditer(text), _MOST_JSON_VALUES):
        if match.start() >= end:
            with suppress(ValueError, RecursionError):
                value, end = _DECODER.raw_decode(text, match.start())
                yield match.start(), end, value


def _as_calls(value: Any, functions: Functions) -> list[ToolCall]:
    """Whatever its keys are called, a call has one tool's name and one object."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        fields = item.items() if isinstance(item, dict) else ()
        names = [text for pair in fields for text in pair if isinstance(text, str) and text in functions]
        objects = [inner for _, inner in fields if isinstance(inner, dict)]
        if len(names) != 1 or len(objects) != 1 or "description" in item:  # The last is a tool's definition.
            return []
        calls.append(ToolCall.of(names[0], objects[0]))
    return calls


def object_format(text: str, functions: Functions) -> CallFormat | None:
    """The format of a text that is nothing but calls as JSON objects, with markup around them."""
    spans = [(start, end) for start, end, value in json_values_in(text) if _as_calls(value, functions)]
    if not spans:
        return None
    opening, closing = text[: spans[0][0]], text[spans[-1][1] :]
    return CallFormat(shape="object", opening=opening, closing=closing, words=words(opening + closing))


def _pattern(markup: str, format: CallFormat) -> str:
    def of(piece: str) -> str:
        varied = _VARIES.sub(r"[\\w-]+", re.escape(piece))
        return f"(?:{varied})?" if piece in format.special_tokens else varied

    return "".join(rf"\s*+{of(piece)}" for piece in pieces(markup) if piece.strip())


def _found(markup: str, format: CallFormat, text: str, then: str = "") -> re.Match[str] | None:
    pattern = _pattern(markup, format)
    return re.search((pattern.removeprefix(r"\s*+") or r"\A") + r"\s*+" + then, text)


def opens_a_call(text: str, format: CallFormat) -> bool:
    """Whether it has the markup that starts a call, however it goes on."""
    return bool(
        format.opening.strip() and (match := _found(format.opening, format, text, "(?=.)")) and match[0].strip()
    )


def read_calls(text: str, format: CallFormat, functions: Functions) -> ReadCalls | None:
    """None unless the text holds calls, each of them whole, in this format and to one of these tools."""
    if not functions or not re.search(_pattern(format.closing, format).removeprefix(r"\s*+"), text):
        return None
    names = "|".join(map(re.escape, sorted(functions, key=len, reverse=True)))
    then = r"(?=[\[{])" if format.shape == "object" else rf"(?=(?:{names})(?![\w-]))"
    if not (start := _found(format.opening, format, text, then)):
        return None
    rest = text[start.end() :]
    calls = _objects(rest, functions) if format.shape == "object" else _named(rest, format, functions, names)
    return ReadCalls(text[: start.start()], calls) if calls else None


def _objects(text: str, functions: Functions) -> list[ToolCall]:
    values = list(json_values_in(text))
    edges = [0, *(edge for start, end, _ in values for edge in (start, end)), len(text)]
    outside = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    groups = [_as_calls(value, functions) for *_, value in values]
    is_whole = values and values[0][0] == 0 and all(groups) and not set(outside) & set("{}")
    return [call for group in groups for call in group] if is_whole else []


def _named(text: str, format: CallFormat, functions: Functions, names: str) -> list[ToolCall]:
    later = _pattern(format.before_later_name, format).removeprefix(r"\s*+") or r"\A"
    head = re.compile(rf"(?:\A|{later})\s*+({names})(?![\w-]){_pattern(format.after_name, format)}\s*+")
    calls, heads = [], list(head.finditer(text))
    if format.shape == "json":
        end = 0
        for match in (match for match in heads if match.start() >= end):
            try:
                values, end = _DECODER.raw_decode(text, match.end())
            except (ValueError, RecursionError):
                return []
            calls.append(ToolCall.of(match[1], json.dumps(values, ensure_ascii=False)))
        return calls if all(call.values is not None for call in calls) else []
    for match, end in zip(heads, [*(later.end() for later in heads[1:]), len(text)], strict=False):
        if (values := _pairs(text[match.end(1) : end], format, functions[match[1]])) is None:
            return []
        calls.append(ToolCall.of(match[1], values))
    return calls


def _pairs(text: str, format: CallFormat, function: Mapping[str, Any]) -> dict[str, Any] | None:
    """Only the tool's schema tells a string from a number here."""
    schemas = (function.get("parameters") or {}).get("properties") or {}
    forms = [
        rf"{_pattern(markup.before, format)}(.*?)(?={'|'.join(_pattern(end, format) for end in markup.after)})"
        for markup in format.values
    ]
    keys = "|".join(map(re.escape, schemas)) or "(?!)"
    before = _pattern(format.before_key, format).removeprefix(r"\s*+") or r"(?<![\w-])"
    pairs = re.findall(rf"{before}\s*+({keys})(?![\w-])(?:{'|'.join(forms)})", text, re.S)
    values: dict[str, Any] = {}
    for key, string, other in pairs:
        schema, value = schemas[key], (string or other).strip()
        if not isinstance(schema, dict) or not isinstance(schema.get("type"), str) or key in values:
            return None
        try:
            values[key] = value if schema["type"] == "string" else json.loads(_JSON_WORDS.get(value, value))
        except (ValueError, RecursionError):
            return None
    has_other_keys = bool(format.before_key.strip()) and len(re.findall(before, text)) > len(pairs)
    return None if has_other_keys else values
