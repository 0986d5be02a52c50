"""The one test for a cause: it gains more than chance does, on other prompts too, and more than any rival."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gencheck.causes.cause import Dial
from gencheck.causes.fitting import Suspect
from gencheck.causes.trials import Trials, by_unit, shows_in_tokens
from gencheck.records.exchange import Exchange
from gencheck.records.scores import ModelChange
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats.budget import LIKELIER, Level
from gencheck.stats.comparison import Comparison, best_step, compare
from gencheck.stats.likelihood import Observed

_TWINS, _INTEGERS = 3, ("8", "6", "5", "4")
_WORTH_OF_A_FITTED_VALUE = 0.03  # Of the gain. Errors that all prompts share draw a value a little off the true one.


class Finalist(NamedTuple):
    suspect: Suspect
    exchanges: list[Exchange]
    found: Comparison

    def stands_out(self, level: Level, inflation: float = 1.0) -> bool:
        return self.found.has_an_effect and self.found.gain / inflation > level.deviations**2 / 2

    @property
    def prompts(self) -> int:
        return len(by_unit(self.exchanges, self.found.by_reply))

    @property
    def holds_on_other_prompts(self) -> bool:
        gains = by_unit(self.exchanges, self.found.by_reply)
        return bool(gains.sum() - gains.max() > LIKELIER.nats)


def finalists_of(trials: Trials, suspects: Sequence[Suspect]) -> list[Finalist]:
    changed = {suspect: trials.changed_by(suspect.cause) for suspect in suspects}
    trials.prepare([(exchanges, suspect.cause.replayed) for suspect, exchanges in changed.items()])
    return [Finalist(each, exchanges, trials.compare(each.cause, exchanges)) for each, exchanges in changed.items()]


def ranked(finalists: Sequence[Finalist]) -> list[Finalist]:
    """The best form at each place, the best place first. Each value that is fitted has to earn its keep."""

    # Each dispersion is only an estimate, and its error must not decide between causes.
    usual = float(np.median([each.found.dispersion for each in finalists if each.found.dispersion] or [1]))

    def gain_of(finalist: Finalist) -> float:
        return finalist.found.gain * (finalist.found.dispersion or usual) / usual

    def worth(finalist: Finalist) -> float:
        gain = gain_of(finalist)
        return gain - len(finalist.suspect.values) * (LIKELIER.nats + _WORTH_OF_A_FITTED_VALUE * abs(gain))

    by_place = {finalist.suspect.cause.place: finalist for finalist in sorted(finalists, key=worth)}
    return sorted(by_place.values(), key=gain_of, reverse=True)


def left_by_the_fit(finalist: Finalist, likeness: Mapping[Dial, float]) -> dict[Dial, float]:
    """As `Suspect.leaves`."""
    lost = -_WORTH_OF_A_FITTED_VALUE * math.log(max(1 - finalist.found.share, 1e-9))
    return {dial: lost * share for dial, share in likeness.items()}


def advantage(trials: Trials, first: Finalist, second: Finalist) -> Comparison:
    """Of the first over the second."""
    causes = first.suspect.cause, second.suspect.cause
    if first.exchanges != second.exchanges or any(cause.noise or shows_in_tokens(cause) for cause in causes):
        return first.found._replace(by_reply=np.array([first.found.gain - second.found.gain]))
    _, observed, (_, ours, theirs) = trials.table(first.exchanges, *(cause.change for cause in causes))
    return compare(observed, theirs, ours)


def inflation_by_twins(trials: Trials, finalist: Finalist, inflation: float) -> float:
    """Rounded weights or a rounded cache err alike on every prompt, and more towards some causes than others.

    Twins are healthy engines, simulated with other errors of that size. How far they all lean towards this cause is
    taken off the engine's lean, and how far they differ adds to the `inflation` that is known.
    """
    cause, calibration = finalist.suspect.cause, trials.inputs.calibration
    precision = calibration.precision
    if calibration.basis == "assumed":  # Coarser twins would drown a lean that the rounding of activations gives.
        precision = min(_INTEGERS, key=lambda name: abs(calibration.expected[name] - calibration.noise))
    rounds_weights = precision == "fp8" or (precision.isdigit() and precision != "32")
    cache = trials.current.cache.keys or trials.current.cache.values
    if not (rounds_weights or cache) or finalist.found.effect > calibration.warn_at or shows_in_tokens(cause):
        return inflation
    # A cache's type may have been found for its keys alone.
    rounded = ModelChange(rounding=precision, keys=cache, values=cache)
    twins = [Hypothesis(replace(rounded, dither=number)) for number in range(_TWINS)]
    if not trials.can(twins[0]):
        return inflation
    hypotheses = [trials.current + change for change in (Hypothesis(), cause.replayed, *twins)]
    scored = zip(*trials.inputs.reference.score_under(finalist.exchanges, hypotheses), strict=True)
    rows = [[trials.inputs.rows_to_judge(s) for s in reply if s] for reply in scored if all(reply)]
    leans = []
    for number in range(2, len(hypotheses)):
        before, after = ([reply[side].as_answered_by(reply[number]) for reply in rows] for side in (0, 1))
        start = (observed := Observed(before, after)).logits(before)
        step = best_step(observed, start, [observed.logits(after) - start], -np.inf, np.inf)
        leans.append(math.copysign(math.sqrt(2 * step.gain), step.lengths[0]))
    own = math.sqrt(2 * finalist.found.gain)
    beyond = max(own - abs(float(np.mean(leans))), 1e-9)
    return (inflation + float(np.var(leans, ddof=1))) * (own / beyond) ** 2
