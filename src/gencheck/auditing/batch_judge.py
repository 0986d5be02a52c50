"""Judges one batch of saved replies. A Ray worker runs the same code as a local audit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gencheck.auditing.infer_settings import infer_settings
from gencheck.checks import own_requests, rollouts
from gencheck.checks.base import Check
from gencheck.checks.table import CHECKS
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import Criteria, judge, with_images_calibrated
from gencheck.judging.tally import Tally
from gencheck.options import Options
from gencheck.readers.image_urls import with_images_fetched
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.scorers.calibration import Calibration
from gencheck.scorers.observations import ImageDiagnosis, Observations
from gencheck.stats.budget import Budget

_CHECKS = [check for check in CHECKS if check.name in ("agreement", "stopping", "text", "sampler")]


def checks_for(exchanges: Sequence[Exchange]) -> list[Check]:
    return [*_CHECKS, *(each.CHECK for each in (own_requests, rollouts) if any(map(each.applies_to, exchanges)))]


class Batch(NamedTuple):
    exchanges: list[Exchange]
    places: list[int]
    """Where each stood in the input."""
    out_of: int
    """The batches share one false-alarm budget."""


class Judged(NamedTuple):
    exchanges: list[Exchange]
    """With what was inferred of their settings."""
    tally: Tally
    images: ImageDiagnosis | None


@dataclass(frozen=True)
class BatchJudge:
    options: Options
    engine: EngineInfo
    loader: ScorerLoader
    criteria: Criteria
    listener: Listener

    def judge(self, batch: Batch, calibration: Calibration) -> Judged:
        return self.judged(batch, replace(self.inputs(batch), _calibration=calibration))

    def inputs(self, batch: Batch) -> Observations:
        for exchange in batch.exchanges if self.options.fetch_images else ():
            exchange.request = with_images_fetched(exchange.request)
        inputs = self.loader.inputs(batch.exchanges, self.engine)
        inputs.reference.forget()
        infer_settings(batch.exchanges, inputs.reference, raw=self.options.raw)
        rollouts.note_raw_logprobs(inputs)
        return inputs

    def judged(self, batch: Batch, inputs: Observations) -> Judged:
        inputs = replace(inputs, exchanges=tuple(batch.exchanges), budget=Budget(batch.out_of))
        in_order = [e for _, e in sorted(zip(batch.places, batch.exchanges, strict=True), key=lambda pair: pair[0])]
        images = with_images_calibrated(inputs.with_exchanges(in_order), self.criteria, self.listener).images
        tally = judge(replace(inputs, images=images), checks_for(batch.exchanges), self.listener)
        return Judged(batch.exchanges, tally, images)
