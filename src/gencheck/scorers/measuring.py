"""The noise of some replies, and how it stands to its limits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision
from gencheck.records.scores import Scores
from gencheck.records.setup import Setup
from gencheck.scorers.calibration import noise_in, simulate_limits
from gencheck.scorers.honesty import why_unusable
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.scorers.observations import Observations, distinct, prompt_key
from gencheck.stats import noise
from gencheck.stats.budget import LIKELIER, Level
from gencheck.stats.excess import excess
from gencheck.stats.kernels import allowance_between
from gencheck.stats.likelihood import chosen_noise
from gencheck.stats.mismatch import NOISE_PER_MISMATCH, Residuals, mismatch_of
from gencheck.stats.thresholds import BREAK_RATIO, FAR_FORK, USUAL_HEADROOM

_ORDINARY_SURPRISE, _MOST_SURPRISE = 0.5, 4  # Margins, in multiples of the limit.
_TWINS = 8  # Each flips a given tie nearly every second time.


def calibrated(inputs: Observations, promised: Precision | None) -> Observations:
    """With the limits simulated and the noise measured, for a model without a fault."""
    greedy, replies = [exchange for exchange, _ in inputs.scored(inputs.greedy)], distinct(inputs.main_replies)
    rows = [(exchange, inputs.reference.noise_rows(scores)) for exchange, scores in inputs.scored(replies)]
    mismatch = why_unusable(rows) or mismatch_of([scores for _, scores in rows])
    simulated_on = greedy or inputs.main_replies
    limits = simulate_limits(inputs.reference, simulated_on, promised, inputs.engine, mismatch)
    # Further off than any rounding, they may belong to other tokens. So large a fault shows in the tokens anyway.
    limits = replace(limits, uses_chosen_logprobs=chosen_noise([scores for _, scores in rows]) < limits.expected["4"])
    setup, earlier = Setup.of(inputs.engine, promised=promised), inputs.reference.earlier
    if not inputs.knows_the_model:
        limits = limits.between_kernels(setup, earlier, is_promised=bool(promised))
    elif earlier and setup.is_the_engine_of(earlier) and not promised:
        # What other kernels give is a warning of drift, and no doubt.
        limits = replace(limits, precision_limit=max(limits.precision_limit, allowance_between(setup, earlier).limit))
    return under(replace(inputs, _calibration=limits), NO_FAULT)


def under(inputs: Observations, hypothesis: Hypothesis, excluded: frozenset[str] = frozenset()) -> Observations:
    """With the same limits, and the noise that these causes leave."""
    other = inputs.knowing(hypothesis=hypothesis, excluded=excluded, instability=1)
    measured = other.calibration.measured_on(other.noise_rows(other.measured))
    other = replace(other, _calibration=measured.allowing_for_its_causes(inputs.reference, other.measured))
    if not inputs.reference.has_experts or not (doubted := _few_that_are_off(other)):
        return other
    tied = {(prompt_key(e), e.reply.text) for e in _on_a_routing_tie(other, doubted, other.calibration.warn_at)}
    return other.knowing(excluded=excluded | {e.id for e in inputs.exchanges if (prompt_key(e), e.reply.text) in tied})


def _few_that_are_off(inputs: Observations) -> list[Exchange]:
    """Chats are the longest prompts, so a tie in their common opening looks like a break."""
    scored = [exchange for exchange, _ in inputs.scored(inputs.measured)]
    if not scored:
        return []
    found = excess(rows := inputs.noise_rows(scored), inputs.calibration.warn_at)
    if found.is_over(LIKELIER):
        off = list(compress(scored, found.is_off))
    else:
        start = break_point(inputs, scored) or math.inf
        off = [exchange for exchange, scores in zip(scored, rows, strict=True) if scores.length > start]
    return off if 2 * len(off) <= len(scored) else []


def without_routing_ties(inputs: Observations, exchanges: Sequence[Exchange], limit: float) -> list[Exchange]:
    found = excess(inputs.noise_rows(scored := [exchange for exchange, _ in inputs.scored(exchanges)]), limit)
    tied = _on_a_routing_tie(inputs, list(compress(scored, found.is_off)), limit) if found.is_over(LIKELIER) else []
    return [exchange for exchange in exchanges if exchange not in tied]


def _on_a_routing_tie(inputs: Observations, exchanges: Sequence[Exchange], limit: float) -> list[Exchange]:
    """Those on which some simulated healthy engine is about as far over the limit. A tie moves a whole reply."""
    twins = [changed_model(rounding=inputs.calibration.precision, dither=number) for number in range(_TWINS)]
    if not (inputs.reference.has_experts and inputs.reference.can(twins[0])):
        return []
    under_each = inputs.reference.score_under(exchanges, [inputs.hypothesis + each for each in (NO_FAULT, *twins)])

    def is_tied(exact: Scores | None, *rounded: Scores | None) -> bool:
        rows = exact and inputs.reference.noise_rows(exact)
        most = max((mismatch_of([rows.as_answered_by(twin)]).noise for twin in rounded if rows and twin), default=0)
        return bool(rows and most > limit and mismatch_of([rows]).noise <= USUAL_HEADROOM * most)

    return list(compress(exchanges, map(is_tied, *under_each)))


def noise_of(inputs: Observations, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None) -> float:
    return noise_in(inputs.noise_rows(exchanges, hypothesis))


def break_point(inputs: Observations, exchanges: Sequence[Exchange]) -> int | None:
    """The position from which the noise is over its limit, if it is clearly lower before."""
    replies, limit = inputs.noise_rows(exchanges), inputs.calibration.warn_at
    if len(mismatch := mismatch_of(replies)):
        rows = [np.flatnonzero(Residuals.of(scores).rows) for scores in replies]
        values, ordinary, rise = mismatch.logarithms, math.log(limit / NOISE_PER_MISMATCH), math.log(BREAK_RATIO)
    else:
        rows = [np.flatnonzero(scores.usable) for scores in replies]
        values = np.minimum(noise.Choices.of(replies).margins / limit, _MOST_SURPRISE)
        ordinary = rise = _ORDINARY_SURPRISE
    positions = [len(scores.prompt) + own for scores, own in zip(replies, rows, strict=True)]
    return noise.break_point(np.concatenate(positions), np.concatenate(rows), values, ordinary, rise) if rows else None


def exceeds_noise(
    inputs: Observations, exchanges: Sequence[Exchange], level: Level, hypothesis: Hypothesis | None = None
) -> bool:
    """Whether these greedy replies differ from the reference by more than the engine's own noise explains."""
    replies, calibration = inputs.noise_rows(distinct(exchanges), hypothesis), inputs.calibration
    # A baseline sees one fork of a reply at most, so one that is far beyond any rounding has to do.
    if (
        not inputs.reference.scores_any_text
        and far_forks(inputs, noise.Choices.of(replies)) > inputs.reference.has_experts
    ):
        return True
    if not excess(replies, calibration.tolerance, calibration.outlier_rate).is_over(level.shared_by(2)):
        return False
    others = without_routing_ties(inputs, exchanges, calibration.tolerance)
    return len(others) == len(exchanges) or exceeds_noise(inputs, others, level, hypothesis)


def far_forks(inputs: Observations, choices: noise.Choices) -> int:
    return int((choices.margins > FAR_FORK * inputs.calibration.decisive_margin).sum())
