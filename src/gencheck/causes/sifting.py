"""One backward pass gives each prompt's slope along every dial."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gencheck.causes.cause import Dial, Values
from gencheck.causes.trials import Trials, by_unit
from gencheck.records.scores import Floats
from gencheck.scorers.measuring import noise_of
from gencheck.scorers.replaying import most_telling
from gencheck.stats.budget import Level
from gencheck.stats.leans import Leans, evened_out
from gencheck.stats.likelihood import Likelihood, Observed
from gencheck.stats.thresholds import LEAST_EFFECT, LOGPROBS_THAT_ERR_TOGETHER, NOISE_FLOOR

# The pass keeps the input of every layer, and shares no prefix. So a prompt has to be worth its length.
_LONGEST, _MOST_TOKENS, _MOST_TOKENS_A_ROW, _PLENTY_OF_PROMPTS, _FEWEST_PROMPTS = 1024, 5000, 8, 16, 3
_FURTHEST_STEPS = 100


@dataclass(frozen=True)
class Sifted:
    dials: Sequence[Dial]
    leans: Leans
    noise: float

    @property
    def _least(self) -> float:
        """The least effect, as a share of the noise."""
        return max(LEAST_EFFECT, NOISE_FLOOR / self.noise)

    def leads(self, level: Level, left: Mapping[Dial, float] = {}) -> list[tuple[Dial, Values]]:
        """The dials that stand out, the clearest first, each with the value that its slope points to."""
        shares = self.leans.shares - [left.get(dial, 0) for dial in self.dials]
        deviates, effects = self.leans.deviates, np.sqrt(np.maximum(shares, 0))
        places = [n for n in np.argsort(-deviates) if deviates[n] > level.deviations and effects[n] > self._least / 2]
        return [(self.dials[place], self.start_of(place)) for place in places]

    def start_of(self, place: int) -> Values:
        dial, steps = self.dials[place], np.clip(self.leans.best_steps[place], -_FURTHEST_STEPS, _FURTHEST_STEPS)
        (value,), (declared,) = dial.values_at(dial.point_of(dial.declared) + steps * dial.steps), dial.declared
        return (max(value, declared / 4),)

    def alike(self, dial: Dial) -> dict[Dial, float]:
        """Other dials with the same effect. Each has it when it is turned by this power of the dial's own ratio."""
        steps = self.leans.alike(self.dials.index(dial)) if dial in self.dials else {}
        return {self.dials[n]: s * math.log1p(self.dials[n].step) / math.log1p(dial.step) for n, s in steps.items()}

    def likeness(self, dial: Dial) -> dict[Dial, float]:
        """The share of its effect that each dial can imitate."""
        if dial not in self.dials:
            return {}
        return dict(zip(self.dials, (self.leans.correlations(self.dials.index(dial)) ** 2).tolist(), strict=True))

    def sensitivity(self, level: Level) -> dict[str, float]:
        """For each kind of dial, the change that would be named five times in six, as a share of the declared value."""
        smallest, by_kind = (
            self.leans.smallest_steps(level.deviations + 1, self._least),
            defaultdict(list),
        )
        for dial, steps in zip(self.dials, smallest, strict=True):
            if dial.kind:
                change = steps * dial.steps[0]
                by_kind[dial.kind].append(np.expm1(min(change, 50)) if dial.is_logarithmic else steps * dial.step)
        medians = {kind: float(np.median(changes)) for kind, changes in by_kind.items()}
        return {kind: float(f"{change:.2g}") for kind, change in medians.items() if change < _FURTHEST_STEPS}

    def by_layer(self) -> dict[str, list[float]]:
        """For each part of a layer, the share of the squared noise that a change to it would explain."""
        shares: dict[str, dict[int, float]] = defaultdict(dict)
        for dial, share in zip(self.dials, self.leans.shares, strict=True):
            params = dial.at(*dial.declared).params
            if isinstance(layer := params.get("layer"), int):
                shares[params["part"]][layer] = max(shares[params["part"]].get(layer, 0), round(float(share), 3))
        count = 1 + max((max(each) for each in shares.values()), default=0)
        return {part: [each.get(layer, 0.0) for layer in range(count)] for part, each in shares.items()}


def sift(trials: Trials, dials: Sequence[Dial]) -> Sifted | None:
    """None if there is no backward pass, or too few prompts for a test."""
    steps = {dial: dial.at(*dial.nearby).change for dial in dials if len(dial.declared) == 1}
    steps = {dial: change for dial, change in steps.items() if change.images == trials.current.images}
    scored = [(e, rows) for e in trials.exchanges if (rows := trials.rows[e.id]).length <= _LONGEST]
    cheap = [(exchange, rows) for exchange, rows in scored if rows.length <= _MOST_TOKENS_A_ROW * rows.usable.sum()]
    exchanges = most_telling(cheap if len(cheap) >= _PLENTY_OF_PROMPTS else scored, _MOST_TOKENS)
    exchanges = list({(*trials.rows[e.id].prompt, -1, *trials.rows[e.id].output): e for e in exchanges}.values())
    if not steps or trials.current.slot or len(by_unit(exchanges, np.zeros(len(exchanges)))) < _FEWEST_PROMPTS:
        return None
    trials.prepare([])
    exchanges, observed, (logits,) = trials.table(exchanges)
    likelihood = observed.likelihood(logits)
    ids, weights = observed.for_each_reply(likelihood.gradient, [trials.rows[exchange.id] for exchange in exchanges])
    changes = [change.model_change for change in steps.values()]
    slopes = trials.inputs.reference.slopes(exchanges, trials.current, ids, weights, changes)
    if slopes is None or not np.isfinite(slopes).all():
        return None
    has_effect = np.abs(slopes).sum(axis=0) > 0
    slopes = by_unit(exchanges, slopes[:, has_effect])
    leans = Leans(
        evened_out(slopes) if observed.has_logprobs.all() else slopes,
        _dispersion(observed, likelihood),
        observed.freedom,
    )
    dials = [dial for dial, is_kept in zip(steps, has_effect, strict=True) if is_kept]
    return Sifted(dials, leans, noise_of(trials.inputs, exchanges)) if dials else None


def _dispersion(observed: Observed, likelihood: Likelihood) -> float:
    """Along a random direction it is 1, but for an engine that is more exact than the likelihood's floor."""
    if not observed.has_logprobs.any():
        return 1.0
    shift: Floats = np.random.default_rng(0).normal(size=likelihood.gradient.shape)
    ratio = ((likelihood.gradient * shift).sum(axis=1) ** 2).sum() / (likelihood.whitened(shift) ** 2).sum()
    return LOGPROBS_THAT_ERR_TOGETHER * max(float(ratio), 1e-12)
