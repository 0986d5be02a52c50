"""What a family of causes is made of: forms, dials and wording. It has no test of its own."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, Evidence, PromptDifference, Severity
from gencheck.records.scores import Floats
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis

if TYPE_CHECKING:
    from gencheck.causes.trials import Trials

Values = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Cause:
    id: str
    summary: str
    change: Hypothesis = NO_FAULT
    """What gives the reference the same fault."""
    params: dict[str, Any] = field(default_factory=dict)
    severity: Severity = "error"
    blame: Blame = "engine"
    is_reported: bool = False
    """The engine's own report shows it, so the replay need not."""
    is_counted: bool = False
    """It gives the engine's count of tokens, which stands in for a second prompt."""
    is_likeness: bool = False
    """It can only resemble the fault, so some disagreement may remain."""
    is_unconfirmed: bool = False
    """It shows on one prompt alone. That is a doubt, and no finding."""
    noise: Hypothesis | None = None
    """For rounding, of which a replay repeats only a part: what simulates it."""
    neighbours: Callable[[], Iterable["Cause"]] = tuple
    """Forms to try next, if this one does well."""
    refit: Callable[["Trials"], "Cause | None"] | None = None
    """Its best form, given the other causes."""
    excludes: frozenset[str] = frozenset()
    """Exchanges that it spoils in a way that cannot be replayed."""
    on_some_replies: Hypothesis | None = None
    """What gives the reference the fault, if only the excluded replies have it."""
    prompts: PromptDifference | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)
    fix: str = ""
    """Where the usual one for its id would not do."""
    notes: tuple[str, ...] = ()

    @property
    def place(self) -> tuple[object, ...]:
        """Causes at different places are rivals: to name the wrong one would send the user astray."""
        return self.id, *(self.params.get(name) for name in ("layer", "other_layer", "part", "field"))

    @property
    def replayed(self) -> Hypothesis:
        return self.noise or self.change


@dataclass(frozen=True, eq=False)
class Dial:
    """A cause with real values, which are the declared ones in a healthy engine."""

    name: str
    declared: Values
    at: Callable[..., Cause]
    coarse: Sequence[float | Values] = ()
    """Values for a large fault, of which slopes tell little."""
    is_logarithmic: bool = False
    step: float = 0.01
    """A small one, as a share of the value."""
    kind: str | None = None
    """Its key in a run's sensitivity."""
    siblings: Callable[[], Iterable[Cause]] = tuple
    """Forms that look like it."""

    def __eq__(self, other: object) -> bool:
        """Each round of probes makes its dials anew."""
        return isinstance(other, Dial) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def point_of(self, values: Values) -> Floats:
        return np.log(values) if self.is_logarithmic else np.array(values, float)

    def values_at(self, point: Floats) -> Values:
        return tuple((np.exp(np.clip(point, -40, 40)) if self.is_logarithmic else np.maximum(point, 0)).tolist())

    @property
    def nearby(self) -> Values:
        return tuple(value * (1 + self.step) for value in self.declared)

    @property
    def steps(self) -> Floats:
        """`step`, between points."""
        return np.array([math.log1p(self.step) if self.is_logarithmic else self.step * each for each in self.declared])


def _none(*_: Any) -> tuple[()]:
    return ()


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    ids: tuple[str, ...]
    """The findings that it can make."""
    facts: Callable[["Trials"], Iterable[Cause]] = _none
    """What the engine's own reports show."""
    likely: Callable[["Trials"], Iterable[Cause]] = _none
    """Forms that are tried on every engine, since no slope would lead to them."""
    dials: Callable[["Trials"], Iterable[Dial]] = _none
    forms: Callable[["Trials"], Iterable[Cause]] = _none
    """They are tried if something is left to explain."""
    symptoms: Callable[["Trials", Sequence[Cause]], Iterable[Cause]] = _none
    """After the search, given the causes found: a fault that shows plainly, but cannot be replayed."""
    is_common: bool = False
    """Engines often get it wrong, and it has few forms. Without logprobs, they are tried before all others."""
    wave: int = 0
    """The forms of a later wave are tried only if none of an earlier one settles it."""
    is_tried_once: bool = False
    """It is too slow to be tried again on top of another cause."""
    illustrate: Callable[["Trials", Exchange, Cause, Evidence], None] | None = None
