"""One thing that gencheck has to say about an engine."""

from typing import Any, Literal, get_args

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.exchange import Call
from gencheck.records.request import Request

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)
"""Worst first."""
Blame = Literal["engine", "settings", "model", "unknown"]


class Spot(Record):
    """The bad place in one reply."""

    exchange: str
    before: str = ""
    marked: str = ""
    after: str = ""
    expected: str | None = None
    """What the reference would have written there."""


class Measure(Record):
    name: str
    value: float
    limit: float | None = None


class PromptDifference(Record):
    expected: str
    seen: str


class Parsing(Record):
    """What went into the engine's parser, and what came out."""

    wrote: str | None
    """None if the engine does not show it."""
    got: str


class ImageDifference(Record):
    """Small PNG files, as data URLs."""

    sent: list[str]
    seen: list[str]
    """As the engine seems to have shown them to the model."""


class Evidence(Record):
    spot: Spot | None = None
    measures: list[Measure] = Field(default_factory=list)
    seen: int | None = None
    out_of: int | None = None
    prompts: PromptDifference | None = None
    parsing: Parsing | None = None
    images: ImageDifference | None = None
    fit: list[tuple[float, float]] = Field(default_factory=list)
    """Values tried for the cause's parameter, each with its log-likelihood gain in nats."""
    by_layer: dict[str, list[float]] = Field(default_factory=dict)
    """For `attention` and `mlp`: the share of the disagreement that a change to each layer's would explain."""
    notes: list[str] = Field(default_factory=list)


class FixTrial(Record):
    """A fix that a request could apply, and what came of sending it."""

    settings: dict[str, Any]
    cured: bool
    exchanges: list[str]


class Reproduction(Record):
    """The smallest request found that still shows the fault."""

    request: Request
    call: Call | None = None
    rendered: str | None = None
    """The prompt with its template applied."""
    seen: str
    expected: str | None = None
    shrunk: bool = False
    is_exact: bool = False
    """`expected` is the whole reply of any healthy engine of this precision. This one was seen to give another."""
    may_mislead: bool = False
    """A healthy engine may give the same reply, so the request cannot confirm a fix. It then has no `call`."""


class Finding(Record):
    id: str
    severity: Severity = "error"
    blame: Blame = "engine"
    summary: str
    params: dict[str, Any] = Field(default_factory=dict)
    exchanges: list[str] = Field(default_factory=list)
    evidence: Evidence = Field(default_factory=Evidence)
    fix: str = ""
    fix_trial: FixTrial | None = None
    reproduction: Reproduction | None = None
    commands: list[str] = Field(default_factory=list)
    """They make the miniature on which it was found, and find it again."""

    @property
    def is_cause(self) -> bool:
        """It was confirmed by giving the reference the same fault."""
        return "gain" in self.params

    @property
    def example(self) -> str | None:
        """The exchange that reports show."""
        return self.evidence.spot.exchange if self.evidence.spot else next(iter(self.exchanges), None)

    def fails(self, *, strict: bool) -> bool:
        return self.severity == "error" or (strict and self.severity == "warning")
