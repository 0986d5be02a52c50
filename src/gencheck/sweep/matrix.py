"""Runs flag combinations, shrinks a failure to the smallest set of flags, and confirms it."""

from dataclasses import dataclass, field

from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import Run
from gencheck.runner.examination import new_run
from gencheck.runner.live import INTERRUPTED
from gencheck.runner.options import Options
from gencheck.sweep.journal import Journal
from gencheck.sweep.specification import Combination, ModelEntry, Specification, read_specification
from gencheck.sweep.trying import Attempt, attempt, blame

_EVERY_ONE_FAILS = (
    "Every combination fails{judged}, so no flag here is the cause. "
    "Next, try other versions with gencheck bisect, another machine or build, and gencheck lint on the model."
)


def run_matrix(path: str, options: Options, listener: Listener) -> Run:
    specification = read_specification(path)
    if not specification.combinations():
        raise GencheckError(f"{path} excludes every combination; remove an exclusion.")
    run = new_run("matrix", options)
    run.culprit, run.model = [], ", ".join(entry.model or entry.baseline or "" for entry in specification.entries)
    journal = Journal(path, specification.model_dump_json() + repr(options))
    try:
        for entry in specification.entries:
            _Matrix(specification, entry, options, listener, journal, run).search()
    except KeyboardInterrupt:
        run.interrupted = f"{INTERRUPTED}; the same command goes on from here."
        run.reason = run.reason or run.interrupted
        return run
    except GencheckError:
        if not run.trials:
            journal.discard()
        raise
    journal.discard()
    if run.verdict != "fail":
        outcomes = [trial.outcome for trial in run.trials]
        passed, stalled = outcomes.count("pass"), outcomes.count("did-not-start")
        run.verdict = "pass" if passed and passed + stalled == len(outcomes) else "inconclusive"
        run.reason = run.reason or f"{passed} of {len(outcomes)} combinations pass" + (
            f", and {stalled} did not start." if stalled else "."
        )
    return run


@dataclass
class _Matrix:
    specification: Specification
    entry: ModelEntry
    options: Options
    listener: Listener
    journal: Journal
    run: Run
    _tried: dict[object, Attempt] = field(default_factory=dict)

    def tried(self, combination: Combination, *, again: bool = False) -> Attempt:
        key = (self.entry.model, self.entry.baseline, self.entry.file, *combination.values(), again)
        if key not in self._tried:
            if not (result := self.journal.get(key)):
                result = attempt(
                    *self.specification.run_of(self.entry, combination, self.options), combination, self.listener
                )
                self.journal.put(key, result)
            self._tried[key] = result
            self.run.trials += [] if again else [result.trial]
        return self._tried[key]

    def search(self) -> None:
        results = [(combination, self.tried(combination)) for combination in self.specification.combinations()]
        failing = [combination for combination, result in results if result.failed]
        if not failing or self.run.verdict == "fail":
            return
        if not any(result.passed for _, result in results):
            judged = "" if len(failing) == len(results) else ", of those that could be judged"
            blame(self.run, self.tried(failing[0]), [], _EVERY_ONE_FAILS.format(judged=judged))
            return
        for smallest in map(self._shrunk, failing):
            if self.tried(smallest, again=True).failed:
                self._blame(smallest)
                return
        self.run.reason = (
            "A combination failed once, but not when it was run again; run it on its own with --depth deep."
        )

    def _shrunk(self, combination: Combination) -> Combination:
        for name in self.specification.changes(combination):
            smaller = combination | {name: self.specification.defaults[name]}
            if self.specification.allows(smaller) and self.tried(smaller).failed:
                return self._shrunk(smaller)
        return combination

    def _blame(self, smallest: Combination) -> None:
        """A fault may also need another flag to stay as it is, so each default is changed once."""
        specification = self.specification
        changes, cures = specification.changes(smallest), {}
        for name in (name for name in specification.axes if name not in changes):
            others = (smallest | {name: value} for value in specification.axes[name][1:])
            if cure := next(
                (other for other in others if specification.allows(other) and self.tried(other).passed), None
            ):
                cures[name] = cure[name]
        words = " and ".join(value or f"no {name} flag" for name, value in changes.items()) or "the defaults"
        unless = (
            ", unless " + " or ".join(value or f"no {name} flag" for name, value in cures.items()) + " is set"
            if cures
            else ""
        )
        culprit = list(changes.values()) or [smallest[name] for name in cures]
        blame(
            self.run,
            self.tried(smallest),
            culprit,
            f"Generation is wrong with {words}{unless}. A second run confirmed it.",
        )
