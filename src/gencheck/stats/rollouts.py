"""The engine's logprob of each chosen token, beside the model's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gencheck.records.scores import Floats, Ints, Scores
from gencheck.stats.likelihood import spreads_of
from gencheck.stats.noise import Choices
from gencheck.stats.sampling import COLDEST, HOTTEST, Sampler, logprobs_after
from gencheck.stats.search import maximise


class Pairs(NamedTuple):
    """The tokens of several replies, in order."""

    engine: Floats
    draws: Choices
    raw: Floats
    """The model's logprobs, before any sampler."""
    reply: Ints

    @classmethod
    def of(cls, replies: Sequence[Scores], logprobs: Sequence[Floats]) -> "Pairs":
        known = [scores.only(np.isfinite(own)) for scores, own in zip(replies, logprobs, strict=True)]
        return cls(
            np.concatenate([own[scores.usable] for scores, own in zip(known, logprobs, strict=True)]).astype(float),
            Choices.of(known),
            np.concatenate([(scores.chosen - scores.log_total)[scores.usable] for scores in known]).astype(float),
            np.repeat(np.arange(len(known)), [scores.usable.sum() for scores in known]),
        )

    def model(self, sampler: Sampler) -> Floats:
        return self.raw if sampler == Sampler() else logprobs_after(self.draws, sampler)

    def error(self, sampler: Sampler, shift: int = 0, deviations: float = 0.0) -> float:
        """In logits, as a typical token shows it, and so many standard errors less.

        With `shift`, each token gets the engine's logprob from so many places further on.
        """
        engine, is_own = np.roll(self.engine, -shift), np.roll(self.reply, -shift) == self.reply
        roots = np.sqrt(np.abs(engine - self.model(sampler)) / spreads_of(engine) * sampler.temperature)[is_own]
        return (
            max(0.0, roots.mean() - deviations * roots.std() / math.sqrt(len(roots))) ** 2 if len(roots) else math.inf
        )

    def temperature(self, sampler: Sampler) -> float:
        """The one under which the logprobs fit best."""

        def fit(logarithm: float) -> float:
            return -self.error(sampler.but(temperature=math.exp(logarithm))) / math.exp(logarithm)

        return math.exp(maximise(fit, math.log(COLDEST), math.log(HOTTEST), grid=16, steps=12)[0])


def k3(log_ratios: Floats) -> float:
    """Schulman's estimate of KL(engine ‖ model), from the model's logprobs less the engine's."""
    bounded = np.clip(log_ratios, -50, 50)
    return float(np.mean(np.expm1(bounded) - bounded))
