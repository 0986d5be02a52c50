"""Rotary position embeddings: another base, another scale, or the declared scaling not applied."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gencheck.causes.scan import Scan
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.model.card import ModelCard
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.stats.thresholds import LEAST_SHARE, WORTH_CONFIRMING_NATS

_LONGEST_REFITTED, _SHARE_THAT_STANDS_OUT = 1200, 0.4
_FALLBACK_BASE = 1e4  # What most engines use when they do not read the model's.


@dataclass(frozen=True)
class _Parameter:
    """Searched on a log scale, around the declared value."""

    field: str
    declared: float
    near: float
    """One step that shows which way, if any, the engine differs."""
    far: Sequence[float]
    usual: Sequence[float]
    tolerance: float
    describe: Callable[[float], Cause]

    def assume(self, base: Hypothesis, x: float) -> Hypothesis:
        return base + changed_model(**{self.field: self.declared * math.exp(x)})

    def propose(self, search: SearchRound) -> list[Cause]:
        if not search.can(self.assume(search.current, self.near)):
            return []
        scan = Scan(search, lambda x: self.assume(search.current, x), search.choosing)
        scan.replay([self.near])
        is_plain = not search.has_logprobs or search.is_over_the_limit
        if not is_plain:
            scan.refine(1, self.tolerance)
        if search.is_far_off if is_plain else scan.share > LEAST_SHARE / 2:
            enough = (1.4 if search.has_logprobs else 0.3) * len(search.inputs.choices(search.choosing))
            for x in self.far:  # Likeliest first, and no further once one stands out.
                if scan.gains[scan.best] < enough or scan.share < _SHARE_THAT_STANDS_OUT:
                    scan.replay([x])
        scan.refine(3, self.tolerance)
        return [self._cause(scan, scan.best)] if scan.gains[scan.best] > WORTH_CONFIRMING_NATS else []

    def _cause(self, scan: Scan, x: float) -> Cause:
        curve = sorted((self.declared * math.exp(point), round(gain, 1)) for point, gain in scan.gains.items())
        cause = self.describe(self.declared * math.exp(x))
        return replace(cause, change=self.assume(NO_FAULT, x), curve=curve)

    def _climbed(self, search: SearchRound, start: float) -> float:
        """The first fit was made before the other causes were known, and may be far off."""
        scan = Scan(search, lambda x: self.assume(search.current, x), search.choosing)
        scan.replay([start])
        for step in (8, 4, 2, 1):
            if scan.noise > search.inputs.calibration.warn_at:
                scan.replay([scan.best - step * self.tolerance, scan.best + step * self.tolerance])
                scan.refine(1, self.tolerance / 4)
        return scan.best or start

    def refit(self, search: SearchRound, first: Cause) -> Cause:
        start, earlier = math.log(getattr(first.change.model_change, self.field) / self.declared), first.curve
        start = start if search.current == NO_FAULT else self._climbed(search, start)
        exchanges = (
            search.exchanges if len(search.inputs.choices(search.exchanges)) < _LONGEST_REFITTED else search.choosing
        )
        scan = Scan(search, lambda x: self.assume(search.current, x), exchanges)
        usual = min(
            (math.log(value / self.declared) for value in self.usual), key=lambda x: abs(x - start) + 9 * (x == 0)
        )
        is_near = self.tolerance / 4 < abs(usual - start) < 5 * self.tolerance
        scan.replay([start, usual if is_near else start + math.copysign(4 * self.tolerance, start)])
        scan.refine(2, self.tolerance / 2)
        if search.has_logprobs:
            scan.refine(2, self.tolerance / 50)
        is_usual = scan.gains.get(usual, -math.inf) > scan.gains[scan.best] - 1
        cause = self._cause(scan, usual if is_usual else scan.best or start)
        # The first curve has fewer tokens and more points, so it is scaled to meet this one.
        ratio = max(scan.gains.values()) / max(1.0, *(gain for _, gain in earlier))
        points = {value: round(gain * ratio, 1) for value, gain in earlier} | dict(cause.curve)
        return replace(cause, curve=sorted(points.items()))


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def _base(declared: float) -> _Parameter:
    def describe(value: float) -> Cause:
        summary = f"The engine uses RoPE base {_rounded(value):,.0f}; the model declares {declared:,.0f}."
        return Cause("rope-base", summary, params={"value": _rounded(value), "declared": declared})

    far = [x for x in (math.log(_FALLBACK_BASE / declared), math.log(8), -math.log(40), math.log(60)) if abs(x) > 1]
    usual = (1e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6, 5e6, 1e7)
    return _Parameter("rope_base", declared, -math.log(2), far, usual, 0.04, describe)


def _scaled(value: float) -> Cause:
    summary = f"The engine scales RoPE positions down by {value:.3g}, which the model does not declare."
    return Cause("rope-scale", summary, params={"value": _rounded(value)})


def _with_yarn(value: float) -> Cause:
    summary = f"The engine applies YaRN RoPE scaling by {value:.3g}, which the model does not declare."
    return Cause("rope-scale", summary, params={"value": _rounded(value), "scaling": "yarn"})


_FAR_SCALES = [math.log(scale) for scale in (2, 4, 0.5, 1.4, 8)]
_SCALE = _Parameter("rope_scale", 1.0, math.log(1.1), _FAR_SCALES, (0.25, 0.5, 1.5, 2, 3, 4, 8), 0.015, _scaled)
_YARN = _Parameter("yarn_factor", 1.0, math.log(3), [], (2, 3, 4, 8, 16), 0.05, _with_yarn)


def base(search: SearchRound) -> list[Cause]:
    if not (rope := search.card and search.card.rope):
        return []
    # The scale's first step comes along, so that the two share a pass over the weights.
    steps = [parameter.assume(search.current, parameter.near) for parameter in (_base(rope.base), _SCALE)]
    search.scores(list(filter(search.can, steps)), search.choosing)
    return _base(rope.base).propose(search)


def scale(search: SearchRound) -> list[Cause]:
    return _SCALE.propose(search) if search.card and search.card.rope else []


def yarn(search: SearchRound) -> list[Cause]:
    """Model cards suggest it for long contexts, and engines then apply it to short prompts too."""
    rope = search.card and search.card.rope
    return _YARN.propose(search) if rope and not rope.scaling and search.is_far_off else []


def refit(search: SearchRound, cause: Cause) -> Cause:
    if cause.id == "rope-base":
        return _base(cause.params["declared"]).refit(search, cause)
    return (_YARN if cause.change.model_change.yarn_factor else _SCALE).refit(search, cause)


def scaling_not_applied(card: ModelCard) -> list[Cause]:
    if not (rope := card.rope) or not rope.scaling:
        return []
    summary = f"The engine does not apply the {rope.scaling} RoPE scaling that the model declares."
    params = {"value": 1.0, "declared": rope.factor, "scaling": rope.scaling}
    return [Cause("rope-scale", summary, changed_model(rope_scaling="none"), params)]


def declared_scaling(search: SearchRound) -> list[Cause]:
    if not search.card or not (rope := search.card.rope) or not rope.scaling:
        return []
    causes = scaling_not_applied(search.card)
    if rope.scaling == "longrope":
        summary = "The engine uses LongRoPE's long factors at every length, as engines with a long context rightly may."
        params = {"value": rope.factor, "scaling": rope.scaling}
        causes.append(Cause("rope-scale", summary, changed_model(rope_scaling="long"), params, "info", "settings"))
    return search.best_of(causes)


def likeliest_base(card: ModelCard) -> list[Cause]:
    if not (rope := card.rope):
        return []
    value = _FALLBACK_BASE if rope.base != _FALLBACK_BASE else 1e6
    summary = f"The engine behaves as with a RoPE base near {value:,.0f}; the model declares {rope.base:,.0f}."
    return [Cause("rope-base", summary, changed_model(rope_base=value), {"value": value, "declared": rope.base})]


def likeliest_scale(card: ModelCard) -> list[Cause]:
    summary = "The engine behaves as with RoPE positions scaled down by about 2."
    return [Cause("rope-scale", summary, changed_model(rope_scale=2), {"value": 2})] if card.rope else []
