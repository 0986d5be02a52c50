"""A factor on all logits. It changes no greedy token, and the mismatch allows for a slope, so it is read off."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from gencheck.causes.cause import Cause, Family
from gencheck.causes.families.config_field import ID, LOGIT_FIELDS, cause_of
from gencheck.causes.trials import Trials
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats.mismatch import STEEPEST_SLOPE, logprob_factor, mismatch_of, spread, with_factor
from gencheck.stats.thresholds import NOISE_FLOOR, WEIGHT_OF_SHARED_ERRORS


def _measured(trials: Trials, least: float) -> Iterator[Cause]:
    """`least` is a logarithm."""
    if not (replies := [rows for rows in trials.rows.values() if len(mismatch_of([rows]))]):
        return
    factor, each = logprob_factor(replies), np.log([logprob_factor([rows]) + 1e-9 for rows in replies])
    noise = mismatch_of([with_factor(scores, factor) for scores in replies]).size / spread(replies)
    # A few replies may agree by chance, so one more is taken to be off by all of the noise.
    error = math.sqrt(len(each) * each.var() + noise**2) / len(each)
    by_chance = trials.inputs.budget.level("cause", tests=1).deviations * error
    # Noise itself flattens logits, by about its square. Logprobs that are mostly noise say nothing.
    if abs(math.log(factor + 1e-9)) < least + by_chance + WEIGHT_OF_SHARED_ERRORS * noise**2 or 2 * noise > 1:
        return
    for field in trials.inputs.reference.config_fields():
        if field.name in LOGIT_FIELDS and isinstance(field.value, int | float):
            value = field.value / factor ** LOGIT_FIELDS[field.name]
            roundings = (float(f"{value:.{digits}g}") for digits in (1, 2))
            value = next((near for near in roundings if abs(near / value - 1) < 2 * error), float(f"{value:.3g}"))
            yield replace(cause_of(trials.card, field._replace(value=float(field.value)), value), is_reported=True)
            return
    summary = f"The engine's logprobs are those of the model at a temperature of {factor:.2f}, which was not asked for."
    params = {"value": round(factor, 3)}
    yield Cause("logprobs", summary, Hypothesis(logprob_factor=factor), params, "warning", is_reported=True)


def _small(trials: Trials, _found: Sequence[Cause]) -> Iterator[Cause]:
    """Other faults change the spread of the logits too, so they come first."""
    return iter(()) if trials.is_over else _measured(trials, NOISE_FLOOR)


def _large(trials: Trials) -> Iterator[Cause]:
    return _measured(trials, math.log(STEEPEST_SLOPE) / 2)


FAMILY = Family("scaled logits", (ID,), facts=_large, symptoms=_small)
