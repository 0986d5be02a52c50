"""Rotary position embeddings: another base, another scale, or the declared scaling not applied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gencheck.diagnosis.scan import Scan
from gencheck.diagnosis.trial import Cause, Trial
from gencheck.scorers.assumption import DECLARED, Assumption

_WORTH_CONFIRMING = 2.0
_LONGEST_REFITTED = 1200
_NEAR_SCALE = math.log(1.1)


@dataclass(frozen=True)
class _Parameter:
    """Searched on a log scale, around the declared value."""

    field: str
    declared: float
    near: float
    """One step that shows which way, if any, the engine leans."""
    far: Sequence[float]
    usual: Sequence[float]
    tolerance: float
    describe: Callable[[float], Cause]

    def assume(self, base: Assumption, x: float) -> Assumption:
        return base.altering(**{self.field: self.declared * math.exp(x)})

    def search(self, trial: Trial) -> list[Cause]:
        if not trial.can(self.assume(trial.current, self.near)):
            return []
        scan = Scan(trial, lambda x: self.assume(trial.current, x), trial.choosing)
        scan.replay([self.near])
        if trial.is_blatant:
            for x in self.far:  # Likeliest first, and no further once one stands out.
                if scan.gains[scan.best] < 0.3 * len(trial.evidence.choices(trial.choosing)):
                    scan.replay([x])
        scan.refine(3, self.tolerance)
        return [self._cause(scan, scan.best)] if scan.gains[scan.best] > _WORTH_CONFIRMING else []

    def _cause(self, scan: Scan, x: float) -> Cause:
        curve = sorted((self.declared * math.exp(point), round(gain, 1)) for point, gain in scan.gains.items())
        cause = self.describe(self.declared * math.exp(x))
        return replace(
            cause, assume=lambda base: self.assume(base, x), curve=curve, refit=lambda t: self._refit(t, x, curve)
        )

    def _climbed(self, trial: Trial, start: float) -> float:
        """The first fit was made before the other causes were known, and may be far off."""
        scan = Scan(trial, lambda x: self.assume(trial.current, x), trial.choosing)
        scan.replay([start])
        for step in (8, 4, 2, 1):
            if scan.noise > trial.evidence.allowance.limit:
                scan.replay([scan.best - step * self.tolerance, scan.best + step * self.tolerance])
                scan.refine(1, self.tolerance / 4)
        return scan.best or start

    def _refit(self, trial: Trial, start: float, earlier: list[tuple[float, float]]) -> Cause:
        start = start if trial.current == DECLARED else self._climbed(trial, start)
        exchanges = (
            trial.exchanges if len(trial.evidence.choices(trial.exchanges)) < _LONGEST_REFITTED else trial.choosing
        )
        scan = Scan(trial, lambda x: self.assume(trial.current, x), exchanges)
        usual = min(
            (math.log(value / self.declared) for value in self.usual), key=lambda x: abs(x - start) + 9 * (x == 0)
        )
        is_near = self.tolerance / 4 < abs(usual - start) < 5 * self.tolerance
        scan.replay([start, usual if is_near else start + math.copysign(4 * self.tolerance, start)])
        scan.refine(2, self.tolerance / 2)
        is_usual = scan.gains.get(usual, -math.inf) > scan.gains[scan.best] - 1
        cause = self._cause(scan, usual if is_usual else scan.best or start)
        # The first curve has fewer tokens and more points, so it is scaled to meet this one.
        ratio = max(scan.gains.values()) / max(1.0, *(gain for _, gain in earlier))
        points = {value: round(gain * ratio, 1) for value, gain in earlier} | dict(cause.curve)
        return replace(cause, curve=sorted(points.items()))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def base(trial: Trial) -> list[Cause]:
    rope = trial.card and trial.card.rope
    if not rope:
        return []

    def describe(value: float) -> Cause:
        summary = f"The engine uses RoPE base {_rounded(value):,.0f}; the model declares {rope.base:,.0f}."
        return Cause("rope-base", summary, lambda base: base, {"value": _rounded(value), "declared": rope.base})

    # 10,000 is what most engines fall back on.
    far = [x for x in (math.log(1e4 / rope.base), math.log(8), -math.log(40), math.log(60)) if abs(x) > 1]
    usual = (1e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 5e6, 1e7)
    parameter = _Parameter("rope_base", rope.base, -math.log(2), far, usual, 0.04, describe)
    # The scale's first step comes along, so that the two share a pass over the weights.
    steps = [parameter.assume(trial.current, parameter.near), trial.current.altering(rope_scale=math.exp(_NEAR_SCALE))]
    trial.scores(list(filter(trial.can, steps)), trial.choosing)
    return parameter.search(trial)


def scale(trial: Trial) -> list[Cause]:
    if not (trial.card and trial.card.rope):
        return []

    def describe(value: float) -> Cause:
        summary = f"The engine scales RoPE positions down by {value:.3g}, which the model does not declare."
        return Cause("rope-scale", summary, lambda base: base, {"value": _rounded(value)})

    far = [math.log(2), math.log(4), math.log(0.5), math.log(1.4), math.log(8)]
    usual = (0.25, 0.5, 1.5, 2, 3, 4, 8)
    return _Parameter("rope_scale", 1.0, _NEAR_SCALE, far, usual, 0.015, describe).search(trial)


def yarn(trial: Trial) -> list[Cause]:
    """Model cards suggest it for long contexts, and engines then apply it to short prompts too."""
    rope = trial.card and trial.card.rope
    if not rope or rope.scaling or not trial.is_blatant:
        return []

    def describe(value: float) -> Cause:
        summary = f"The engine applies YaRN RoPE scaling by {value:.3g}, which the model does not declare."
        return Cause("rope-scale", summary, lambda base: base, {"value": _rounded(value), "scaling": "yarn"})

    return _Parameter("yarn_factor", 1.0, math.log(3), [], (2, 3, 4, 8, 16), 0.05, describe).search(trial)


def declared_scaling(trial: Trial) -> list[Cause]:
    rope = trial.card and trial.card.rope
    if not rope or not rope.scaling:
        return []
    causes = [
        Cause(
            "rope-scale",
            f"The engine does not apply the {rope.scaling} RoPE scaling that the model declares.",
            lambda base: base.altering(rope_scaling="none"),
            {"value": 1.0, "declared": rope.factor, "scaling": rope.scaling},
        )
    ]
    if rope.scaling == "longrope":
        summary = "The engine uses LongRoPE's long factors at every length, as engines with a long context rightly may."
        params = {"value": rope.factor, "scaling": rope.scaling}
        causes.append(
            Cause("rope-scale", summary, lambda a: a.altering(rope_scaling="long"), params, "info", "settings")
        )
    return trial.best_of(causes)
