"""Whether an engine leans towards a cause: a t-test, over the prompts, of the likelihood's slope along it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gencheck.records.scores import Floats, Mask
from gencheck.stats.thresholds import WEIGHT_OF_SHARED_ERRORS

_MEDIAN_DEVIATE, _HUBERS_BOUND = 0.6745, 1.5
_SAME_DIRECTION = 0.998
_FEWEST_TELLING = 5  # Prompts. Without logprobs, only a near tie has a slope.


def evened_out(slopes: Floats) -> Floats:
    """One long reply would swell the variance as much as the mean. It is for errors that are symmetric."""
    most = _HUBERS_BOUND * np.median(np.abs(slopes), axis=0) / _MEDIAN_DEVIATE
    return np.clip(slopes, -most, most)


@dataclass(frozen=True)
class Leans:
    slopes: Floats
    """[prompt, cause], for one small step along each."""
    dispersion: float
    """The variance of a slope, over the curvature."""
    freedom: float

    @cached_property
    def _variances(self) -> Floats:
        return len(self.slopes) * self.slopes.var(axis=0, ddof=1) + 1e-300

    @cached_property
    def t(self) -> Floats:
        return self.slopes.sum(axis=0) / np.sqrt(self._variances)

    @property
    def deviates(self) -> Floats:
        """How far each stands out from the others, as a normal deviate."""
        freedom = len(self.slopes) - 1
        return np.sqrt((freedom - 0.5) * np.log1p(self.t**2 / self.usual_square / freedom))  # Wallace's formula.

    @cached_property
    def usual_square(self) -> float:
        """Of t, whatever one or two causes add."""
        return max(1.0, float(np.median(np.abs(self.t)) / _MEDIAN_DEVIATE) ** 2)

    @property
    def inflation(self) -> float:
        """By which chance exceeds what independent prompts would give.

        Errors that all prompts share, such as those of rounded weights or of an unknown fault, lean a little towards
        every cause. So the other causes show how much of a gain they can make.
        """
        return 1 + WEIGHT_OF_SHARED_ERRORS * max(0.0, float(np.mean(self.t**2)) - 1)

    @property
    def _curvatures(self) -> Floats:
        return self._variances / self.dispersion

    @property
    def best_steps(self) -> Floats:
        """How many small steps fit best, were the logits linear in them."""
        return self.slopes.sum(axis=0) / self._curvatures

    @property
    def shares(self) -> Floats:
        """Of the squared noise: what each would explain."""
        return np.minimum(self.t**2 * self.dispersion / self.freedom, 1)

    def smallest_steps(self, deviations: float, least_effect: float) -> Floats:
        """How many small steps would stand out so far, and have this effect as a share of the noise."""
        by_chance = deviations * np.sqrt(self.inflation * self._variances) / self._curvatures
        steps = np.maximum(by_chance, least_effect * np.sqrt(self.freedom / self._curvatures))
        return np.where(self._are_well_known, steps, np.inf)

    @property
    def _are_well_known(self) -> Mask:
        squares = self.slopes**2 / self._variances
        return squares.sum(axis=0) ** 2 >= _FEWEST_TELLING * (squares**2).sum(axis=0)

    def alike(self, cause: int) -> dict[int, float]:
        """The causes that no reply tells from this one, each with its steps for one of this one's."""
        correlations = self.correlations(cause)
        steps = correlations * np.sqrt(self._variances[cause] / self._variances)
        same = np.flatnonzero(np.abs(correlations) > _SAME_DIRECTION)
        return {int(other): float(steps[other]) for other in same if other != cause}

    def correlations(self, cause: int) -> Floats:
        centred = self.slopes - self.slopes.mean(axis=0)
        products = len(centred) / (len(centred) - 1) * centred[:, cause] @ centred
        return products / np.sqrt(self._variances[cause] * self._variances)
