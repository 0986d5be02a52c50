"""A baseline: what a trusted source thinks of a small probe set, so that later runs need no model."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gencheck.records.base import Record
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.chat_format import ChatProbes
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import OWN_CASE
from gencheck.records.files import parse_record, read_json, save_record
from gencheck.records.message import Message
from gencheck.records.precision import PRECISIONS
from gencheck.records.replacing import head_of
from gencheck.records.request import Request
from gencheck.records.setup import Setup

BASELINE_FORMAT = 2
LOGIT_UNIT, STORED_TOP = 0.01, 10
NO_RIVAL = "\0"
"""Fills the rows of an engine that gave fewer logprobs, or none."""

NoiseScale = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RecordedPath(Record):
    """One probe, and the greedy path from it. There is a row for each token, and one for what would follow."""

    name: str
    messages: list[Message] | None = None
    prompt: str | None
    """As raw text, with any template applied."""
    prompt_ids: list[int] | None = None
    top_ids: list[list[int]]
    """The first of each row is the path."""
    top_logits: list[list[int]]
    """In hundredths."""
    log_total: list[int]
    end_logit: list[int]
    resumable: list[int]
    """Rows at which the text so far gives the path's own tokens again."""
    after_end: str = ""
    """What the model writes if its end token is ignored and stripped."""
    wrong_starts: list[int] = Field(default_factory=list)
    """The first token, were the logits read from a padding slot or from the position before."""
    shifts: dict[str, list[list[int]]] = Field(default_factory=dict)
    """For each recorded cause, how it moves the first few logits of each row."""
    repeat_noise: NoiseScale | None = None
    """How far the logprobs of the engine that it was recorded from lay from it, when that was asked again."""

    @model_validator(mode="after")
    def _rows_agree(self) -> Self:
        tables: list[list[Any]] = [self.top_logits, self.log_total, self.end_logit, *self.shifts.values()]
        widths = {len(row) for row in (*self.top_ids, *self.top_logits)}
        if len(widths) != 1 or min(widths) < 2 or any(len(table) != len(self.top_ids) for table in tables):
            raise ValueError("its tables differ in size")
        if not all(1 <= len(row) == len(table[0]) <= min(widths) for table in self.shifts.values() for row in table):
            raise ValueError("its shifts differ in size")
        if not all(0 <= row < len(self.top_ids) for row in self.resumable):
            raise ValueError("it resumes outside its path")
        return self

    @property
    def ids(self) -> list[int]:
        return [row[0] for row in self.top_ids]


class RecordedCause(Record):
    name: str
    id: str
    summary: str
    params: dict[str, Any]


class RecordedProbe(Record):
    """One that a further check sends, or one of the user's own requests."""

    check: str
    name: str
    request: Request
    notes: dict[str, Any] = Field(default_factory=dict)


class Regression(Record):
    """A bug that was found once. It has either a request, or a built-in check that shows it."""

    finding: str
    summary: str
    params: dict[str, Any] = Field(default_factory=dict)
    """Those that tell it from other faults with the same id."""
    request: Request | None = None
    notes: dict[str, Any] = Field(default_factory=dict)
    expected: str | None = None
    """The whole reply of any healthy engine. Without it, the reply must only not show the finding."""
    check: str | None = None


class Baseline(Record):
    format: int = BASELINE_FORMAT
    model: str
    source: str
    parameters: int | None = None
    has_real_ids: bool = True
    """False if it was recorded from an engine, whose tokens are known only by their text."""
    setup: Setup | None = None
    """Of that engine."""
    is_chat_model: bool
    has_experts: bool = False
    end_tokens: dict[int, str]
    pad_id: int | None = None
    noise: dict[str, NoiseScale]
    """What a healthy engine shows at each precision."""
    own_noise: NoiseScale = 0.0
    """What the source's own rounding adds, and the date if the chat template holds it."""
    causes: list[RecordedCause] = Field(default_factory=list)
    paths: list[RecordedPath] = Field(min_length=1)
    pieces: dict[int, str]
    """Each token's bytes, as Latin-1."""
    chat: ChatProbes | None = None
    probes: list[RecordedProbe] = Field(default_factory=list)
    further_paths: list[RecordedPath] = Field(default_factory=list)
    """Of the further checks' probes. A reply is scored along one up to its first fork, and is not resumed."""
    regressions: list[Regression] = Field(default_factory=list)

    @property
    def own_probes(self) -> list[RecordedProbe]:
        return [probe for probe in self.probes if probe.check == OWN_CASE]

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if "3" in self.noise:  # Format 2 had no figure for it at first, and it is no coarser.
            self.noise.setdefault("fp4", self.noise["3"])
        if missing := [name for name in PRECISIONS if name not in self.noise]:
            raise ValueError(f"it lacks the noise for precision {missing[0]}")
        if not all(token in self.pieces for path in (*self.paths, *self.further_paths) for token in path.ids):
            raise ValueError("it lacks the text of some tokens")
        if not all(cause.id in CATALOGUE and cause.name in path.shifts for cause in self.causes for path in self.paths):
            raise ValueError("one of its causes is unknown or lacks its shifts")
        if not all(each.finding in CATALOGUE and (each.request or each.check) for each in self.regressions):
            raise ValueError("one of its regressions has an unknown finding, or no request")
        return self

    def ends(self, path: RecordedPath) -> bool:
        return path.top_ids[-1][0] in self.end_tokens

    def tokens_of(self, path: RecordedPath) -> int:
        """Those that a run checks: the last row of a path only says what would follow, unless that is its end."""
        return len(path.top_ids) - (not self.ends(path))

    @property
    def tokens(self) -> int:
        return sum(map(self.tokens_of, self.paths))

    @property
    def has_rivals(self) -> bool:
        """False if it was recorded from an engine that gives no logprobs."""
        return any(self.pieces.get(row[1]) != NO_RIVAL for path in self.paths for row in path.top_ids)


def load_baseline(path: str | Path) -> Baseline:
    return parse_record(Baseline, read_json(path), source=path, what="baseline", marker="paths", newest=BASELINE_FORMAT)


def regressions_in(path: str) -> list[Regression]:
    """Those of the baseline that a new recording is about to replace."""
    if not head_of(path):
        return []
    try:
        return load_baseline(path).regressions
    except GencheckError as error:
        problem = str(error).rpartition("; ")[0]
        raise GencheckError(
            f"{problem}, so what it holds would be lost, regressions included; mend it, or delete it to start afresh."
        ) from None


def save_baseline(baseline: Baseline, path: str | Path) -> None:
    baseline.format = BASELINE_FORMAT
    save_record(baseline, path, is_private=bool(baseline.own_probes))
