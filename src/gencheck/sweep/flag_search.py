"""For one model: covers the combinations, shrinks a failure to the smallest set of flags, and confirms it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gencheck.sweep.specification import Combination, Specification
from gencheck.sweep.trying import Attempt

_MOST_FAULTS = 3
_EVERY_ONE_FAILS = (
    "Every combination fails{judged}, so no flag here is the {cause}. "
    "Next, try other versions with gencheck bisect, another machine or build, and gencheck lint on the model."
)
_FAILED_ONCE = "A combination failed once, but not when it was run again; run it on its own with --depth deep."


@dataclass(frozen=True)
class Outcome:
    reason: str
    failure: Attempt | None = None
    """None where the matrix is only inconclusive."""
    culprit: list[str] = field(default_factory=list)


def _words(values: Combination, joint: str = " and ") -> str:
    return joint.join(value or f"no {name} flag" for name, value in values.items()) or "the defaults"


class FlagSearch:
    def __init__(self, specification: Specification, attempt: Callable[[Combination, bool], Attempt]) -> None:
        """`attempt` runs a combination, and is told if this is its second run."""
        self.specification, self._attempt = specification, attempt
        self._changes, self._defaults = specification.changes, specification.defaults
        self._tried: dict[tuple[str, ...], tuple[Combination, Attempt]] = {}
        self._blocking: list[Combination] = []

    def tried(self, combination: Combination) -> Attempt:
        if (key := tuple(combination.values())) not in self._tried:
            self._tried[key] = combination, self._attempt(combination, False)
        return self._tried[key][1]

    def _where(self, holds: Callable[[Attempt], bool]) -> list[Combination]:
        """Those with the fewest changes first."""
        found = [combination for combination, result in self._tried.values() if holds(result)]
        return sorted(found, key=lambda combination: len(self._changes(combination)))

    def cover(self, planned: list[Combination]) -> None:
        for combination in planned:
            self.tried(combination)
        if self.specification.is_covered_in_part and self._where(lambda result: result.is_judged):
            for combination in planned:
                self._judge_what_it_would_have_covered(combination)

    def _judge_what_it_would_have_covered(self, combination: Combination) -> None:
        """A row of a covering array that gave no result is run again without the flags that kept it from one."""
        if self.tried(combination).is_judged:
            return
        if (blocking := self._part_among(combination, self._blocking)) is None:
            blocking = self._changes(self._shrunk(combination, lambda result: not result.is_judged))
            self._blocking.append(blocking)
        for smaller in self._without_one_of(combination, blocking):
            self._judge_what_it_would_have_covered(smaller)

    def _part_among(self, combination: Combination, parts: Iterable[Combination]) -> Combination | None:
        return next((part for part in parts if part.items() <= combination.items()), None)

    def _without_one_of(self, combination: Combination, names: Iterable[str]) -> list[Combination]:
        return list(filter(self.specification.allows, (combination | {name: self._defaults[name]} for name in names)))

    def _shrunk(self, combination: Combination, holds: Callable[[Attempt], bool]) -> Combination:
        for smaller in self._without_one_of(combination, self._changes(combination)):
            if holds(self.tried(smaller)):
                return self._shrunk(smaller, holds)
        return combination

    def outcome(self) -> Outcome | None:
        """None if nothing fails."""
        failing, passing = self._where(lambda result: result.failed), self._where(lambda result: result.passed)
        if not failing:
            stalled = self._defaults in self._where(lambda result: result.trial.outcome == "did-not-start")
            return Outcome("The defaults did not start; see why below.") if stalled and passing else None
        if not passing:
            first = self.tried(failing[0])
            judged = "" if len(failing) == len(self._tried) else ", of those that could be judged"
            cause = "cause" if all(first.shares_a_finding(self.tried(other)) for other in failing) else "only cause"
            return Outcome(_EVERY_ONE_FAILS.format(judged=judged, cause=cause), first)
        faults = self._confirmed_faults(failing)
        return self._blamed(faults[0], faults[1:]) if faults else Outcome(_FAILED_ONCE)

    def _confirmed_faults(self, failing: list[Combination]) -> list[Combination]:
        """The smallest form of each failure that no earlier one explains."""
        faults: list[Combination] = []
        for combination in failing:
            if len(faults) < _MOST_FAULTS and self._part_among(combination, map(self._changes, faults)) is None:
                smallest = self._shrunk(combination, lambda result: result.failed)
                faults += [smallest] if self._attempt(smallest, True).failed else []
        return sorted(faults, key=lambda fault: len(self._changes(fault)))

    def _blamed(self, smallest: Combination, others: list[Combination]) -> Outcome:
        changes, fixes = self._changes(smallest), self._fixes(smallest)
        unless = _words(fixes, " or ")
        if not changes and not fixes:  # The defaults fail, and it takes several flags to fix them.
            fixes = self._changes(self._where(lambda result: result.passed)[0])
            unless = _words(fixes)
        what = "changes" if self.tried(smallest).trial.findings == ["drift"] else "is wrong"
        reason = f"Generation {what} with {_words(changes)}" + f", unless {unless} is set" * bool(fixes)
        reason += ". A second run confirmed it."
        if needed := {name: value for name, value in changes.items() if not self._was_tried_without(smallest, name)}:
            reason += f" It could not be tried without {_words(needed, ' or ')}."
        for other in others:
            reason += f" It is also wrong with {_words(self._changes(other))} ({self.tried(other).trial.findings[0]})."
        return Outcome(reason, self.tried(smallest), list(changes.values()) or [smallest[name] for name in fixes])

    def _was_tried_without(self, combination: Combination, name: str) -> bool:
        return any(self.tried(smaller).is_judged for smaller in self._without_one_of(combination, [name]))

    def _fixes(self, smallest: Combination) -> Combination:
        """A fault may also need another flag to stay as it is, so each default is changed once."""
        fixes = {}
        for name, values in self.specification.axes.items():
            others = (smallest | {name: value} for value in values[1:] if smallest[name] == values[0])
            if fix := next(
                (other for other in filter(self.specification.allows, others) if self.tried(other).passed), None
            ):
                fixes[name] = fix[name]
        return fixes
