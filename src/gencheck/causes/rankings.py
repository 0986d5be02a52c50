"""Ranks the changes to single blocks, and remembers the backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.scores import BlockChange, Floats, Scores
from gencheck.scorers.judge_input import JudgeInput
from gencheck.stats import thresholds
from gencheck.stats.ranking import Directions, Ranking, from_logprobs, from_tokens, ranking

# The others cost a pass through each attention, and show through these.
_RANKED_KINDS = ("gain", "pairing", "rope")
# The pass keeps the input of every layer.
LONGEST_RANKED = 1024
_LEAST_GAIN_STEP, _LEAST_OTHER_STEP = 0.08, 0.2

_NEARLY_MISSING, _TRUSTED_STEPS = -0.3, (-0.7, 1.5)

_Pass = tuple[Floats, list[Directions]]


@dataclass(frozen=True)
class Ranked:
    changes: Sequence[BlockChange]
    ranking: Ranking

    @property
    def _are_gains(self) -> np.ndarray:
        return np.array([change.kind == "gain" for change in self.changes])

    @property
    def shares(self) -> Floats:
        """0 where the best step is too small for a fault."""
        steps = self.ranking.steps
        return self.ranking.shares * np.where(self._are_gains, abs(steps) > _LEAST_GAIN_STEP, steps > _LEAST_OTHER_STEP)

    @property
    def by_change(self) -> dict[BlockChange, float]:
        """Every share, however small its step."""
        return dict(zip(self.changes, self.ranking.shares.tolist(), strict=True))

    @property
    def best_share(self) -> float:
        return float(self.shares.max())

    def best(self, count: int) -> list[tuple[BlockChange, float]]:
        """Each with its step."""
        order = [place for place in np.argsort(-self.shares)[:count] if self.shares[place] > self.best_share / 4]
        return [(self.changes[place], float(self.ranking.steps[place])) for place in order]

    def trials(self, count: int) -> list[BlockChange]:
        """The best changes, with the gains that are worth a replay."""
        trials = []
        for change, step in self.best(count):
            gains = [0.0] * (step < _NEARLY_MISSING) + [round(1 + float(np.clip(step, *_TRUSTED_STEPS)), 2)]
            trials += [change._replace(gain=gain) for gain in (gains if change.kind == "gain" else [1.0])]
        return trials

    @property
    def smallest_gain(self) -> float:
        """It has to stand out from the luckiest block, and rounding may pull it the other way."""
        share = max(thresholds.LEAD_SHARE, thresholds.ROUNDING_GAIN_FACTOR * self.best_share)
        sizes, steps = (values[self._are_gains] for values in (self.ranking.sizes, self.ranking.steps))
        return 1 + max(float(share**0.5 / np.median(sizes) + np.std(steps)), thresholds.LEAST_GAIN_CHANGE)


class Rankings:
    def __init__(self) -> None:
        self._passes: dict[object, _Pass | None] = {}
        self.latest: Ranked | None = None
        self.has_failed = False

    def of(self, inputs: JudgeInput, groups: Sequence[Sequence[Exchange]]) -> Ranked | None:
        passes = []
        for group in filter(None, groups):
            key = inputs.hypothesis, tuple(exchange.id for exchange in group)
            if key not in self._passes:
                self._passes[key] = _backward(inputs, group, inputs.noise_rows(group))
            passes.append(self._passes[key])
        self.latest = _ranked(inputs, passes)
        self.has_failed |= not self.latest
        return self.latest


def ranked_for(inputs: JudgeInput, exchanges: Sequence[Exchange], scores: Sequence[Scores]) -> Ranked | None:
    """For other answers to the same contexts, such as those of a simulated precision."""
    return _ranked(inputs, [_backward(inputs, exchanges, scores)])


def _changes(inputs: JudgeInput) -> list[BlockChange]:
    return [change for change in inputs.reference.block_changes if change.kind in _RANKED_KINDS]


def _ranked(inputs: JudgeInput, passes: Sequence[_Pass | None]) -> Ranked | None:
    if not (made := [each for each in passes if each]):
        return None
    slopes = np.concatenate([slopes for slopes, _ in made], axis=2)
    return Ranked(_changes(inputs), ranking(slopes, [each for _, directions in made for each in directions]))


def _backward(inputs: JudgeInput, exchanges: Sequence[Exchange], scores: Sequence[Scores]) -> _Pass | None:
    pairs = [(e, s) for e, s in zip(exchanges, scores, strict=True) if len(s.prompt) + s.count <= LONGEST_RANKED]
    with_logprobs = [(e, s) for e, s in pairs if s.logprobs is not None and inputs.calibration.uses_logprobs]
    if not pairs or not _changes(inputs) or inputs.hypothesis.slot:
        return None
    random = np.random.default_rng(0)
    noise = 0 if with_logprobs else inputs.noise_of(exchanges)
    pairs = list({(s.prompt, *s.output): (e, s) for e, s in with_logprobs or pairs}.values())
    directions = [from_logprobs(s, random) if with_logprobs else from_tokens(s, noise, random) for _, s in pairs]
    if not sum(each.total for each in directions):
        return None
    slopes = inputs.reference.slopes([e for e, _ in pairs], inputs.hypothesis, directions, _changes(inputs))
    return None if slopes is None or not np.isfinite(slopes).all() else (slopes, directions)
