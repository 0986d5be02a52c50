"""Stage 3, for the calls that the model made of itself: did the client get what the model wrote?"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gencheck.checks.chat.findings import about_parsing, raw_text
from gencheck.checks.chat.reasoning import split_reasoning
from gencheck.checks.chat.structure import was_cut
from gencheck.model.calls import ReadCalls, object_format, opens_a_call, read_calls
from gencheck.model.markup import TAG, words
from gencheck.records.chat_format import CallFormat
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.message import ToolCall
from gencheck.scorers.observations import Observations

_TOOL_TAG = re.compile(r"[<\[][^<>\s]*(?:tool|function)", re.I)
_UNESCAPED = re.compile(r"""[^\\<&"']*""")
_MODELS_DOING = "This is no fault of the engine. Try a larger model, or a tool_choice that constrains the call."


def format_written(text: str, exchange: Exchange) -> CallFormat | None:
    """Of a reply that ends in calls as JSON, with tags or nothing around them. Prose or a code fence is no markup."""
    if not (found := object_format(text, exchange.request.functions)) or TAG.sub("", found.closing).strip():
        return None
    opening = re.search(rf"(?:(?:{TAG.pattern})\s*)+\Z|\A\s*\Z", found.opening[-200:])
    return found.model_copy(update={"opening": opening[0].lstrip()}) if opening else None


@dataclass(frozen=True)
class CallJudge:
    inputs: Observations

    @cached_property
    def _parsed(self) -> list[Exchange]:
        """Under a forced tool_choice an engine may make calls without its parser."""
        return [e for e in self.inputs.exchanges if e.reply.calls and not e.request.settings.constrained]

    @cached_property
    def format(self) -> CallFormat | None:
        """The template's, else that of a call which the model wrote and the engine parsed."""
        if self.inputs.chat_format and self.inputs.chat_format.calls:
            return self.inputs.chat_format.calls
        written = (format_written(text, e) for e in self._parsed if (text := self._answer(e)))
        return next(filter(None, written), None)

    def _answer(self, exchange: Exchange) -> str | None:
        """What the model wrote after its reasoning."""
        raw = raw_text(self.inputs, exchange)
        text = exchange.reply.text if raw is None and not exchange.reply.calls else raw
        return text and split_reasoning(self.inputs, exchange, text, was_parsed=raw is None)[1]

    def read(self, exchange: Exchange) -> ReadCalls | None:
        if not (text := self._answer(exchange)) or not (format := self.format or format_written(text, exchange)):
            return None
        # Without its special tokens a call may be one that the model never opened, unless nothing is parsed at all.
        is_exact = exchange.reply.token_ids and self.inputs.card
        if is_exact or (self._parsed and not exchange.reply.calls):
            format = format.model_copy(update={"special_tokens": []})
        return read_calls(text, format, exchange.request.functions)

    def problems(self, exchange: Exchange) -> Iterator[Finding]:
        reply, request = exchange.reply, exchange.request
        if was_cut(exchange) or request.settings.tool_choice == "none":
            return
        read = self.read(exchange)
        if read and not reply.calls:
            is_in_content = read.calls[0].name in reply.text
            yield (
                self.unparsed(exchange)
                if is_in_content
                else self._finding(exchange, "loses a call that the model wrote", "lost")
            )
        elif read:
            yield from self._differences(exchange, read)
        elif reply.calls:
            yield from self._unread(exchange)
        elif self.format and opens_a_call(self._answer(exchange) or "", self.format) and request.tools:
            yield self._models_doing(exchange, "opens a call and does not write it in its own format")
        elif (
            not (self.format or self._parsed)
            and _TOOL_TAG.search(reply.text)
            and any(n in reply.text for n in request.functions)
        ):
            yield self.unparsed(exchange).model_copy(update={"severity": "warning", "blame": "unknown"})

    def _finding(self, exchange: Exchange, what: str, kind: str, **fields: Any) -> Finding:
        return about_parsing(self.inputs, exchange, "tool-call", f"The engine {what}.", kind, **fields)

    def unparsed(self, exchange: Exchange) -> Finding:
        what, remedies = (
            "leaves the model's tool call in the content, and sends no tool_calls",
            self.inputs.engine.remedies,
        )
        if self._parsed:
            return self._finding(
                exchange, what, "unparsed", **({} if self.format else {"severity": "info", "blame": "unknown"})
            )
        if "tool-parser" not in remedies:
            return self._finding(exchange, what, "unparsed", blame="engine" if "tool-call" in remedies else "unknown")
        what += ". It parses no call at all, so its tool parser is off or is another model's"
        severity = "error" if exchange.is_own else "warning"
        return self._finding(
            exchange, what, "unparsed", severity=severity, blame="settings", fix=remedies["tool-parser"]
        )

    def _differences(self, exchange: Exchange, read: ReadCalls) -> Iterator[Finding]:
        reply, calls = exchange.reply, exchange.reply.calls or []
        # A long value in a second request for the raw text may have forked.
        severity = "warning" if exchange.is_own and not reply.token_ids else "error"
        wrote = read.calls[: len(calls)] if exchange.request.settings.parallel_tool_calls is False else read.calls
        is_quoted = not self.format or self.format.shape != "pairs"
        if len(calls) != len(wrote):
            what = f"sends {len(calls)} tool calls for the model's {len(wrote)}"
            yield self._finding(exchange, what, "lost" if len(calls) < len(wrote) else "invented", severity=severity)
        elif not all(_is_the_same(a, b, is_quoted=is_quoted) for a, b in zip(wrote, calls, strict=True)):
            yield self._finding(exchange, "changes the name or the arguments of a call", "changed", severity=severity)
        markup = {*(self.format.words if self.format else ()), *words(" ".join(TAG.findall(read.before)))}
        if set(Counter(words(read.before)) - Counter(words(reply.text))) - markup:
            yield self._finding(exchange, "loses text that the model wrote before a call", "text", severity=severity)
        if self.format and any(
            tag in reply.text and tag not in read.before
            for tag in TAG.findall(self.format.opening + self.format.closing)
        ):
            yield self._finding(exchange, "leaves the markup of a call in the content", "markup", severity=severity)

    def _unread(self, exchange: Exchange) -> Iterator[Finding]:
        """The client got calls, and there is no well-formed text to compare them with."""
        raw, functions = raw_text(self.inputs, exchange), exchange.request.functions
        for call in exchange.reply.calls or ():
            is_unknown = bool(functions and call.name and call.name not in functions)
            if call.values is not None and not is_unknown:
                continue
            what = (
                "calls a tool that the request does not have"
                if is_unknown
                else "writes arguments that are no JSON object"
            )
            odd = call.name if is_unknown else call.arguments
            if (raw is not None and odd in raw and not TAG.search(call.name)) or (
                raw is None and self._is_replayed(exchange)
            ):
                yield self._models_doing(exchange, what)
            elif not is_unknown or raw is not None:
                scorer = self.inputs.scorer
                severity = "error" if exchange.is_own and (not scorer or scorer.why_not_scored(exchange)) else "warning"
                what = "sends a call whose " + (
                    "name the model did not write" if is_unknown else "arguments are no JSON object"
                )
                yield self._finding(exchange, what, "broken", severity=severity, blame="unknown")

    def _is_replayed(self, exchange: Exchange) -> bool:
        scorer = self.inputs.scorer
        return bool(scorer and scorer.scores_any_text and exchange.greedy and not scorer.why_not_scored(exchange))

    def _models_doing(self, exchange: Exchange, what: str) -> Finding:
        """A fault in the forward pass would show in the replay, which judges these tokens as it does any others."""
        is_replayed = self._is_replayed(exchange)
        summary = f"The model {what}" + (
            ", and the reference would too." if is_replayed and self._agrees(exchange) else "."
        )
        fields = {
            "severity": "info",
            "blame": "model" if is_replayed else "unknown",
            "fix": _MODELS_DOING * is_replayed,
        }
        return about_parsing(self.inputs, exchange, "tool-call", summary, "malformed", **fields)

    def _agrees(self, exchange: Exchange) -> bool:
        return self.inputs.choices([exchange]).margins.max(initial=0) <= self.inputs.calibration.decisive_margin


def same_values(first: Any, second: Any) -> bool:
    """As JSON has it: 7 is 7.0, but neither "7" nor true."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_values(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_values, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _is_the_same(wrote: ToolCall, got: ToolCall, *, is_quoted: bool) -> bool:
    ours, theirs = wrote.values or {}, got.values
    if wrote.name != got.name or theirs is None:
        return False

    def is_alike(value: Any, other: Any) -> bool:
        if is_quoted or not isinstance(value, str) or not isinstance(other, str):
            return same_values(value, other)
        # Such formats escape in ways of their own, so only a value's plain start is compared.
        return other.strip().startswith((_UNESCAPED.match(value) or [""])[0].strip())

    has_its_keys = ours.keys() == theirs.keys() if is_quoted else ours.keys() <= theirs.keys()
    return has_its_keys and all(is_alike(value, theirs[key]) for key, value in ours.items())
