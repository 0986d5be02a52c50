"""The long prompts of a miniature. It is so narrow that every threshold of its config is in reach."""

import math
from collections.abc import Sequence
from dataclasses import replace

from gencheck.checks.prober import Probe, Prober
from gencheck.checks.recall import Recall
from gencheck.model.card import ModelCard
from gencheck.records.exchange import CONTROL, Exchange
from gencheck.records.request import Request
from gencheck.scorers.measuring import exceeds_noise
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import LIKELIER, Level
from gencheck.stats.excess import excess
from gencheck.stats.mismatch import MOST_LOGPROBS, mismatch_of
from gencheck.stats.thresholds import NOISE_FLOOR, TOLERANCE_FACTOR

_SHORTEST, _LONGEST, _TOKENS, _BEFORE_THE_MARK = 128, 32768, 16, 4
_DECODING = "decoding"
_USUAL_MARKS = {"quick": [512], "standard": [512, 2048], "deep": [512, 2048, 8192]}  # Engines split prompts there.


def _marks(card: ModelCard, depth: str) -> list[int]:
    trained = card.rope.trained_length if card.rope and depth != "quick" else None
    marks, room = {*_USUAL_MARKS[depth], *card.thresholds, trained or 0}, card.context_length or math.inf
    return sorted(mark for mark in marks if _SHORTEST <= mark <= _LONGEST and _past(mark) + 2 * _TOKENS <= room)


def _past(mark: int) -> int:
    return mark + max(mark // 16, 64)


def context_needed(card: ModelCard) -> int:
    """By a default run."""
    return min(_past(max([2048, *_marks(card, "standard")])) + 4 * _TOKENS, card.context_length or 2 * _LONGEST)


def as_sent(prober: Prober, probe: Probe) -> Probe:
    """With no reference, the reply to a long prompt is a control for other set-ups."""
    request = prober.with_neutral_settings(probe.request)
    if not prober.compares_logprobs:
        return replace(probe, request=request)
    notes = probe.notes | {CONTROL: True} if prober.has_no_reference else probe.notes
    return replace(probe, request=prober.afresh(prober.to_compare(request)), notes=notes)


def finer_limit(inputs: Observations, exchanges: Sequence[Exchange], level: Level) -> float | None:
    """The prompt that ends at a threshold shows the rounding there. That is the limit, if those past it are over."""
    card, calibration = inputs.card, inputs.calibration
    at_it = [e for e in exchanges if e.probe == _DECODING and card and e.notes["mark"] in card.thresholds]
    before = mismatch_of(inputs.noise_rows(at_it))
    limit = TOLERANCE_FACTOR * max(before.noise, calibration.noise) + NOISE_FLOOR
    is_finer = before and limit < calibration.tolerance and not inputs.hypothesis.model_change.has_fitted_rope
    return limit if is_finer and excess(inputs.noise_rows(exchanges), limit).is_over(level) else None


def is_at_the_window(inputs: Observations, exchanges: Sequence[Exchange]) -> bool:
    """A window that is a token off stays within the limit, so its forms are tried there in any case."""
    return any(e.probe == _DECODING and inputs.card and e.notes["mark"] == inputs.card.window for e in exchanges)


def ask(prober: Prober, check: str, card: ModelCard) -> None:
    """Decoding crosses each mark in one prompt, and prefill in another. A cause needs a third to confirm it."""
    inputs = prober.calibrated if prober.calibrated and prober.calibrated.scorer else None
    has_logprobs = inputs and inputs.calibration.uses_logprobs
    logprobs = {"logprobs": True, "top_logprobs": MOST_LOGPROBS} if has_logprobs else {}

    def probe(name: str, mark: int, length: int) -> Probe:
        body = Recall(prober.random(f"{name} {mark}")).body(length // 6)
        text = card.vocabulary.decode(card.vocabulary.encode(body)[:length]).strip()
        request = Request.raw(text, temperature=0, max_tokens=_TOKENS, **logprobs)
        return as_sent(prober, Probe(name, request, {"mark": mark}))

    for mark in _marks(card, prober.plan.depth):
        sent = prober.send(
            check, [probe(_DECODING, mark, mark - _BEFORE_THE_MARK), probe("prefill", mark, _past(mark))]
        )
        if not all(exchange.answered for exchange in sent):
            return
        if not (inputs and inputs.knows_the_model):
            continue
        if exceeds_noise(inputs, sent, LIKELIER) or finer_limit(inputs, sent, LIKELIER):
            prober.send(check, [probe("prefill again", mark, _past(mark))])
