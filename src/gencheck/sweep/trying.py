"""One run of a sweep, and the sweep's own record."""

import time
from dataclasses import dataclass

from gencheck.records.base import Record
from gencheck.records.errors import EngineDidNotStart, EngineLost
from gencheck.records.events import Listener
from gencheck.records.run import Run, Trial
from gencheck.runner.live import run_engine
from gencheck.runner.options import Options

INTERRUPTED = "The run was interrupted"


class Attempt(Record):
    trial: Trial
    run: Run | None = None
    """Kept where it failed."""

    @property
    def failed(self) -> bool:
        return self.trial.outcome == "fail"

    @property
    def passed(self) -> bool:
        return self.trial.outcome == "pass"


@dataclass
class _Quiet(Listener):
    """One run's findings would drown the sweep's own progress."""

    listener: Listener
    label: str

    def stage(self, text: str) -> None:
        self.listener.stage(f"{self.label}: {text}")


def attempt(
    target: object, options: Options, values: dict[str, str], listener: Listener, follow: str | None = None
) -> Attempt:
    """With `follow` (a finding id, or ID:PARAMETER), only that finding makes it a failure."""
    label, started = " ".join(filter(None, values.values())) or "the defaults", time.monotonic()
    trial = Trial(values=values, model=options.model or options.baseline, outcome="did-not-start")
    try:
        run = run_engine(target, options, _Quiet(listener, label))
    except (EngineDidNotStart, EngineLost) as error:
        run, trial.note = None, f"{label}: {error}"
    if run:
        if (run.interrupted or "").startswith(INTERRUPTED):
            raise KeyboardInterrupt
        bad = [finding for finding in run.findings if run.fails_on(finding)]
        if follow:
            wanted, _, parameter = follow.partition(":")
            bad = [
                f
                for f in run.findings
                if f.id == wanted and f.severity != "info" and parameter in ("", f.params.get("parameter"))
            ]
            run.findings = bad + [finding for finding in run.findings if finding not in bad]
        trial.findings = list(dict.fromkeys(finding.id for finding in bad))
        trial.outcome = (
            "fail" if bad else "inconclusive" if run.verdict == "inconclusive" or run.interrupted else "pass"
        )
        trial.note = f"{label}: {run.reason or run.interrupted}" if trial.outcome == "inconclusive" else ""
    trial.seconds = round(time.monotonic() - started, 1)
    listener.note(f"{label}: {trial.outcome.replace('-', ' ')} {', '.join(trial.findings)}".strip())
    return Attempt(trial=trial, run=run if trial.outcome == "fail" else None)


def blame(sweep: Run, failure: Attempt, culprit: list[str], reason: str) -> None:
    """The sweep takes its findings from the run that shows them best."""
    assert failure.run
    for name in ("findings", "exchanges", "engine", "noise", "reference"):
        setattr(sweep, name, getattr(failure.run, name))
    sweep.verdict, sweep.culprit, sweep.reason = "fail", culprit, reason
