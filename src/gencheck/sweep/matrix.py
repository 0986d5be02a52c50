"""Runs a matrix for each of its models, remembers what was tried, and reaches the verdict."""

import math
from collections import Counter
from functools import partial

from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import CANCELLED, Run
from gencheck.stats.thresholds import LEAST_JUDGED_IN_A_GROUP
from gencheck.sweep.flag_search import FlagSearch
from gencheck.sweep.journal import Journal, key_of
from gencheck.sweep.specification import Combination, ModelEntry, Specification
from gencheck.sweep.trying import Attempt, attempt, blame, close

_WITHOUT_A_RESULT = {"did-not-start": "did not start", "inconclusive": "started but could not be judged"}


def run_matrix(specification: Specification, path: str, options: Options, listener: Listener) -> Run:
    planned = specification.combinations()
    if not planned:
        raise GencheckError(f"{path} excludes every combination; remove an exclusion.")
    if specification.depth != "quick" and any(entry.baseline for entry in specification.entries):
        listener.note("A baseline covers the quick checks only; for the others, give model instead.")
    run, attempts = options.new_run("matrix"), _Attempts(specification, options, listener, Journal(path))
    run.culprit, run.model = [], ", ".join(entry.name for entry in specification.entries) or None
    run.no_reference = specification.no_reference
    run.strict = run.strict or specification.strict
    try:
        for entry in specification.entries:
            search = FlagSearch(specification, partial(attempts.of, entry))
            search.cover(planned)
            if run.verdict != "fail" and (found := search.outcome()):
                run.reason = f"{entry.name}: " * (len(specification.entries) > 1) + found.reason
                if found.failure:
                    blame(run, found.failure, found.culprit, run.reason)
    except KeyboardInterrupt:
        run.interrupted = f"{CANCELLED}; the same command goes on from here."
        run.reason = run.reason or run.interrupted
    except GencheckError as error:
        run.reason, error.run = run.reason or str(error), run if attempts.listed else None
        raise
    else:
        attempts.journal.discard()
        if not run.reason:
            _conclude_without_a_failure(run, attempts.listed, specification)
    finally:
        close(run, attempts.listed)
        attempts.journal.discard_if_empty()
    return run


def _conclude_without_a_failure(run: Run, attempts: list[Attempt], specification: Specification) -> None:
    """An engine may rightly refuse some combinations of flags, but not most of them."""
    counts, tried = Counter[str](result.trial.outcome for result in attempts), len(attempts)
    is_enough = counts["pass"] >= LEAST_JUDGED_IN_A_GROUP * tried
    run.verdict = "pass" if is_enough and not counts["inconclusive"] else "inconclusive"
    rest = [f"{counts[name]} {words}" for name, words in _WITHOUT_A_RESULT.items() if counts[name]]
    run.reason = "; ".join([f"{counts['pass']} of {tried} combinations pass", *rest]) + "."
    if specification.is_covered_in_part:
        possible = math.prod(map(len, specification.axes.values()))
        run.reason += f" They were chosen from {possible:,} to combine any {specification.strength} axes in every way."


class _Attempts:
    def __init__(self, specification: Specification, options: Options, listener: Listener, journal: Journal) -> None:
        self.specification, self.options, self.listener, self.journal = specification, options, listener, journal
        self.listed: list[Attempt] = []
        """Each combination once, in the order tried."""
        self._known: dict[object, Attempt] = {}
        self._has_resumed = False

    def of(self, entry: ModelEntry, combination: Combination, is_repeat: bool) -> Attempt:
        key = (entry.model, entry.baseline, entry.file, *combination.values(), is_repeat)
        if key not in self._known:
            self._known[key] = result = self._recalled_or_run(entry, combination, is_repeat)
            result.trial.model = entry.name
            self.listed += [] if is_repeat else [result]
        return self._known[key]

    def _recalled_or_run(self, entry: ModelEntry, combination: Combination, is_repeat: bool) -> Attempt:
        target, options = self.specification.run_of(entry, combination, self.options)
        if result := self.journal.get(key := key_of(target, options, is_repeat)):
            if not self._has_resumed:
                self.listener.note(f"Going on from an earlier run; delete {self.journal.folder} to start afresh.")
            self._has_resumed = True
            return result
        others = (each for each in self.listed if each.passed and each.run and each.trial.model == entry.name)
        result = attempt(target, options, combination, self.listener, other=next(others, None))
        if result.is_judged:
            self.journal.put(key, result)
        return result
