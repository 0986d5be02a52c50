"""Replays a sample of the traffic, and scores each reply at the sampling settings of its own request."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from gencheck.auditing.infer_settings import infer_settings
from gencheck.checks.end_token import stop_problem
from gencheck.judging import ledger
from gencheck.judging.loading import ScorerLoader
from gencheck.records.coverage import JUDGED
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange
from gencheck.records.precision import Precision
from gencheck.records.scores import Scores
from gencheck.scorers.base import assumed_temperature
from gencheck.scorers.measuring import calibrated
from gencheck.scorers.observations import Observations
from gencheck.stats import alarms, thresholds
from gencheck.stats.excess import excess
from gencheck.stats.mismatch import mismatch_of
from gencheck.stats.noise import Choices
from gencheck.watch.traffic import MOST_KEPT, MOST_KEPT_BYTES, Scored, Seen

_SPARE_HEAT = 1.05
_USUAL_IMAGE_NOISE = 0.15
_TOKENS_FOR_THE_LIMIT, _REPLIES_FOR_THE_LIMIT = 300, 32


class Sample:
    """A uniform sample of the replies that have come since it was last taken: all of them, if the replay keeps up."""

    def __init__(self) -> None:
        self._kept: list[Seen] = []
        self._offered = self._size = 0
        self._random = Random(0)

    def __len__(self) -> int:
        return len(self._kept)

    def offer(self, seen: Seen) -> bool:
        """False if it, or another in its place, is left out."""
        self._offered += 1
        if self._offered == len(self._kept) + 1 <= MOST_KEPT and self._size < MOST_KEPT_BYTES:
            self._kept.append(seen)
            self._size += seen.size
            return True
        place = self._random.randrange(self._offered)
        if place < len(self._kept) and (size := self._size + seen.size - self._kept[place].size) < 2 * MOST_KEPT_BYTES:
            self._kept[place], self._size = seen, size
        return False

    def take(self) -> list[Seen]:
        kept, self._kept, self._offered, self._size = self._kept, [], 0, 0
        return sorted(kept, key=lambda seen: seen.number)


class Replays:
    def __init__(self, loader: ScorerLoader, promised: Precision | None, *, raw: bool) -> None:
        self._loader, self._promised, self._raw = loader, promised, raw
        self._for_the_limit: list[Exchange] | None = []
        """None once they were enough."""
        self.inputs: Observations | None = None
        """With the noise limits, simulated on the first replies. Nothing in them is learnt from the engine."""
        self.allows_for_a_cache = False
        self.tokens = 0

    def of(self, traffic: Sequence[Seen], engine: EngineInfo) -> tuple[list[Scored], list[str]]:
        """The scores of those that can be replayed, and the ledger's outcome for each."""
        exchanges = [seen.exchange for seen in traffic]
        plain = self._loader.inputs(exchanges, engine)
        plain.reference.forget()
        infer_settings(exchanges, plain.reference, raw=self._raw)
        for exchange in exchanges:  # A few replies are too few to tell.
            exchange.notes.pop("seems_greedy", None)
        outcomes = [outcome for _, outcome in ledger.entries(exchanges, plain.reference)]
        judged = [seen for seen, outcome in zip(traffic, outcomes, strict=True) if outcome == JUDGED]
        if not judged:
            return [], outcomes
        inputs = self._calibrated(plain.with_exchanges([seen.exchange for seen in judged]))
        scores = {e.id: self._score(side, e, s) for side in inputs.sides for e, s in side.scored(side.main_replies)}
        return [Scored(seen, scores[seen.exchange.id]) for seen in judged if seen.exchange.id in scores], outcomes

    def start_afresh(self) -> None:
        self.inputs, self._for_the_limit, self.allows_for_a_cache = None, [], False

    def allow_for(self, found: Observations) -> bool:
        """For causes that are only warnings. False if they were allowed for already."""
        assert self.inputs
        before = [side.hypothesis for side in self.inputs.sides]
        self.inputs = replace(
            self.inputs.knowing(hypothesis=found.hypothesis), images=found.images or self.inputs.images
        )
        return before != [side.hypothesis for side in self.inputs.sides]

    def _calibrated(self, plain: Observations) -> Observations:
        if self._for_the_limit is not None:
            self._for_the_limit = known = [*self._for_the_limit, *plain.exchanges]
            inputs = plain.with_exchanges(known)
            side = inputs if inputs.main_replies else inputs.on_images
            limits = calibrated(side, self._promised).calibration
            # What the engine shows may be the fault, so stopping is judged by the limit alone.
            self.inputs = replace(plain, exchanges=(), _calibration=replace(limits, noise=limits.warn_at))
            tokens = sum(scores.count for _, scores in side.scored(side.main_replies))
            if len(known) >= _REPLIES_FOR_THE_LIMIT or tokens >= _TOKENS_FOR_THE_LIMIT:
                self._for_the_limit = None
        assert self.inputs
        return self.inputs.with_exchanges(plain.exchanges)

    def _score(self, inputs: Observations, exchange: Exchange, scores: Scores) -> float:
        calibration, rows = inputs.calibration, inputs.rows_to_judge(scores)
        limit = calibration.fail_at if self.allows_for_a_cache else calibration.warn_at
        limit = math.hypot(limit, _USUAL_IMAGE_NOISE * bool(exchange.request.images))
        self.tokens += scores.count
        problem = stop_problem(inputs, exchange, scores)
        if problem and problem.chance <= thresholds.SUREST_REPLY:
            return 1.0
        if len(mismatch_of([rows])) and excess([rows], limit).is_over(inputs.budget.level("noise", tests=1)):
            return 1.0
        if not exchange.greedy and rows.tail_logits is None:  # Among the top tokens alone, the odds are still exact.
            rows = rows.only(rows.chosen >= rows.top_logits[:, : Choices.of([rows]).rivals.shape[1]].min(axis=1))
        heat = _SPARE_HEAT * math.hypot(assumed_temperature(exchange), limit)
        return alarms.score_of(Choices.of([rows]), heat, is_greedy=exchange.greedy)
