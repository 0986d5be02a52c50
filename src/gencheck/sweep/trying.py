"""One run of a sweep, and the sweep's own record."""

import time
from dataclasses import dataclass, replace

from pydantic import Field

from gencheck.checks import agreement, drift
from gencheck.checks.table import not_made
from gencheck.engines.launching import log_path
from gencheck.judging.not_checked import too_small_to_see
from gencheck.judging.verdict import COVERAGE
from gencheck.options import Options
from gencheck.records.base import Record
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.coverage import JUDGED, Coverage
from gencheck.records.errors import EngineDidNotStart, EngineError
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import CheckResult, Noise, Run, Trial
from gencheck.runner.live import run_engine


class Attempt(Record):
    trial: Trial
    checks: list[CheckResult] = Field(default_factory=list)
    not_checked: list[str] = Field(default_factory=list)
    noise: Noise | None = None
    sensitivity: dict[str, float] = Field(default_factory=dict)
    next_command: str | None = None
    run: Run | None = None
    """Kept where it failed, or where other set-ups are compared with it."""

    @property
    def failed(self) -> bool:
        return self.trial.outcome == "fail"

    @property
    def passed(self) -> bool:
        return self.trial.outcome == "pass"

    @property
    def is_judged(self) -> bool:
        return self.passed or self.failed

    def shares_a_finding(self, other: "Attempt") -> bool:
        return bool(set(self.trial.findings) & set(other.trial.findings))


@dataclass
class Quiet(Listener):
    """One run's findings would drown the sweep's own progress."""

    listener: Listener
    label: str

    def stage(self, text: str) -> None:
        self.listener.stage(f"{self.label}: {text}")


def attempt(
    target: object,
    options: Options,
    values: dict[str, str],
    listener: Listener,
    follow: str | None = None,
    other: Attempt | None = None,
) -> Attempt:
    """With `follow` (a finding id, or ID:PARAMETER), only that finding makes it a failure.

    `other` is the set-up that it is compared with, if there is no reference.
    """
    started = time.monotonic()
    result = Attempt(trial=Trial(values=values, model=options.model or options.baseline, outcome="inconclusive"))
    trial, log = result.trial, log_path(options.launch_log) if options.launch else None
    try:
        logging = replace(options, launch_log=str(log) if log else None)
        run = run_engine(target, logging, Quiet(listener, trial.label), other=other.run if other else None)
    except EngineError as error:
        trial.outcome = "did-not-start" if isinstance(error, EngineDidNotStart) else "inconclusive"
        trial.note = str(error)
    else:
        _record(result, run, None if follow == drift.NAME and not other else follow)
        if options.no_reference and not other:
            result.run = run
        elif other and (drifted := run.finding(drift.NAME)):
            drifted.summary = drifted.summary.replace(drift.OF_ANOTHER_SETUP, other.trial.label)
    if log and result.passed and not options.launch_log:
        log.unlink()
    elif log and not result.passed and str(log) not in trial.note:
        trial.note = f"{trial.note} Its log is in {log}.".strip()
    trial.seconds = round(time.monotonic() - started, 1)
    listener.note(f"{trial.label}: {trial.outcome.replace('-', ' ')} {', '.join(trial.findings)}".strip())
    return result


def _record(result: Attempt, run: Run, follow: str | None) -> None:
    if run.was_cancelled:
        raise KeyboardInterrupt
    bad = _followed(run, follow) if follow else [finding for finding in run.findings if run.fails_on(finding)]
    run.findings = bad + [finding for finding in run.findings if finding not in bad]
    trial, result.checks, result.run = result.trial, run.checks, run if bad else None
    result.not_checked, result.noise, result.next_command = run.not_checked, run.noise, run.next_command
    result.sensitivity = run.sensitivity
    trial.note = "" if bad else _doubt(run, follow)
    trial.findings = list(dict.fromkeys(finding.id for finding in bad))
    trial.outcome = "fail" if bad else "inconclusive" if trial.note else "pass"


def _followed(run: Run, follow: str) -> list[Finding]:
    wanted, _, parameter = follow.partition(":")
    found = [finding for finding in run.findings if finding.id == wanted and finding.severity != "info"]
    return [finding for finding in found if parameter in ("", finding.params.get("parameter"))]


def _doubt(run: Run, follow: str | None) -> str:
    if run.verdict == "inconclusive" or run.interrupted:
        return run.reason or run.interrupted or ""
    # Another fault may have kept the followed one from being looked for, or from being named.
    if skipped := follow and not_made([follow], run.checks):
        return f"The check {skipped.name} could not be made: {skipped.note}."
    if follow in agreement.CHECK.finds and (other := next(filter(_may_hide_a_cause, run.findings), None)):
        return f"It shows {other.id}, which may hide {follow}."
    return ""


def _may_hide_a_cause(finding: Finding) -> bool:
    return finding.id == "unexplained" or (finding.severity == "error" and CATALOGUE[finding.id].topic == "Text")


def blame(sweep: Run, failure: Attempt, culprit: list[str], reason: str) -> None:
    """The sweep takes its findings from the run that shows them best."""
    assert failure.run
    for name in ("findings", "exchanges", "engine", "launch", "model", "noise", "reference", "checks"):
        setattr(sweep, name, getattr(failure.run, name))
    sweep.verdict, sweep.reason = "fail", reason
    sweep.culprit = culprit


def _not_checked(passed: list[Attempt]) -> list[str]:
    """Each line once, and one bound for all."""
    lines = [line for each in passed for line in each.not_checked if line not in too_small_to_see([each])]
    return [*dict.fromkeys(lines), *too_small_to_see(passed)]


def close(sweep: Run, attempts: list[Attempt]) -> None:
    sweep.trials = [result.trial for result in attempts]
    sweep.coverage = Coverage.of((sweep.command, JUDGED if each.is_judged else each.trial.outcome) for each in attempts)
    passed = [result for result in attempts if result.passed]
    # A run that passes may fail on another finding than the one that is followed.
    checks = sweep.checks or [c for result in passed[:1] for c in result.checks if c.outcome in ("pass", "skipped")]
    own = CheckResult(name=sweep.command, status="skipped", note=sweep.reason, inconclusive=True)
    if sweep.verdict != "inconclusive":
        own.status, own.inconclusive = sweep.verdict, False
    sweep.checks = [own, *(check for check in checks if check.name != COVERAGE)]
    if sweep.verdict == "pass":
        sweep.not_checked = _not_checked(passed)
    elif sweep.verdict == "inconclusive":
        sweep.next_command = next(filter(None, (result.next_command for result in attempts)), None)
    sweep.seconds = {"total": round(sum(trial.seconds for trial in sweep.trials), 1)}
