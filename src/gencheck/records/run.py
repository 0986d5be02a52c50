"""Everything that one command found: the content of a run file."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.coverage import Coverage
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.miniature import Miniature
from gencheck.records.precision import Precision
from gencheck.records.rollouts import Rollouts

FORMAT = 3

Verdict = Literal["pass", "fail", "inconclusive"]
Side = Literal["both", "only the first", "only the second", "not known"]
Depth = Literal["quick", "standard", "deep"]

CANCELLED = "The run was interrupted"
OUT_OF_TIME = "--max-time ran out"
"""How `interrupted` starts after Ctrl-C, as against an engine that died."""

ONLY_COLLECTED = "The replies were only collected"
"""How `reason` starts after --collect-only."""

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3}


class CheckResult(Record):
    name: str
    status: Literal["pass", "fail", "skipped"]
    note: str = ""
    """What was checked, or why it was not."""
    inconclusive: bool = False
    """It keeps the run from passing. Its status is then `skipped`."""

    @property
    def outcome(self) -> str:
        return "inconclusive" if self.inconclusive else self.status


class Noise(Record):
    """How far the engine's greedy choices stray from the reference's, as a scale in logits."""

    measured: float
    under_causes: float | None = None
    limit: float
    limit_for: str
    """The precision that `limit` allows for, or `own` for the engine's own weights."""
    looks_like: str
    expected: dict[str, float] = Field(default_factory=dict)
    """What each precision would give on this model."""
    tokens: int
    agreement: float
    """The share of tokens that are the reference's first choice."""
    mismatch: float | None = None
    """Of the engine's logprobs, if the noise was measured on them."""
    why_no_logprobs: str | None = None
    smallest_fault: float | None = None
    """The least noise that a fault would have to add, to pass the limit."""
    smallest_gain: float | None = None
    second_replay: "Noise | None" = None
    """Both only in files of earlier releases: the least factor on a block, and the noise against the engine's file."""

    @property
    def left(self) -> float:
        """What no cause explains."""
        return self.measured if self.under_causes is None else self.under_causes


class SettingReading(Record):
    """One sampler setting: asked for, and applied as far as the tokens show."""

    client: str
    name: str
    asked: float | None = None
    applied: float
    low: float
    high: float


class CaseResult(Record):
    """One of the user's own requests."""

    prompt: str
    exchanges: list[str]
    seen: dict[str, int] = Field(default_factory=dict)
    """For each finding id, in how many of the replies it shows."""
    unanswered: int = 0
    not_judged: dict[str, int] = Field(default_factory=dict)
    """From reason to count, as in the run's coverage."""


class Difference(Record):
    """One way in which two engines treat the same requests differently."""

    what: str
    here: str
    there: str


class Trial(Record):
    """One combination of flags, one version, or one model."""

    values: dict[str, str]
    model: str | None = None
    outcome: Literal["pass", "fail", "inconclusive", "did-not-start"]
    findings: list[str] = Field(default_factory=list)
    note: str = ""
    seconds: float = 0.0

    @property
    def label(self) -> str:
        return " ".join(filter(None, self.values.values())) or "the defaults"


class Alarm(Record):
    """Of `watch`."""

    signal: str
    """What was too high: `replay`, `text` or `errors`."""
    since: str
    first_reply: int
    slice: dict[str, str] = Field(default_factory=dict)
    """The part of the traffic that is wrong, such as one replica. Empty for all of it."""
    replies: int
    suspect: int
    """Of the slice's replies since then: how many were scored, and how many looked wrong."""
    false_alarms_per_million: float | None = None
    """None if it is from the audit at the end of the input."""


class Run(Record):
    format: int = FORMAT
    command: str = "run"
    command_line: str | None = None
    """As it would be typed again."""
    verdict: Verdict = "inconclusive"
    reason: str = ""
    """Why the verdict is inconclusive, or the outcome of a sweep."""
    next_command: str | None = None
    """The command that would settle an inconclusive run, or judge the tokens of an audit that had no model."""
    coverage: Coverage = Field(default_factory=Coverage)
    not_checked: list[str] = Field(default_factory=list)
    """What a pass could not see."""
    findings: list[Finding] = Field(default_factory=list)
    checks: list[CheckResult] = Field(default_factory=list)
    engine: EngineInfo = Field(default_factory=EngineInfo)
    launch: str | None = None
    """The command that started the engine."""
    model: str | None = None
    model_was_found: bool = False
    """From what the engine reports, since the user named none."""
    miniature: Miniature | None = None
    baseline: str | None = None
    weights: str | None = None
    precision: Precision | None = None
    """The precision that the user promised."""
    reference: str | None = None
    no_reference: bool = False
    """It could pass on the checks that need no weights."""
    depth: Depth | None = None
    seed: int | None = None
    strict: bool = False
    accepted: list[str] = Field(default_factory=list)
    """The ids of warnings that the user has made notes."""
    interrupted: str | None = None
    """Why the run ended before its plan did."""
    noise: Noise | None = None
    sensitivity: dict[str, float] = Field(default_factory=dict)
    """For `rope-base`, `rope-scale`, a typical block (`layer`) and each real number of the config: the smallest change
    that the run would have named, as a share of the declared value."""
    rollouts: Rollouts | None = None
    sampling: list[SettingReading] = Field(default_factory=list)
    cases: list[CaseResult] = Field(default_factory=list)
    against: "Run | None" = None
    differences: list[Difference] = Field(default_factory=list)
    sides: dict[Side, list[str]] = Field(default_factory=dict)
    """With `against`: the ids of the errors and warnings, by the engines that show them."""
    trials: list[Trial] = Field(default_factory=list)
    culprit: list[str] | None = None
    alarm: Alarm | None = None
    read_as: list[str] = Field(default_factory=list)
    """For each file of an audit: its format, and the fields that were taken as the reply and the prompt."""
    unreadable: list[str] = Field(default_factory=list)
    replies: int = 0
    """How many replies were judged. A large audit keeps only some of them in `exchanges`."""
    started: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: dict[str, float] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)
    exchanges: list[Exchange] = Field(default_factory=list)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def was_cancelled(self) -> bool:
        return (self.interrupted or "").startswith(CANCELLED)

    @property
    def holds_own_text(self) -> bool:
        """The user's, as against the built-in probes and the replies to them."""
        return self.command in ("audit", "watch") or any(exchange.is_own for exchange in self.exchanges)

    @property
    def was_checked_for_drift(self) -> bool:
        return any(check.name == "drift" and check.status != "skipped" for check in self.checks)

    @property
    def tokens_spent(self) -> tuple[int, int]:
        """Of prompts and of replies, as far as the engine counts them."""
        replies = [exchange.reply for exchange in self.exchanges]
        return sum(each.prompt_tokens or 0 for each in replies), sum(each.completion_tokens or 0 for each in replies)

    def ended_by(self, error: Exception) -> "Run":
        """What a file says when the command exits with 2. A fault that was found before still stands."""
        verdict = "fail" if self.verdict == "fail" else "inconclusive"
        reason = self.reason if verdict == "fail" else str(error)
        return self.model_copy(
            update={"verdict": verdict, "reason": reason, "interrupted": str(error), "not_checked": []}
        )

    def fails_on(self, finding: Finding) -> bool:
        return finding.fails(strict=self.strict)

    def finding(self, finding_id: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.id == finding_id), None)
