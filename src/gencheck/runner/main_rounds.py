"""Sends the built-in greedy probes: with logprobs a short first round, and more only if that leaves a doubt."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks import agreement, end_token, text
from gencheck.checks.base import Check
from gencheck.checks.main_probes import NAME, SECOND_SEED, opening_probes, probes
from gencheck.checks.prober import Probe, Prober
from gencheck.records.errors import EngineLost, UnreadableReply
from gencheck.records.exchange import Exchange
from gencheck.records.skips import Skip
from gencheck.scorers.honesty import share_chosen
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import Budget
from gencheck.stats.mismatch import MOST_LOGPROBS
from gencheck.stats.thresholds import FIRST_TOKENS

# Prompts, and tokens for each. A fine precision hides so little that a few will do.
_OPENINGS, _FEW_OPENINGS, _FINE = (32, 12), (6, 8), ("32", "fp16")
_LONGER_CHATS, _CLOSED_TOKENS = 2, 24
_SUSPECTS, _REPEATS = 4, 2
_BETWEEN_LOOKS, _BEFORE_GIVING_UP = 2, 8
# Whatever a test would flag at a hundred times its level is worth more probes.
_SUSPICIOUS = Budget(batches=0.01)


def with_logprobs(probe: Probe) -> Probe:
    """Logprobs can turn speculative decoding off, so the probes that test stopping go without them."""
    if probe.notes.get("closed"):
        return probe
    return replace(probe, request=probe.request.but(logprobs=True, top_logprobs=MOST_LOGPROBS))


def send_asking_for_logprobs(prober: Prober, probe: Probe, to_follow: int) -> Exchange:
    """The first probe. An engine that fails on logprobs gets it again without them."""
    request = prober.for_route(probe.request)
    if prober.info.can("logprobs", "messages" if request.messages else "prompt") and not prober.info.slow_to_launch:
        try:
            (exchange,) = prober.send(NAME, [with_logprobs(probe)], to_follow=to_follow)
        except UnreadableReply:
            with suppress(EngineLost):  # If it has crashed, the first error says more.
                prober.without_reply.pop()
                return prober.send(NAME, [probe], to_follow=to_follow)[0]
            raise
        if exchange.answered:
            return exchange
        prober.exchanges.remove(exchange)
    return prober.send(NAME, [probe], to_follow=to_follow)[0]


def send_until(prober: Prober, probes: Sequence[Probe], is_hopeless: Callable[[], bool]) -> None:
    while probes:
        size = len(probes) if prober.info.slow_to_launch else _BETWEEN_LOOKS * prober.in_flight
        prober.send(NAME, probes[:size], to_follow=len(probes := probes[size:]))
        if len(prober.exchanges) >= _BEFORE_GIVING_UP or not probes:
            prober.require_an_answer()
        if is_hopeless():
            return


def longest_open(all_probes: Sequence[Probe]) -> Probe:
    """It reaches the furthest position."""
    return max(all_probes, key=lambda probe: (not probe.notes["closed"], len(probe.request.text.encode())))


def _cut(probe: Probe, tokens: int) -> Probe:
    return replace(probe, request=probe.request.but(max_tokens=tokens), notes=probe.notes | {"is_cut": True})


def openings(prober: Prober, number: int, size: tuple[int, int] = _OPENINGS) -> list[Probe]:
    """Of one round: many short replies to prompts that share nothing. They tell the most about the forward pass."""
    count, tokens = size
    made = opening_probes(prober.card, prober.plan.seed + number * SECOND_SEED, prober.info, count)
    return [_cut(probe, tokens) for probe in made]


def send_first_round(prober: Prober, others: Sequence[Probe], *, only_to_calibrate: bool) -> None:
    """Every prompt is sent, since a tokenizer or a template may go wrong on one alone."""
    closed, rest = ([p for p in others if p.notes["closed"] == wanted] for wanted in (True, False))
    size = _FEW_OPENINGS if only_to_calibrate or prober.info.precision in _FINE else _OPENINGS
    raw, chats = [p for p in rest if not p.request.messages], [p for p in rest if p.request.messages]
    cut = [_cut(probe, size[1]) for probe in (*raw, *chats[:_LONGER_CHATS])] + openings(prober, 0, size)
    cut += [_cut(probe, FIRST_TOKENS) for probe in chats[_LONGER_CHATS:]]
    prober.send(NAME, closed[:1] + [_cut(probe, _CLOSED_TOKENS) for probe in closed[1:]], to_follow=len(cut))
    prober.send(NAME, list(map(with_logprobs, cut)))


def send_another_round(prober: Prober, diagnosis: Diagnosis, number: int, *, were_cut: bool) -> None:
    """Nothing if the rounds so far leave no doubt."""
    has_logprobs, new = diagnosis.inputs.calibration.uses_logprobs, list[Probe]()
    has_rival_penalties = any("alike" in finding.params for finding in diagnosis.findings)
    if (
        (were_cut and _doubts_the_tokens(diagnosis))
        or has_rival_penalties
        or not (diagnosis.is_settled or has_logprobs)
    ):
        texts = {e.request.text for e in prober.sent(NAME) if (e.token_limit or 0) > FIRST_TOKENS}
        new = probes(prober.card, prober.plan.seed + number * SECOND_SEED, prober.info)
        new = [probe for probe in new if probe.request.text not in texts]
    if has_logprobs:
        new = list(map(with_logprobs, new + openings(prober, number) * (not diagnosis.is_settled)))
    suspects = [exchange for exchange in diagnosis.suspect_replies if exchange.check == NAME][:_SUSPECTS]
    prober.send(NAME, [Probe(e.probe, e.request, e.notes) for e in suspects for _ in range(_REPEATS)] + new)


def _doubts_the_tokens(diagnosis: Diagnosis) -> bool:
    """Only tokens show what happens between the logits and the reply, and it takes many."""
    inputs = diagnosis.inputs
    asked = [exchange for exchange in inputs.exchanges if exchange.check == NAME]
    if not inputs.calibration.uses_logprobs or share_chosen(inputs.noise_rows(asked, NO_FAULT)) < 1:
        return True
    if not all(e.answered and not e.reply.retried and not inputs.reference.why_not_scored(e) for e in asked):
        return True
    is_unstable = inputs.calibration.instability > 1
    if not is_unstable and any(end_token.stop_problem(inputs, *pair) for pair in inputs.scored(asked)):
        return True
    # An engine that is far off needs more tokens only to tell what is wrong with its text.
    is_within_the_limit = inputs.calibration.noise <= inputs.calibration.warn_at
    checks = [agreement.CHECK] * is_within_the_limit + [text.CHECK] * (not diagnosis.findings)
    return _is_suspicious(inputs.with_exchanges(asked), checks)


def _is_suspicious(inputs: Observations, checks: Sequence[Check]) -> bool:
    lenient = replace(inputs, budget=_SUSPICIOUS)
    try:
        return any(f.severity != "info" for check in checks if check.judge for f in check.judge(lenient).findings)
    except Skip:
        return not inputs.excluded
