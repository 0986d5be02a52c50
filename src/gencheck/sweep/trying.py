"""One run of a sweep, and the sweep's own record."""

import time
from dataclasses import dataclass

from gencheck.checks.table import not_made
from gencheck.records.base import Record
from gencheck.records.errors import EngineDidNotStart, EngineLost
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import Run, Trial
from gencheck.runner.live import INTERRUPTED, run_engine
from gencheck.runner.options import Options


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
    run = None
    try:
        run = run_engine(target, options, _Quiet(listener, label))
    except EngineDidNotStart as error:
        trial.note = f"{label}: {error}"
    except EngineLost as error:
        trial.outcome, trial.note = "inconclusive", f"{label}: {error}"
    if run:
        if (run.interrupted or "").startswith(INTERRUPTED):
            raise KeyboardInterrupt
        bad = _followed(run, follow) if follow else [finding for finding in run.findings if run.fails_on(finding)]
        run.findings = bad + [finding for finding in run.findings if finding not in bad]
        doubt = "" if bad else _doubt(run, follow)
        trial.findings = list(dict.fromkeys(finding.id for finding in bad))
        trial.outcome = "fail" if bad else "inconclusive" if doubt else "pass"
        trial.note = doubt and f"{label}: {doubt}"
    trial.seconds = round(time.monotonic() - started, 1)
    listener.note(f"{label}: {trial.outcome.replace('-', ' ')} {', '.join(trial.findings)}".strip())
    return Attempt(trial=trial, run=run if trial.outcome == "fail" else None)


def _followed(run: Run, follow: str) -> list[Finding]:
    wanted, _, parameter = follow.partition(":")
    found = [finding for finding in run.findings if finding.id == wanted and finding.severity != "info"]
    return [finding for finding in found if parameter in ("", finding.params.get("parameter"))]


def _doubt(run: Run, follow: str | None) -> str:
    if run.verdict == "inconclusive" or run.interrupted:
        return run.reason or run.interrupted or ""
    # Another fault may have kept the followed one from being looked for.
    skipped = not_made([follow], run.checks) if follow else None
    return f"The check {skipped.name} could not be made: {skipped.note}." if skipped else ""


def blame(sweep: Run, failure: Attempt, culprit: list[str], reason: str) -> None:
    """The sweep takes its findings from the run that shows them best."""
    assert failure.run
    for name in ("findings", "exchanges", "engine", "noise", "reference"):
        setattr(sweep, name, getattr(failure.run, name))
    sweep.verdict, sweep.culprit, sweep.reason = "fail", culprit, reason
