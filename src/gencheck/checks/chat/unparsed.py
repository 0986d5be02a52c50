"""Saved replies whose answer or call is in the wrong field. With no engine to ask, only their form shows it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gencheck.checks.base import finding
from gencheck.checks.defects.markers import NEEDS_A_PARSER
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Severity
from gencheck.scorers.spots import text_spot

# A tag that opens a call, or a call as bare JSON.
_CALL = re.compile(
    r"(?P<tag><[|｜]?(?:\w+:)?(?:tool[_▁]?calls?|function_?calls?|python_tag)[\w▁]*[|｜]?>|\[TOOL_CALLS\]|"
    r"<function(?:=| name=)|<invoke name=|<arg_key>|\bto=functions\.)\s*\S|"
    r"""(?:\A[\s\[]*|\n(?:> )?(?=.*\}\s*\Z))\{"""
    r"""\s*(?:"type":\s*"function",\s*(?:"function":\s*\{\s*)?)?"""
    r'"name":\s*"[\w.-]+",\s*"(?:arguments|parameters)":\s*[{"]'
    r"""(?!\s*"type":\s*"object")"""
)
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", re.S)
_NAMES_THE_FORMAT = re.compile(r"tool.?call|function.?call|<function|json|\"name\"", re.I)


class _Problem(NamedTuple):
    id: str
    severity: Severity
    summary: str
    fix: str = ""


_ANSWER_IN_REASONING = _Problem(
    "empty",
    "error",
    "The reply stops with reasoning and no content, so its answer may have been taken for reasoning.",
    "Check that the reasoning parser is this model's, and that it knows whether the request turned thinking off.",
)
_NO_ROOM_TO_ANSWER = _Problem(
    "empty",
    "warning",
    "The reasoning used up max_tokens, so the reply has no content.",
    "Raise max_tokens, or turn thinking off.",
)
_CALL_IN_CONTENT = _Problem("tool-call", "warning", "The reply has a tool call in its content, and none in tool_calls.")
_CALL_IN_REASONING = _Problem(
    "tool-call", "error", "The reply has a tool call in its reasoning, and none in tool_calls.", NEEDS_A_PARSER
)


def left_unparsed(saved: Sequence[Exchange], replies: int, *, is_replayed: bool) -> list[Finding]:
    """With a model, the calls to a request's tools are judged in the model's own format instead."""
    groups: dict[_Problem, list[tuple[Exchange, str, int]]] = defaultdict(list)
    for exchange in saved:
        reply = exchange.reply
        if reply.tool_calls or reply.refusal:
            continue
        if reply.reasoning and not reply.text.strip():
            if problem := _without_content(exchange):
                groups[problem].append((exchange, reply.reasoning, max(0, len(reply.reasoning) - 40)))
        elif exchange.request.tools and not is_replayed and exchange.request.settings.tool_choice != "none":
            if call := _call_in(reply.text):
                groups[_CALL_IN_CONTENT._replace(severity="error")].append((exchange, reply.text, call.start()))
            elif call := _call_by_name(exchange):  # The model may have written it in no parser's format.
                groups[_CALL_IN_CONTENT].append((exchange, reply.text, call.start()))
        elif not exchange.request.tools and (call := _call_in(reply.text)) and not _was_asked_as_text(exchange):
            groups[_CALL_IN_CONTENT].append((exchange, reply.text, call.start()))
    return [
        finding(
            problem.id,
            problem.summary,
            [exchange for exchange, *_ in group],
            severity=problem.severity,
            blame="settings" if problem is _NO_ROOM_TO_ANSWER else "unknown",
            spot=text_spot(first, start, len(text), text=text),
            out_of=replies,
            fix=problem.fix,
            kind="unparsed" if problem.id == "tool-call" else None,
        )
        for problem, group in groups.items()
        for first, text, start in group[:1]
    ]


def _without_content(exchange: Exchange) -> _Problem | None:
    reply, thought = exchange.reply, (exchange.reply.reasoning or "").strip()
    if reply.finish_reason == "length":
        return _NO_ROOM_TO_ANSWER
    if not reply.finish_reason and (thought.endswith((".", "!", "?", "。", "！")) or thought.startswith(('{"', "{\n"))):
        return _ANSWER_IN_REASONING._replace(severity="warning")
    if reply.finish_reason != "stop" or exchange.request.settings.stop:
        return None
    return _CALL_IN_REASONING if _call_in(reply.reasoning or "") else _ANSWER_IN_REASONING


def _call_in(text: str) -> re.Match[str] | None:
    if not ("<" in text or "{" in text or "[T" in text) or not _CALL.search(text):
        return None
    found = _CALL.search(_CODE.sub(lambda code: " " * len(code[0]), text))
    is_named_in_prose = found and found["tag"] and re.match(r" [a-z]+ ", text[found.end("tag") :])
    return None if is_named_in_prose else found


def _call_by_name(exchange: Exchange) -> re.Match[str] | None:
    names = "|".join(map(re.escape, exchange.request.functions)) or "(?!)"
    as_json = rf'"name":\s*"(?:{names})",\s*"(?:arguments|parameters)"'
    return re.search(rf"{as_json}|^\[?(?:{names})\(.*\)\]?$", exchange.reply.text, re.M)


def _was_asked_as_text(exchange: Exchange) -> bool:
    """A prompt that describes the format of a call gets it back as text."""
    return bool(exchange.notes.get("calls_may_be_text") or _NAMES_THE_FORMAT.search(exchange.request.text))
