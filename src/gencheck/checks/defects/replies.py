"""Broken text in any part of a reply: its reasoning, its content, and its calls."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from gencheck.checks.defects import find_defect
from gencheck.checks.defects.base import Defect, Sample
from gencheck.checks.defects.markers import DAMAGED_LOGITS, token_in_a_name, token_in_a_value
from gencheck.records.exchange import ABORTED, Exchange
from gencheck.records.message import ToolCall

JUDGED_BY_STOPPING = ("eos-ignored", "eos-padding", "early-stop")

# Markers and turns have other rules inside reasoning and arguments.
_IN_ANY_PART = ("constant-token", "loop", "salad", "broken-text")
_SHORTEST_ARGUMENT = 16
_BYTES_A_CHARACTER = 4


def defect_in(exchange: Exchange, end_tokens: tuple[str, ...] = ()) -> Defect | None:
    reply, request = exchange.reply, exchange.request
    prompt = request.text
    if reply.reasoning and reply.reasoning.strip():
        ending = "stop" if reply.text or reply.calls else reply.finish_reason
        if defect := _in_a_part(Sample(reply.reasoning, prompt, ending, end_tokens), "its reasoning"):
            return defect
    for call in reply.calls or () if exchange.is_own else ():
        if defect := _in_a_call(call, prompt):
            return defect
    met_a_stop_string = request.settings.stop and reply.finish_reason != "length"
    if not reply.text.strip() and (
        reply.reasoning is not None or reply.tool_calls or reply.refusal or met_a_stop_string
    ):
        return None
    stopped_at_once = len(reply.token_ids or ()) == 1 and reply.finish_reason == "stop"
    if not reply.text and reply.token_ids and not (end_tokens or stopped_at_once):  # Ids that nobody could decode.
        return None
    defect = find_defect(Sample(reply.text, prompt, reply.finish_reason, end_tokens))
    if defect and defect.id in (*JUDGED_BY_STOPPING, "run-on"):
        return None if request.settings.ignore_eos or request.settings.min_tokens else defect
    return None if defect and defect.id == "empty" and _may_be_empty(exchange) else defect


def _may_be_empty(exchange: Exchange) -> bool:
    """Nothing may belong there, or it was cut off before it had room for more than a space or a part of a character."""
    request, reply = exchange.request, exchange.reply
    body = request.original.body if request.original else {}
    if exchange.is_resumed or request.omitted == "suffix" or body.get("suffix") or body.get("input_suffix"):
        return True
    if reply.error or reply.max_tokens_used == 0 or (exchange.is_own and reply.finish_reason == ABORTED):
        return True
    counts = (exchange.token_limit, reply.completion_tokens, len(reply.text) or None)
    tokens = next((count for count in counts if count is not None), None)
    return reply.finish_reason == "length" and tokens is not None and tokens < len(reply.text) + _BYTES_A_CHARACTER


def _in_a_part(sample: Sample, where: str) -> Defect | None:
    if (defect := find_defect(sample)) and (defect.id in _IN_ANY_PART or defect.fix == DAMAGED_LOGITS):
        return defect._replace(what=f"{defect.what} in {where}", part=sample.text)
    return None


def _in_a_call(call: ToolCall, prompt: str) -> Defect | None:
    values = call.values
    texts = [call.arguments] if values is None else list(_strings(values))
    samples = (Sample(text, prompt) for text in texts if len(text) >= _SHORTEST_ARGUMENT and text not in prompt)
    found = (_in_a_part(sample, "the arguments of a call") for sample in samples)
    leaked = (token_in_a_value(text, prompt) for text in texts if values)
    return token_in_a_name(call.name) or next(filter(None, chain(leaked, found)), None)


def _strings(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), str):
            yield item
        elif isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
