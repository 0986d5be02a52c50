"""Sorts the fields of a record into the parts of an exchange, and settles which of them is the reply."""

import contextlib
import re
from functools import lru_cache
from string import digits
from typing import Any, NamedTuple

from gencheck.readers.base import Unreadable
from gencheck.readers.field_names import bare, ranked
from gencheck.readers.literals import ENGINE_FIELD, parse_literal
from gencheck.records.errors import first_line

MAX_FIELD_DEPTH = 5
ROLES = {"human": "user", "gpt": "assistant", "ai": "assistant", "model": "assistant", "bot": "assistant"}
REPLY_FIELD, PROMPT_FIELD = "reply field", "prompt field"
"""The parts that hold the names which the record has for them."""

Parts = dict[str, Any]

_OF_THE_REPLY = ("text", "echoed", "choices", REPLY_FIELD)
_ONLY_MODELS_WRITE = re.compile("chosenreply|generat|(?:model|llm|raw|text)(?:output|response|reply|generation)")
# Beside one of these, `answer` is a test set's own.
_BESIDE_AN_ANSWER = re.compile("response|completion|reply|pred|.+(?:answer|response)")
_STATUS = re.compile(r"ok|success\w*|succeeded|done|completed?|(?:pass|fail)(?:ed|ure)?|(?:in)?correct|wrong", re.I)
_PRINTED = re.compile(r"\s*(?:\{|\w+\(\w+=)")


class Ambiguous(Exception):
    """Holds the names of the fields that could each be the reply."""


class _Candidate(NamedTuple):
    name: str
    parts: Parts
    text: Any
    is_an_engines: bool = False


def is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def role_of(turn: dict[Any, Any]) -> str:
    role = str(turn.get("role") or turn.get("from") or turn.get("Role") or turn.get("ROLE") or "").strip().lower()
    return ROLES.get(role, role)


@lru_cache(maxsize=256)
def _plan(names: tuple[object, ...]) -> list[tuple[object, str]]:
    known = sorted((rank, place) for place, name in enumerate(names) if (rank := ranked(name)))
    return [(names[place], part) for (_, part), place in known]


def parts_of(record: dict[Any, Any], depth: int = 1, *, asked: bool = False) -> Parts:
    """The known fields of a record and of the groups inside it. An outer field wins."""
    parts: Parts = {}
    inner: Parts = {}
    candidates: list[_Candidate] = []
    for name, part in _plan(tuple(record)):
        value, part = record[name], "prompt" if asked and part == "text" else part
        if isinstance(value, str) and part in ("text", "messages", "asked"):
            value = _unpacked(value, is_text=part == "text")
        if isinstance(value, dict) and part in ("asked", "prompt", "group", "text", "message"):
            group = _group(str(name), value, depth, asked=asked or part in ("asked", "prompt"))
            if part in ("text", "message") and (candidate := _of_a_group(str(name), group)):
                candidates.append(candidate)
                group = {key: item for key, item in group.items() if key not in _OF_THE_REPLY}
            inner = group | inner
        elif part in ("text", "echoed") or (part == "choices" and is_list_of(dict, value)):
            is_an_engines = part == "choices" and bool(value[0].keys() & {"message", "delta", "finish_reason"})
            candidates.append(_Candidate(str(name), {part: value, REPLY_FIELD: name}, value, is_an_engines))
        elif value is not None and part not in parts and part != "message":
            parts[part] = value
            if part == "messages" or (part in ("prompt", "instruction", "prompt_ids") and value):
                parts[PROMPT_FIELD] = name if part == "messages" else parts.get(PROMPT_FIELD, name)
    if not candidates:
        return inner | parts | ({"error": record} if record.get("object") == "error" else {})
    parts = {key: item for key, item in inner.items() if key not in _OF_THE_REPLY} | parts
    if "messages" in parts and (chat := _of_a_chat(parts)):
        candidates.insert(0, chat)
    reply = candidates[0] if len(candidates) == 1 else _the_reply(candidates, has_a_gold="gold" in parts)
    if len(candidates) > 1 and not reply.is_an_engines and reply.parts and _of_a_chat(parts):
        parts["messages"] = parts["messages"][:-1]
    return parts | reply.parts


def _unpacked(text: str, *, is_text: bool) -> Any:
    """Databases and tables keep a chat or an engine's whole reply as a string."""
    if not is_text or (text.endswith(("}", ")")) and _PRINTED.match(text) and ENGINE_FIELD.search(text)):
        with contextlib.suppress(Unreadable):
            return parse_literal(text)
    return text


def _group(name: str, fields: dict[Any, Any], depth: int, *, asked: bool) -> Parts:
    parts = parts_of(fields, depth + 1, asked=asked) if depth < MAX_FIELD_DEPTH else {}
    return parts | {part: f"{name}.{parts[part]}" for part in (REPLY_FIELD, PROMPT_FIELD) if part in parts}


def _of_a_group(name: str, group: Parts) -> _Candidate | None:
    if not group.keys() & {*_OF_THE_REPLY, "tool_calls", "function_call", "error"}:
        return None
    is_an_engines = bool(group.keys() & {"choices", "finish_reason", "tool_calls", "function_call", "error"})
    held = {part: group[part] for part in _OF_THE_REPLY if part in group}
    return _Candidate(name, {REPLY_FIELD: name} | held, group.get("text"), is_an_engines)


def _of_a_chat(parts: Parts) -> _Candidate | None:
    turns = parts.get("messages")
    if not turns or not is_list_of(dict, turns) or role_of(turns[-1]) != "assistant":
        return None
    return _Candidate(str(parts[PROMPT_FIELD]), {}, turns[-1].get("content", turns[-1].get("value")))


def _the_reply(candidates: list[_Candidate], *, has_a_gold: bool) -> _Candidate:
    """Each rule narrows them down, unless it would leave none."""
    everything = candidates
    has_no_doubt_of_answer = any(_BESIDE_AN_ANSWER.match(bare(each.name)) for each in candidates)
    for is_kept in (
        lambda each: each.is_an_engines or bare(each.name) == "chosenreply",
        lambda each: not (has_no_doubt_of_answer and bare(each.name) == "answer"),
        lambda each: not (each.text is None and any(is_list_of(dict, other.text) for other in everything)),
        lambda each: not (has_a_gold and bare(each.name) == "pred"),  # It is then what a scorer took from the reply.
        lambda each: not isinstance(each.text, int | float) and "choices" not in each.parts,
        lambda each: not (bare(each.name) == "result" and _STATUS.fullmatch(str(each.text))),
        lambda each: _ONLY_MODELS_WRITE.match(bare(each.name)),
        lambda each: not (bare(each.name) == "text" and any(_holds(each, other) for other in everything)),
        lambda each: not any(_holds(other, each) for other in everything if bare(other.name) != "text"),
    ):
        candidates = list(filter(is_kept, candidates)) or candidates
    names = [bare(each.name) for each in candidates]
    if (
        len(names) > 1
        and all(name[-1:].isdigit() for name in names)
        and len({name.rstrip(digits) for name in names}) == 1
    ):
        numbered, texts = " and ".join(each.name for each in candidates), [each.text for each in candidates]
        return _Candidate(numbered, {"text": texts, REPLY_FIELD: numbered}, texts)
    if any((each.text or "") != (candidates[0].text or "") for each in candidates):
        raise Ambiguous(*(first_line(each.name, 40) for each in candidates))
    return candidates[0]


def _holds(whole: _Candidate, piece: _Candidate) -> bool:
    """As a reply holds the answer that was taken from it, or the items of the Responses API hold `output_text`."""
    if not piece.text or not isinstance(piece.text, str):
        return False
    if isinstance(whole.text, list):
        return bare(piece.name) == "outputtext" or piece.text in whole.text
    return isinstance(whole.text, str) and len(whole.text) > len(piece.text) and piece.text in whole.text
