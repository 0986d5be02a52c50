"""How much noise a healthy engine may show on this model and these prompts, and how much this engine shows."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision
from gencheck.records.scores import ModelChange
from gencheck.scorers.base import Scorer
from gencheck.scorers.honesty import NONE_GIVEN
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.stats import thresholds
from gencheck.stats.mismatch import Mismatch
from gencheck.stats.noise import Choices, excess_nats, overall_noise

ASSUMED_PRECISION = "4"
OWN_WEIGHTS = "own"
WORSE_THAN_ANY_PRECISION = "worse than 3-bit"

_USUAL_PRECISIONS = ("8", ASSUMED_PRECISION)
# These only choose the label in "looks like".
_BEYOND_THE_COARSEST, _PREFERENCE_FOR_THE_CLAIMED = 1.3, 0.3


@dataclass(frozen=True)
class Calibration:
    precision: str
    """What `warn_at` allows for: a precision, or OWN_WEIGHTS."""
    basis: Literal["promised", "reported", "weights", "assumed"]
    expected: Mapping[str, float]
    """The noise that each precision gives."""
    precision_limit: float
    """The most noise that the precision explains."""
    four_bit_limit: float
    noise: float
    """The engine's own, under the hypothesis. With too few greedy tokens, what its precision gives."""
    own_noise: float
    """The reference's: its own rounding, or another date in its chat template."""
    healthy_outlier_rate: float
    outlier_rate: float
    """The same, or more if this engine makes more outliers on the main replies."""
    why_no_logprobs: str | None = NONE_GIVEN
    sensitivity: float = 1.0
    """How many times further rounding moves the model under the hypothesis. A damaged model is often less stable."""
    smallest_gain: float | None = None
    """If the blocks were ranked: the least factor on the median block's output that would have stood out."""
    hypothesis: Hypothesis = NO_FAULT
    """The causes that were found."""
    excluded: frozenset[str] = frozenset()
    """Exchanges that a cause spoils in a way that cannot be replayed."""

    @property
    def uses_logprobs(self) -> bool:
        return not self.why_no_logprobs

    @property
    def warn_at(self) -> float:
        """Above this noise a run cannot pass."""
        return math.hypot(
            self.sensitivity * self.precision_limit, thresholds.CACHE_HEADROOM * self.hypothesis.cache_noise
        )

    @property
    def fail_at(self) -> float:
        """Above this noise a run fails. Without --precision, a quantised KV cache may add as much as 4-bit weights."""
        return self.warn_at if self.basis == "promised" else max(self.warn_at, self.four_bit_limit)

    @property
    def tolerance(self) -> float:
        """The noise that other prompts stay within. An engine that is far off does not get to set its own."""
        return thresholds.TOLERANCE_FACTOR * min(self.noise, self.fail_at) + thresholds.TOLERANCE_FLOOR

    @property
    def decisive_margin(self) -> float:
        """A lead, in logits, that noise does not overturn."""
        return thresholds.DECISIVE_TOLERANCES * self.tolerance + thresholds.DECISIVE_FLOOR

    @property
    def is_too_noisy(self) -> bool:
        """So far off on the main replies that finer checks would only report the same fault again."""
        return self.noise > self.fail_at

    def looks_like(self, noise: float) -> str:
        seen = {name: math.hypot(expected, self.own_noise) for name, expected in self.expected.items()}
        if noise > _BEYOND_THE_COARSEST * max(seen.values()):
            return WORSE_THAN_ANY_PRECISION

        def distance(name: str) -> float:
            ratio = max(noise, 1e-4) / max(seen[name], 1e-4)
            is_claimed = name == self.precision and self.basis != "assumed"
            return abs(math.log(ratio)) - _PREFERENCE_FOR_THE_CLAIMED * is_claimed

        return min(self.expected, key=distance)

    def allowing_for_its_causes(self, scorer: Scorer, exchanges: Sequence[Exchange]) -> "Calibration":
        if self.noise <= self.warn_at or self.hypothesis.model_change == ModelChange():
            return self
        precision = _simulated(self.precision)
        noise = scorer.added_noise(changed_model(rounding=precision), exchanges, self.hypothesis) or 0
        return replace(self, sensitivity=min(max(1, noise / self.expected[precision]), thresholds.MOST_SENSITIVITY))

    def noise_of(self, choices: Choices, mismatch: Mismatch) -> float:
        """Logprobs measure it far better, unless the tokens show a fault that they do not."""
        if not len(mismatch):
            return overall_noise(choices)
        noise = mismatch.noise
        usual = thresholds.TOLERANCE_FACTOR * noise + thresholds.NOISE_FLOOR
        is_more = excess_nats(choices, usual, spare_a_reply=False) > thresholds.PROMPT_VARIATION_NATS
        return overall_noise(choices) if is_more else noise

    def measured_on(self, choices: Choices, mismatch: Mismatch) -> "Calibration":
        is_enough = self.uses_logprobs or len(choices) >= thresholds.TOKENS_TO_MEASURE_NOISE
        measured = replace(
            self, noise=self.noise_of(choices, mismatch) if is_enough else self.expected[_simulated(self.precision)]
        )
        seen = float(np.mean(choices.margins > measured.decisive_margin)) if len(choices) else 0.0
        return replace(measured, outlier_rate=max(2 * seen, self.healthy_outlier_rate))


def _simulated(precision: str) -> str:
    """With the engine's own weights, 8 bits cover its activations and 16-bit arithmetic."""
    return "8" if precision == OWN_WEIGHTS else precision


def simulate_limits(
    scorer: Scorer,
    exchanges: Sequence[Exchange],
    promised: Precision | None,
    reported: Precision | None,
    mismatch: Mismatch | str,
) -> Calibration:
    """`mismatch` is the engine's, or the reason why its logprobs cannot be used."""
    # An FP8 engine rounds its activations too, so its own weights do not take its noise away.
    is_own = scorer.uses_engines_weights and reported != "fp8"
    precision = promised or (OWN_WEIGHTS if is_own else reported or ASSUMED_PRECISION)
    # The 4-bit limit can decide any verdict. The noise of 8 bits is only a label, which a 4-bit engine does not need.
    usual = [ASSUMED_PRECISION] if (promised or reported) == precision == ASSUMED_PRECISION else _USUAL_PRECISIONS
    headroom = defaultdict(lambda: thresholds.USUAL_HEADROOM, thresholds.HEADROOM)
    if scorer.can(changed_model(rounding="8")) and not isinstance(mismatch, str):
        headroom |= {} if promised else thresholds.HEADROOM_WITH_LOGPROBS
        if mismatch.noise < headroom[precision] * scorer.expected_noise(_simulated(precision), exchanges):
            # Nothing is in doubt, so a rough figure will do for the others.
            usual = [] if _simulated(precision) in ("4", "5", "6") else ["8"]
    names = dict.fromkeys((*usual, _simulated(precision)))
    simulated, own_noise = {name: scorer.expected_noise(name, exchanges) for name in names}, scorer.own_noise(exchanges)
    noises = {name: _scaled(name, simulated) for name in thresholds.RELATIVE_NOISE} | simulated

    def limit(name: str) -> float:
        return headroom[name] * math.hypot(noises[_simulated(name)], own_noise) + thresholds.NOISE_FLOOR

    rate = thresholds.OUTLIER_RATE_WITH_EXPERTS if scorer.has_experts else thresholds.OUTLIER_RATE
    return Calibration(
        precision=precision,
        basis="promised"
        if promised
        else "weights"
        if precision == OWN_WEIGHTS
        else "reported"
        if reported
        else "assumed",
        expected=noises,
        precision_limit=limit(precision),
        four_bit_limit=limit(ASSUMED_PRECISION),
        noise=simulated[_simulated(precision)],
        own_noise=own_noise,
        healthy_outlier_rate=rate,
        outlier_rate=rate,
        why_no_logprobs=mismatch if isinstance(mismatch, str) else None,
    )


def _scaled(name: str, simulated: Mapping[str, float]) -> float:
    relative = thresholds.RELATIVE_NOISE | thresholds.RELATIVE_NOISE_OF_RARER_PRECISIONS
    known = [other for other in _USUAL_PRECISIONS if other in simulated] or list(simulated)
    nearest = min(known, key=lambda other: abs(math.log(relative[other] / relative[name])))
    return simulated[nearest] * relative[name] / relative[nearest]
