"""What is added to the findings once they are listed. None of it changes the verdict."""

from collections.abc import Sequence

from gencheck.followup import fixes, reproduction, sample_reference
from gencheck.judging.annotation import annotate
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.scorers.observations import Observations


def follow_up(findings: Sequence[Finding], inputs: Observations, deadline: float, listener: Listener) -> None:
    fixes.attach_trials(inputs, findings)
    sample_reference.study(inputs, findings, deadline, listener)
    reproduction.attach(findings, inputs)
    annotate(findings, inputs)
