"""What a check is: something to ask, and a judge that works from exchanges and scores alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gencheck.checks.probing import Probing
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, Finding, Measure, Severity, Spot
from gencheck.records.finding import Evidence as Shown
from gencheck.records.run import Depth, Noise, SettingReading
from gencheck.scorers.evidence import Evidence


class Skip(Exception):
    """The check cannot be made. The message says why."""


@dataclass
class Judgement:
    checked: str
    findings: list[Finding] = field(default_factory=list)
    noise: Noise | None = None
    sampling: list[SettingReading] = field(default_factory=list)


@dataclass(frozen=True)
class Check:
    name: str
    finds: tuple[str, ...]
    """Finding ids. ID:PARAMETER is that finding for one parameter alone."""
    judge: Callable[[Evidence], Judgement]
    ask: Callable[[Probing], None] | None = None
    depth: Depth = "standard"
    """The lowest depth that runs it."""
    needs_reference: bool = True


def finding(
    finding_id: str,
    summary: str,
    exchanges: Sequence[Exchange],
    *,
    severity: Severity = "error",
    blame: Blame = "engine",
    spot: Spot | None = None,
    measures: Sequence[Measure] = (),
    out_of: int | None = None,
    fix: str = "",
    **params: Any,
) -> Finding:
    shown = Shown(spot=spot, measures=list(measures), seen=len(exchanges) if out_of else None, out_of=out_of)
    ids = [exchange.id for exchange in exchanges]
    return Finding(
        id=finding_id,
        severity=severity,
        blame=blame,
        summary=summary,
        params=params,
        exchanges=ids,
        evidence=shown,
        fix=fix,
    )


def require_sound_basics(evidence: Evidence) -> None:
    if evidence.scorer and evidence.is_erratic:
        raise Skip("the engine is already far off on ordinary prompts")


def answered_by(evidence: Evidence, check: str) -> list[Exchange]:
    """The check's own exchanges, of which there must be some."""
    if exchanges := evidence.of(check):
        return exchanges
    errors = [exchange.reply.error for exchange in evidence.exchanges if exchange.check == check]
    raise Skip(f"the engine did not take its requests ({errors[0]})" if errors else "its requests were not sent")
