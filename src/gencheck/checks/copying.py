"""Copy tasks up to the engine's context. They need no reference, and show where it stops seeing.

A sharp edge is a finding. A slow decline may be the model's own, and is none.
"""

import math
from collections import defaultdict
from statistics import median

from gencheck.checks import cut_context
from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.prober import Probe, Prober
from gencheck.checks.recall import Recall, has_recalled
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations

NAME = "copying"

_SHORTEST, _WITHOUT_A_LIMIT, _LONGEST = 128, 32_768, 1_048_576
_TOKENS, _ITEMS, _TRIES = 24, 6, 2
_TRIES_AT_AN_EDGE = 6  # With one chance of success on both sides, all go as at an edge in 1 of 4,096 runs at most.
_SHARPNESS, _SLACK = 1 / 16, 32  # As a share of the length, and in tokens.
_BELOW, _ABOVE = "below an edge", "above an edge"


def _lengths(prober: Prober) -> list[int]:
    limits = (prober.info.context_limit, prober.card.context_length if prober.card else None)
    limit = min(min(filter(None, limits), default=_WITHOUT_A_LIMIT), _LONGEST)
    # With no tokenizer, a length is only an estimate.
    room = limit - 2 * _TOKENS - (0 if prober.card else limit // 32)
    doubled = (_SHORTEST * 2**step for step in range(int(math.log2(_LONGEST))))
    return [length for length in doubled if length < 0.8 * room] + [room] * (room > _SHORTEST)


def ask(prober: Prober) -> None:
    if not (lengths := _lengths(prober)):
        raise Skip("the engine's context is too short for a copy task")
    prober.listener.note(
        f"Copy tasks up to {lengths[-1]:,} tokens cost {_TRIES * sum(lengths):,} prompt tokens. "
        f"Finding an edge takes {2 * _TRIES_AT_AN_EDGE + 4} more prompts of its length."
    )
    good, taken, seconds = 0, _SHORTEST, 0.0
    for length in lengths:
        if seconds * (length / taken) ** 2 > prober.plan.timeout:
            return
        sent = _send(prober, "copy", length, _TRIES)
        if not all(exchange.answered for exchange in sent):
            return
        if not any(map(has_recalled, sent)):
            return _look_for_an_edge(prober, good, length) if good else None
        good, taken, seconds = length, length, max(exchange.reply.seconds or 0 for exchange in sent)


def _look_for_an_edge(prober: Prober, good: int, bad: int) -> None:
    while bad - good > max(_SLACK, _SHARPNESS * good):
        middle = (good + bad) // 2
        good, bad = (middle, bad) if has_recalled(_send(prober, "nearer", middle)[0]) else (good, middle)
    for _ in range(_TRIES_AT_AN_EDGE):
        (below,), (above,) = _send(prober, _BELOW, good - _SLACK), _send(prober, _ABOVE, bad + _SLACK)
        if has_recalled(above) or not has_recalled(below):
            return


def _send(prober: Prober, name: str, length: int, tries: int = 1) -> list[Exchange]:
    probes = []
    for number in range(tries):
        recall = Recall(prober.random(f"{NAME} {len(prober.sent(NAME))} {number}"), _ITEMS)
        text = recall.prompt(recall.sentences_within(prober.token_counter(NAME), length))
        request = prober.with_neutral_settings(Request.raw(text, temperature=0, max_tokens=_TOKENS))
        probes.append(Probe(name, request, {"mark": length} | recall.notes))
    return prober.send(NAME, probes, alone=True)


def judge(inputs: Observations) -> Judgement:
    exchanges, by_length = answered_by(inputs, NAME), defaultdict(list)
    for exchange in exchanges:
        by_length[exchange.notes["mark"]].append(has_recalled(exchange))
    copied = max((length for length, results in by_length.items() if any(results)), default=0)
    cut = [each for each in cut_context.findings(inputs, exchanges) if each.id == "prompt-truncated"]
    edge = _edge(inputs, exchanges)
    checked = f"it copies from up to {copied:,} tokens back"
    if not edge and (lost := [length for length in by_length if length > copied]):
        checked += f", and fails at {max(lost):,} with no sharp edge, which may be the model's own decline"
    return Judgement(checked, cut or edge).unless_shown(copied, "the model does not copy even from a short prompt")


def _edge(inputs: Observations, exchanges: list[Exchange]) -> list[Finding]:
    below, above = ([exchange for exchange in exchanges if exchange.probe == side] for side in (_BELOW, _ABOVE))
    if min(len(below), len(above)) < _TRIES_AT_AN_EDGE or any(map(has_recalled, above)):
        return []
    if not all(map(has_recalled, below)):
        return []
    good, bad = (round(median(exchange.notes["mark"] for exchange in side)) for side in (below, above))
    summary = f"The engine copies a list from {good:,} tokens back every time, and from {bad:,} never."
    edge = (good + bad) // 2
    made = finding("attention-window", summary, above, blame="unknown", value=edge, position=edge)
    if inputs.card and (window := inputs.card.window) and good - 2 * _SLACK <= window <= bad:
        made.summary += f" The model declares a window of {window:,}."
        if "full_attention" not in (inputs.card.declared("layer_types") or ()):
            made.severity, made.blame = "info", "model"
    made.fix = "Look for a sliding window, a context limit or truncation at that length, in the engine and any gateway."
    return [made]


CHECK = Check(NAME, (), judge, ask, needs_reference=False, needs_training=True)
