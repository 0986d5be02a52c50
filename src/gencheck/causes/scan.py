"""Finds a candidate's parameter with few replays.

Between two replayed values the logits are taken to move in a straight line, which costs nothing to explore. The best
point on those lines is replayed next.
"""

from collections.abc import Callable, Sequence

from gencheck.causes.search_round import SearchRound, compare
from gencheck.records.exchange import Exchange
from gencheck.records.scores import Scores
from gencheck.scorers.hypothesis import Hypothesis

_WORTH_FOLLOWING = 3.0
_WORTH_A_REPLAY = 1.0


class Scan:
    """Over a parameter x for which 0 is what the model declares."""

    def __init__(
        self, search: SearchRound, assume: Callable[[float], Hypothesis], exchanges: Sequence[Exchange]
    ) -> None:
        self._search, self._assume, self._exchanges = search, assume, exchanges
        self._scores = {0.0: search.scores([search.current], exchanges)[0]}
        self.gains = {0.0: 0.0}

    @property
    def best(self) -> float:
        return max(self.gains, key=lambda x: self.gains[x])

    @property
    def noise(self) -> float:
        """What remains at the best point."""
        return compare(self._scores[0.0], self._scores[self.best]).after

    def replay(self, points: Sequence[float]) -> None:
        points = [x for x in points if x not in self.gains]
        for x, scores in zip(
            points, self._search.scores([self._assume(x) for x in points], self._exchanges), strict=True
        ):
            self._scores[x], self.gains[x] = scores, compare(self._scores[0.0], scores).gain

    def refine(self, replays: int, tolerance: float) -> None:
        for _ in range(replays):
            gain, x = max(self._predictions(), default=(0.0, 0.0))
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
        shares = (0.1, 0.2, 0.35, 0.5) + ((-0.15, -0.3, -0.6, -1.0) if len(neighbours) == 1 else ())
        return [
            (compare(self._scores[0.0], self._between(best, other, share)).gain, best + share * (other - best))
            for other in neighbours
            for share in shares
        ]

    def _between(self, start: float, end: float, share: float) -> list[Scores]:
        return [
            a.with_logits(
                a.top_logits + share * (b.logits_of(a.top_ids) - a.top_logits), a.chosen + share * (b.chosen - a.chosen)
            )
            for a, b in zip(self._scores[start], self._scores[end], strict=True)
        ]
