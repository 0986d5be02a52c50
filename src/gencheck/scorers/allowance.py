"""How much noise a healthy engine may show: computed for this model, on these contexts."""

import math
from collections.abc import Sequence
from functools import cached_property

from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision
from gencheck.scorers.base import Scorer

COARSEST_USUAL = "4"
BEYOND_THE_LADDER = "worse than 3-bit"

# Engines round in more ways than one. Coarse weights swamp those differences; fine ones do not.
_ROOM = {"2": 1.35, "3": 1.35, "4": 1.35, "32": 2.6, "fp16": 2.6, "bf16": 2.6}
_USUAL_ROOM = 1.8
_FLOOR = 0.01
# Only for showing precisions that were not simulated: noise relative to 8-bit weights.
_RELATIVE = {"32": 0.015, "fp16": 0.055, "bf16": 0.45, "8": 1.0, "6": 2.3, "5": 4.0, "4": 6.8, "3": 12.0}

# Where there are no weights to simulate with: half as much again as SmolLM2-135M shows.
UNSIMULATED_NOISE = {name: 0.14 * ratio for name, ratio in (_RELATIVE | {"fp8": 5, "7": 1.5, "2": 20}).items()}


class Allowance:
    def __init__(
        self, scorer: Scorer, exchanges: Sequence[Exchange], promised: Precision | None, inferred: Precision | None
    ) -> None:
        self._scorer, self._exchanges = scorer, exchanges
        self._expected: dict[str, float] = {}
        self.is_promised = promised is not None
        self.is_known = bool(promised or inferred or scorer.uses_engines_weights)
        self.precision: str = promised or inferred or COARSEST_USUAL
        if scorer.uses_engines_weights and not promised:
            self.precision = "own"

    def expected(self, precision: str) -> float:
        if precision not in self._expected:
            simulated = "8" if precision == "own" else precision  # That covers activations and 16-bit arithmetic.
            self._expected[precision] = self._scorer.expected_noise(simulated, self._exchanges)
        return self._expected[precision]

    @cached_property
    def _own_noise(self) -> float:
        return self._scorer.own_noise(self._exchanges)

    def _limit_for(self, precision: str) -> float:
        return _ROOM.get(precision, _USUAL_ROOM) * math.hypot(self.expected(precision), self._own_noise) + _FLOOR

    @property
    def limit(self) -> float:
        return self._limit_for(self.precision)

    @property
    def four_bit_limit(self) -> float:
        return self._limit_for(COARSEST_USUAL)

    @property
    def outer_limit(self) -> float:
        """Beyond this it is an error. Without a promise, a quantised cache may add noise up to 4-bit's."""
        return self.limit if self.is_promised else max(self.limit, self.four_bit_limit)

    def ladder(self) -> dict[str, float]:
        """Expected noise at several precisions: simulated where that was needed, else scaled from the nearest."""
        known = {("8" if name == "own" else name): value for name, value in self._expected.items()}
        anchors = [name for name in known if name in _RELATIVE] or ["8"]
        known.setdefault(anchors[0], self.expected(anchors[0]))

        def scaled(name: str) -> float:
            nearest = min(anchors, key=lambda anchor: abs(math.log(_RELATIVE[anchor] / _RELATIVE[name])))
            return known[nearest] * _RELATIVE[name] / _RELATIVE[nearest]

        return {name: scaled(name) for name in _RELATIVE} | known

    def looks_like(self, scale: float) -> str:
        ladder = self.ladder()
        if scale > 1.3 * max(ladder.values()):
            return BEYOND_THE_LADDER
        # Where two are about as near, the one that the engine claims is the likelier.
        distance = {name: abs(math.log(max(scale, 1e-4) / max(value, 1e-4))) for name, value in ladder.items()}
        return min(distance, key=lambda name: distance[name] - 0.3 * (name == self.precision))
