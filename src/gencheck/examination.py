"""From replies to a verdict. A live run, an audit and a watch differ only in where the replies come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks.base import Check, Judgement
from gencheck.followup.fixes import with_penalty_settled
from gencheck.followup.steps import follow_up
from gencheck.judging.clock import TimeIsUp
from gencheck.judging.pipeline import (
    Criteria,
    calibrate,
    conclude,
    judge,
    list_findings,
    tally_of_causes,
    with_images_calibrated,
)
from gencheck.judging.tally import Tally
from gencheck.records.events import Listener
from gencheck.records.run import CANCELLED, OUT_OF_TIME, Run
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import ROUNDS_OF_PROBES


class Source(ABC):
    """Of replies."""

    can_ask_for_more = False

    def __init__(self, run: Run, checks: Sequence[Check], criteria: Criteria, listener: Listener) -> None:
        self.run, self.checks, self.criteria, self.listener = run, checks, criteria, listener

    @abstractmethod
    def inputs(self) -> Observations:
        """The replies on which the noise is measured and its causes are looked for."""

    @property
    def weights(self) -> Mapping[str, Judgement]:
        return {}

    def ask_for_more(self, diagnosis: Diagnosis) -> bool:
        return False

    def settled(self, diagnosis: Diagnosis) -> Diagnosis:
        return with_penalty_settled(diagnosis, diagnosis.inputs.exchanges)

    def judged(self, diagnosis: Diagnosis, of_causes: Tally) -> tuple[Observations, Tally]:
        inputs = with_images_calibrated(diagnosis.inputs, self.criteria, self.listener)
        return inputs, judge(inputs, self.checks, self.listener) + of_causes

    def reproduce(self, inputs: Observations) -> None:  # noqa: B027 - only a live engine can
        """Sees whether the findings show again."""


def examine(source: Source) -> Run:
    run, criteria, listener, diagnosis = source.run, source.criteria, source.listener, None
    for number in range(1, 1 + ROUNDS_OF_PROBES):
        is_last = number == ROUNDS_OF_PROBES or not source.can_ask_for_more
        diagnosis = calibrate(source.inputs(), criteria, listener, diagnosis, is_last_round=is_last)
        if is_last or not source.ask_for_more(diagnosis):
            break
    assert diagnosis
    diagnosis = source.settled(diagnosis)
    inputs, tally = source.judged(diagnosis, tally_of_causes(diagnosis, source.weights))
    run.reference = inputs.scorer.description if inputs.scorer and inputs.knows_the_model else None
    run.miniature = inputs.card.miniature if inputs.card else None
    list_findings(run, tally)
    try:
        with criteria.clock.running() as deadline:
            follow_up(run.findings, inputs, deadline, listener)
        source.reproduce(inputs)
    except TimeIsUp:  # Everything is judged by now.
        run.interrupted = f"{OUT_OF_TIME} while the findings were followed up."
    except KeyboardInterrupt:
        run.interrupted = f"{CANCELLED}."
    return conclude(run, tally, criteria)
