"""Finds a candidate's parameter with few replays.

Between two replayed values the logits are taken to move in a straight line, which costs nothing to explore. The best
point on those lines is replayed next.
"""

import math
from collections.abc import Callable, Sequence

from gencheck.causes.search_round import SearchRound
from gencheck.records.exchange import Exchange
from gencheck.records.scores import Scores
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats.search import maximise

_WORTH_FOLLOWING = 3.0
_WORTH_A_REPLAY = 1.0


class Scan:
    """Over a parameter x for which 0 is what the model declares."""

    def __init__(
        self,
        search: SearchRound,
        assume: Callable[[float], Hypothesis],
        exchanges: Sequence[Exchange],
        reach: float = 1,
    ) -> None:
        """A line is followed beyond its end for `reach` times its length."""
        self._search, self._assume, self._exchanges, self._reach = search, assume, exchanges, reach
        self._scores = {0.0: search.scores([search.current], exchanges)[0]}
        self.gains = {0.0: 0.0}

    @property
    def best(self) -> float:
        return max(self.gains, key=lambda x: self.gains[x])

    @property
    def share(self) -> float:
        return self._search.between(self._scores[0.0], self._scores[self.best]).share

    @property
    def noise(self) -> float:
        """What remains at the best point."""
        return self._search.between(self._scores[0.0], self._scores[self.best]).after

    def replay(self, points: Sequence[float]) -> None:
        points = [x for x in points if x not in self.gains]
        for x, scores in zip(
            points, self._search.scores([self._assume(x) for x in points], self._exchanges), strict=True
        ):
            self._scores[x], self.gains[x] = scores, self._search.between(self._scores[0.0], scores).gain

    def refine(self, replays: int, tolerance: float, lowest: float = -math.inf) -> None:
        for _ in range(replays):
            gain, x = max(self._predictions(), default=(0.0, 0.0))
            x = max(x, (lowest + self.best) / 2) if x <= lowest else x
            is_new = min(abs(x - known) for known in self.gains) > tolerance
            if gain < max(self.gains[self.best] + _WORTH_A_REPLAY, _WORTH_FOLLOWING) or not is_new:
                return
            self.replay([x])
            if self.gains[self.best] < _WORTH_A_REPLAY:
                return

    def _predictions(self) -> list[tuple[float, float]]:
        best, known = self.best, sorted(self.gains)
        place = known.index(best)
        neighbours = known[max(0, place - 1) : place] + known[place + 1 : place + 2]
        # With a neighbour on one side only, the line is followed beyond the best point too.
        return [self._best_on_the_line(best, other, self._reach * (len(neighbours) == 1)) for other in neighbours]

    def _best_on_the_line(self, start: float, end: float, reach: float) -> tuple[float, float]:
        def gain(warped: float) -> float:
            return self._search.between(self._scores[0.0], self._between(start, end, math.sinh(warped))).gain

        warped, best = maximise(gain, -math.asinh(reach), math.asinh(0.5), grid=5 + 2 * int(math.asinh(reach)), steps=5)
        return best, start + math.sinh(warped) * (end - start)

    def _between(self, start: float, end: float, share: float) -> list[Scores]:
        return [
            a.with_logits(
                a.top_logits + share * (b.logits_of(a.top_ids) - a.top_logits), a.chosen + share * (b.chosen - a.chosen)
            )
            for a, b in zip(self._scores[start], self._scores[end], strict=True)
        ]
