"""Sends the built-in greedy probes: with logprobs a short first round, and the rest only if that leaves a doubt."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gencheck.causes.search import Diagnosis
from gencheck.checks import agreement, end_token, text
from gencheck.checks.base import Check
from gencheck.checks.main_probes import NAME, SECOND_SEED, probes, text_probes
from gencheck.checks.prober import Probe, Prober
from gencheck.records.exchange import Exchange
from gencheck.records.skips import Skip
from gencheck.scorers.honesty import share_chosen
from gencheck.scorers.judge_input import JudgeInput
from gencheck.stats.budget import Budget
from gencheck.stats.mismatch import MOST_LOGPROBS
from gencheck.stats.thresholds import FIRST_ROUND_TOKENS, FIRST_TOKENS

_SHORT_PROBES, _SHORT_TOKENS = 6, 28
_LONGER_CHATS, _CHAT_TOKENS = 2, 12
_CLOSED_TOKENS, _MORE_RAW_PROMPTS = 24, 9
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
        (exchange,) = prober.send(NAME, [with_logprobs(probe)], to_follow=to_follow)
        if exchange.answered:
            return exchange
        prober.exchanges.remove(exchange)
    return prober.send(NAME, [probe], to_follow=to_follow)[0]


def longest_open(all_probes: Sequence[Probe]) -> Probe:
    """It reaches the furthest position."""
    return max(all_probes, key=lambda probe: (not probe.notes["closed"], len(probe.request.text.encode())))


def _cut(probe: Probe, tokens: int) -> Probe:
    return replace(probe, request=probe.request.but(max_tokens=tokens), notes=probe.notes | {"is_cut": True})


def _raw_prompts(prober: Prober, seed: int) -> list[Probe]:
    """They are short and share no system prompt, so they tell the most about the forward pass."""
    takes_them = prober.info.can("prompt") or prober.info.can("prompt_ids")
    return [probe for probe in text_probes(seed) if not probe.notes["closed"]] if takes_them else []


def send_first_round(prober: Prober, others: Sequence[Probe]) -> None:
    """Every prompt is sent, since a tokenizer or a template may go wrong on one alone."""
    closed, rest = ([p for p in others if p.notes["closed"] == wanted] for wanted in (True, False))
    prober.send(NAME, closed[:1] + [_cut(probe, _CLOSED_TOKENS) for probe in closed[1:]], to_follow=len(rest))
    taken = {exchange.probe for exchange in prober.exchanges} | {probe.name for probe in rest}
    more = [probe for probe in _raw_prompts(prober, prober.plan.seed) if probe.name not in taken]
    raw, chats = [p for p in rest if not p.request.messages], [p for p in rest if p.request.messages]
    rest = raw + more[: max(0, _SHORT_PROBES - len(raw))] + chats
    lengths = [_SHORT_TOKENS] * _SHORT_PROBES + [_CHAT_TOKENS] * _LONGER_CHATS + [FIRST_TOKENS] * len(rest)
    room = FIRST_ROUND_TOKENS - sum(e.reply.completion_tokens or e.token_limit or 0 for e in prober.sent(NAME))
    spare = math.ceil(max(0, sum(lengths[: len(rest)]) - room) / _SHORT_PROBES)
    cut = [_cut(p, max(FIRST_TOKENS, n - spare * (n == _SHORT_TOKENS))) for p, n in zip(rest, lengths, strict=False)]
    prober.send(NAME, list(map(with_logprobs, cut)))


def send_second_round(prober: Prober, diagnosis: Diagnosis) -> None:
    """Nothing if the first leaves no doubt."""
    inputs, seed = diagnosis.inputs, prober.plan.seed + SECOND_SEED
    new, raw = probes(prober.card, seed, prober.info), _raw_prompts(prober, seed)[:_MORE_RAW_PROMPTS]
    if not _doubts_the_tokens(diagnosis):
        if diagnosis.is_settled:
            return
        chats = [probe for probe in new if probe.request.messages and not probe.notes["closed"]]
        new = [_cut(probe, _SHORT_TOKENS) for probe in chats[:_LONGER_CHATS]] if raw else chats
    if not diagnosis.is_settled:
        new = [*raw, *(probe for probe in new if probe.name not in {other.name for other in raw})]
    texts = {exchange.request.text for exchange in prober.sent(NAME) if (exchange.token_limit or 0) > FIRST_TOKENS}
    new = [probe for probe in new if probe.request.text not in texts]
    prober.send(NAME, list(map(with_logprobs, new)) if inputs.calibration.uses_logprobs else new)


def _doubts_the_tokens(diagnosis: Diagnosis) -> bool:
    """Only tokens show what happens between the logits and the reply, and it takes many."""
    inputs = diagnosis.inputs
    asked = [exchange for exchange in inputs.exchanges if exchange.check == NAME]
    if not inputs.calibration.uses_logprobs or share_chosen(inputs.noise_rows(asked)) < 1:
        return True
    if not all(e.answered and not e.reply.retried and not inputs.reference.why_not_scored(e) for e in asked):
        return True
    is_unstable = inputs.calibration.sensitivity > 1
    if not is_unstable and any(end_token.stop_problem(inputs, *pair) for pair in inputs.scored(asked)):
        return True
    # An engine that is far off needs more tokens only to tell what is wrong with its text.
    is_within_the_limit = inputs.calibration.noise <= inputs.calibration.warn_at
    checks = [agreement.CHECK] * is_within_the_limit + [text.CHECK] * (not diagnosis.findings)
    return _is_suspicious(inputs.with_exchanges(asked), checks)


def _is_suspicious(inputs: JudgeInput, checks: Sequence[Check]) -> bool:
    lenient = replace(inputs, budget=_SUSPICIOUS)
    try:
        return any(f.severity != "info" for check in checks if check.judge for f in check.judge(lenient).findings)
    except Skip:
        return not inputs.excluded
