"""Finds the first bad version, skipping those that do not start."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from gencheck.checks.table import named
from gencheck.engines.launching import started
from gencheck.options import Options
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import CANCELLED, Run, Trial
from gencheck.sweep.trying import Attempt, attempt, blame, close

_NO_GOOD_VERSION = (
    "There is no good version to start from: {oldest} is the oldest that could be judged, and it is bad. "
    "Next, try older versions, the flags with gencheck matrix, "
    "another machine or build, and gencheck lint on the model."
)


def run_bisection(
    versions: Sequence[str],
    target: str | None,
    setup: str | None,
    follow: str | None,
    options: Options,
    listener: Listener,
) -> Run:
    """`versions` go from old to new."""
    if follow and not options.baseline:
        options = replace(options, only=[*options.only, follow])
    run, bisection = options.new_run("bisect"), _Bisection(versions, target, setup, follow, options, listener)
    run.culprit, run.model = [], run.model or options.baseline
    try:
        while not bisection.concludes(run):
            pass
    except KeyboardInterrupt:
        run.interrupted = run.reason = f"{CANCELLED}; start again with the versions that are still in doubt."
    except GencheckError as error:
        run.reason, error.run = str(error), run if bisection.tried else None
        raise
    finally:
        close(run, [bisection.tried[index] for index in sorted(bisection.tried)])
    return run


def validate(versions: Sequence[str], commands: list[str | None], follow: str | None, options: Options) -> None:
    if len(versions) < 2 or len(set(versions)) < len(versions):
        raise GencheckError("--versions needs two or more different versions, oldest first, such as 1.0,1.1,1.2.")
    if not any("{version}" in command for command in commands if command):
        raise GencheckError("Nothing depends on the version; put {version} in --launch or --setup.")
    if not (options.model or options.baseline or options.no_reference):
        raise GencheckError("There is nothing to judge by; give --model, --baseline or --no-reference.")
    if follow and follow.partition(":")[0] not in CATALOGUE:
        raise GencheckError(f"There is no finding {follow}; gencheck explain lists them.")
    if follow and any(named([follow])) and all(c.depth != "quick" for c in named([follow])) and options.baseline:
        raise GencheckError(f"A baseline cannot show {follow}; give --model instead.")


@dataclass
class _Bisection:
    versions: Sequence[str]
    target: str | None
    setup: str | None
    follow: str | None
    options: Options
    listener: Listener
    tried: dict[int, Attempt] = field(default_factory=dict)
    first_good: Attempt | None = None
    """With no reference, the others are compared with it."""

    def concludes(self, run: Run) -> bool:
        """False if the version that it would name does not fail again. That one is then left out."""
        versions, last = self.versions, len(self.versions) - 1
        if self.options.no_reference and not self.first_good:
            self.first_good = next((each for index in range(last) if (each := self.result(index)).passed), None)
        newest = self._first_judged(range(last, -1, -1))
        if newest is None:
            run.reason = "No version could be judged; see why below."
        elif self.result(newest).passed:
            run.verdict = "pass" if newest == last else "inconclusive"
            run.reason = (
                f"The newest version that could be judged, {versions[newest]}, is good, so no older one was tried."
            )
        elif (oldest := self._oldest_worth_starting_from(newest)) is None or self.result(oldest).failed:
            if oldest is None and not self._fails_again(newest):
                return False
            first_bad = min(index for index, result in self.tried.items() if result.failed)
            blame(run, self.result(newest), [], _NO_GOOD_VERSION.format(oldest=versions[first_bad]))
        else:
            good, bad = self._narrowed(oldest, newest)
            if not self._fails_again(bad):
                return False
            blame(run, self.result(bad), [versions[bad]], self._reason(good, bad, newest))
        return True

    def _oldest_worth_starting_from(self, newest: int) -> int | None:
        """An old version with quite another fault says nothing of those after it."""
        tried = ((index, self.result(index)) for index in range(newest))
        return next((i for i, result in tried if result.passed or result.shares_a_finding(self.result(newest))), None)

    def _narrowed(self, good: int, bad: int) -> tuple[int, int]:
        middle = self._first_judged(sorted(range(good + 1, bad), key=lambda index: abs(2 * index - good - bad)))
        if middle is None:
            return good, bad
        return self._narrowed(middle, bad) if self.result(middle).passed else self._narrowed(good, middle)

    def _reason(self, good: int, bad: int, newest: int) -> str:
        versions = self.versions
        reason = f"The first bad version is {versions[bad]}; {versions[good]} is good."
        if self.first_good and self.result(bad).trial.findings == ["drift"]:
            reason = f"The first version that differs from {self.first_good.trial.label} is {versions[bad]}."
        if bad > good + 1:
            reason += f" {', '.join(versions[good + 1 : bad])} could not be judged, and may be bad too."
        if not self.result(bad).shares_a_finding(self.result(newest)):
            other = self.result(newest).trial.findings[0]
            reason += f" {versions[newest]} has another fault; follow that one with --finding {other}."
        return reason

    def _first_judged(self, order: Iterable[int]) -> int | None:
        return next((index for index in order if self.result(index).is_judged), None)

    def _fails_again(self, index: int) -> bool:
        if not (failed := self._try(self.versions[index]).failed):
            trial = self.tried[index].trial
            trial.note = f"It failed once ({', '.join(trial.findings)}), but not when it was run again."
            trial.outcome, trial.findings = "inconclusive", []
        return failed

    def result(self, index: int) -> Attempt:
        if index not in self.tried:
            self.tried[index] = self._try(self.versions[index])
        return self.tried[index]

    def _try(self, version: str) -> Attempt:
        def filled(text: str | None) -> str | None:
            return text and text.replace("{version}", version)

        values = {"version": version}
        self.listener.stage(f"Setting {version} up")
        if self.setup and (problem := _failure_of(filled(self.setup) or "")):
            return Attempt(trial=Trial(values=values, outcome="did-not-start", note=f"Its set-up failed ({problem})."))
        changes = {name: filled(getattr(self.options, name)) for name in ("launch", "launch_log", "python")}
        options = replace(self.options, **changes)  # type: ignore[arg-type]
        return attempt(filled(self.target), options, values, self.listener, self.follow, self.first_good)


def _failure_of(command: str) -> str | None:
    with started(command) as wait:
        return wait()
