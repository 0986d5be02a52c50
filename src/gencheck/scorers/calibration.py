"""How much noise a healthy engine may show on this model and these prompts, and how much this engine shows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision, is_quantised
from gencheck.records.scores import OWN_WEIGHTS, ModelChange, Scores
from gencheck.records.setup import Setup
from gencheck.scorers.base import Scorer
from gencheck.scorers.honesty import NONE_GIVEN
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.stats import thresholds
from gencheck.stats.budget import Budget
from gencheck.stats.excess import tokens_exceed
from gencheck.stats.kernels import allowance_between
from gencheck.stats.mismatch import Mismatch, mismatch_of
from gencheck.stats.noise import Choices, overall_noise

ASSUMED_PRECISION = "4"
WORSE_THAN_ANY_PRECISION = "worse than 3-bit"

_SURELY = Budget().level("noise", tests=1)
_USUAL_PRECISIONS = ("8", ASSUMED_PRECISION)
# These only choose the label in "looks like".
_BEYOND_THE_COARSEST, _PREFERENCE_FOR_THE_CLAIMED = 1.3, 0.3


class Whereabouts(NamedTuple):
    """What the search learnt of a disagreement that it could not name."""

    layers: Sequence[int] = ()
    by_layer: Mapping[str, list[float]] = {}
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Calibration:
    precision: str
    """What `warn_at` allows for: a precision, or OWN_WEIGHTS."""
    basis: Literal["promised", "reported", "weights", "assumed", "kernels"]
    expected: Mapping[str, float]
    """The noise that each precision gives."""
    precision_limit: float
    """The most noise that the precision explains."""
    failing_limit: float
    """That of the precision that was promised. Else that of 4 bits, since a quantised KV cache may add as much."""
    noise: float
    """The engine's own, under the hypothesis. With too few greedy tokens, what its precision gives."""
    own_noise: float
    """The reference's: its own rounding, or another date in its chat template."""
    healthy_outlier_rate: float
    outlier_rate: float
    """The same, or more if this engine makes more outliers on the main replies."""
    why_no_logprobs: str | None = NONE_GIVEN
    uses_chosen_logprobs: bool = False
    instability: float = 1.0
    """How many times further rounding moves the model under the hypothesis. A damaged model is often less stable."""
    least_noise: float = 0.0
    """That other kernels give. An engine may repeat itself exactly, and still round otherwise on another path."""
    intermittent_share: float = 0.0
    """Of the main replies: those that were wrong, if the others were right."""
    whereabouts: Whereabouts = Whereabouts()  # noqa: RUF009 - immutable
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
            self.instability * self.precision_limit, thresholds.CACHE_HEADROOM * self.hypothesis.cache_noise
        )

    @property
    def fail_at(self) -> float:
        """Above this noise a run fails."""
        return max(self.warn_at, self.failing_limit)

    @property
    def usual_noise(self) -> float:
        """With no headroom. Where the precision is not known, that of 8 bits: more may be a fault of a finer engine."""
        expected = self.instability * self.expected["8" if self.basis == "assumed" else self.precision]
        return math.hypot(expected, self.own_noise, self.hypothesis.cache_noise) + thresholds.NOISE_FLOOR

    @property
    def tolerance(self) -> float:
        """The noise that other prompts stay within. An engine that is far off does not get to set its own."""
        noise = max(min(self.noise, self.fail_at), self.least_noise)
        return thresholds.TOLERANCE_FACTOR * noise + thresholds.TOLERANCE_FLOOR

    @property
    def decisive_margin(self) -> float:
        """A lead, in logits, that noise does not overturn."""
        return thresholds.DECISIVE_TOLERANCES * self.tolerance + thresholds.DECISIVE_FLOOR

    @property
    def is_chaotic(self) -> bool:
        """Under the causes, rounding alone takes some replies far from their replay."""
        return self.instability > thresholds.USUAL_HEADROOM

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
        noise = scorer.added_noise(changed_model(rounding=self.precision), exchanges, self.hypothesis) or 0
        ratio = noise / max(self.expected[self.precision], 1e-9)
        return replace(self, instability=min(max(1, ratio), thresholds.MOST_INSTABILITY))

    def between_kernels(self, setup: Setup, earlier: Setup | None, *, is_promised: bool) -> "Calibration":
        """For an engine that is compared with itself, or with another set-up."""
        allowed = allowance_between(setup, earlier or setup)
        # It may quantise its KV cache and not say so.
        most = allowed if earlier or is_promised else allowance_between(Setup(), Setup())
        noises = dict.fromkeys(("noise", "own_noise", "least_noise"), allowed.noise)
        return replace(self, basis="kernels", precision_limit=allowed.limit, failing_limit=most.limit, **noises)  # type: ignore[arg-type]

    def measured_on(self, replies: Sequence[Scores]) -> "Calibration":
        choices = Choices.of([scores for scores in replies if not scores.temperature])
        is_enough = self.uses_logprobs or len(choices) >= thresholds.TOKENS_TO_MEASURE_NOISE
        measured = replace(self, noise=noise_in(replies) if is_enough else self.expected[self.precision])
        seen = float(np.mean(choices.margins > measured.decisive_margin)) if len(choices) else 0.0
        return replace(measured, outlier_rate=max(2 * seen, self.healthy_outlier_rate))


def noise_in(replies: Sequence[Scores]) -> float:
    """Logprobs measure it far better, unless the greedy tokens show a fault that they do not."""
    if not len(mismatch := mismatch_of(replies)):
        return overall_noise(Choices.of(replies))
    tokens = [scores for scores in replies if not scores.temperature]
    usual = thresholds.TOLERANCE_FACTOR * mismatch.noise + thresholds.NOISE_FLOOR
    is_more = tokens_exceed(tokens, usual, _SURELY)
    return overall_noise(Choices.of(tokens)) if is_more else mismatch.noise


def headroom_for(precision: str) -> float:
    return thresholds.HEADROOM.get(precision, thresholds.USUAL_HEADROOM)


def _precision_to_allow_for(stated: Precision | None, own: Precision | None) -> str:
    """An engine may round or quantise weights as it loads them, but none that are quantised already."""
    return OWN_WEIGHTS if own and is_quantised(own) else stated or own or ASSUMED_PRECISION


def simulate_limits(
    scorer: Scorer,
    exchanges: Sequence[Exchange],
    promised: Precision | None,
    engine: EngineInfo,
    mismatch: Mismatch | str,
) -> Calibration:
    """`mismatch` is the engine's, or the reason why its logprobs cannot be used."""
    reported = engine.precision
    precision = _precision_to_allow_for(promised or reported, scorer.own_precision)
    # Neither damaged weights nor an unseen flag can excuse a miniature that gencheck launched.
    is_in_sight = engine.was_launched and scorer.card and scorer.card.miniature
    failing = promised or ("8" if is_in_sight else ASSUMED_PRECISION)
    # The failing limit can decide any verdict. The noise of 8 bits is only a label, which a 4-bit engine does not need.
    usual = [failing] if (promised or reported) == precision or precision == OWN_WEIGHTS else [failing, "8"]
    headroom = {name: headroom_for(name) for name in (precision, failing)}
    if scorer.can(changed_model(rounding="8")) and not isinstance(mismatch, str):
        headroom |= {} if promised else thresholds.HEADROOM_WITH_LOGPROBS
        if mismatch.noise < headroom[precision] * scorer.expected_noise(precision, exchanges):
            usual = []  # Nothing is in doubt, so a rough figure will do for the others.
    simulated = {name: scorer.expected_noise(name, exchanges) for name in dict.fromkeys((*usual, precision))}
    noises = {name: _scaled(name, simulated) for name in (*thresholds.RELATIVE_NOISE, failing)} | simulated
    own_noise = scorer.own_noise(exchanges)

    def limit(name: str) -> float:
        return headroom[name] * math.hypot(noises[name], own_noise) + thresholds.NOISE_FLOOR

    rate = thresholds.OUTLIER_RATE_WITH_EXPERTS if scorer.has_experts else thresholds.OUTLIER_RATE
    return Calibration(
        precision=precision,
        basis="promised"
        if promised == precision
        else "weights"
        if precision == OWN_WEIGHTS or precision == scorer.own_precision
        else "reported"
        if reported
        else "assumed",
        expected=noises,
        precision_limit=limit(precision),
        failing_limit=limit(failing),
        noise=simulated[precision],
        own_noise=own_noise,
        healthy_outlier_rate=rate,
        outlier_rate=rate,
        why_no_logprobs=mismatch if isinstance(mismatch, str) else None,
    )


def _scaled(name: str, simulated: Mapping[str, float]) -> float:
    relative = thresholds.RELATIVE_NOISE | thresholds.RELATIVE_NOISE_OF_RARER_PRECISIONS | {OWN_WEIGHTS: 1.0}
    known = [other for other in _USUAL_PRECISIONS if other in simulated] or list(simulated)
    nearest = min(known, key=lambda other: abs(math.log(relative[other] / relative[name])))
    return simulated[nearest] * relative[name] / relative[nearest]
