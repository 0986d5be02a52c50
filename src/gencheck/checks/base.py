"""What a check is: something to ask, and a judge that works from exchanges and scores alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, Evidence, Finding, Measure, Severity, Spot
from gencheck.records.rollouts import Rollouts
from gencheck.records.run import Depth, Noise, SettingReading
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.observations import Observations


@dataclass(frozen=True)
class Judgement:
    checked: str
    """What was checked, with a `{}` for each of `counts`; or why it was not."""
    findings: Sequence[Finding] = ()
    noise: Noise | None = None
    sampling: Sequence[SettingReading] = ()
    counts: tuple[int, ...] = ()
    """They add up over the batches of an audit. The first is the number of replies."""
    outcome: Literal["made", "skipped", "inconclusive"] = "made"
    outcomes: Mapping[str, str] = field(default_factory=dict)
    """The ledger's entry for some exchanges, by id, where only the check can tell."""
    rollouts: Rollouts | None = None
    sensitivity: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of_skip(cls, skip: Skip) -> "Judgement":
        return cls(str(skip), outcome="inconclusive" if isinstance(skip, Inconclusive) else "skipped")

    def unless_shown(self, is_shown: object, why_not: str) -> "Judgement":
        """A check passes only if its requests exercised what it names. A fault that it found stands either way."""
        if is_shown or any(found.severity == "error" for found in self.findings):
            return self
        return replace(self, checked=f"not shown, since {why_not}", outcome="skipped")

    @property
    def note(self) -> str:
        if not self.counts or self.outcome != "made":
            return self.checked
        checked = self.checked.replace("replies", "reply") if self.counts[0] == 1 else self.checked
        return checked.format(*(f"{count:,}" for count in self.counts))


@dataclass(frozen=True)
class Check:
    name: str
    finds: tuple[str, ...]
    """Finding ids. ID:PARAMETER is that finding for one parameter alone."""
    judge: Callable[[Observations], Judgement] | None
    """It changes nothing, so the order of the checks does not matter. None for one that is judged from the ledger."""
    ask: Callable[[Prober], None] | None = None
    depth: Depth = "standard"
    """The lowest depth that runs it."""
    needs_reference: bool = True
    needs_the_model: bool = False
    """The engine's own logprobs will not do as that reference."""
    needs_training: bool = False
    """It is left out for a miniature, whose random weights follow no instruction and never stop."""
    works_from_a_baseline: bool = False
    """For a check that asks, with no more than the chat format that a baseline holds."""
    explains_intermittent_faults: bool = False
    probes: Callable[[Recipe], list[Probe]] | None = None
    """Those that a baseline records for it."""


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
    shown = Evidence(spot=spot, measures=list(measures), seen=len(exchanges) if out_of else None, out_of=out_of)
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


def require_training_for(check: Check, card: ModelCard | None) -> None:
    if check.needs_training and card and card.miniature:
        raise Skip("they need a trained model, and this is a miniature")


def require_steady_replies(inputs: Observations) -> None:
    if inputs.scorer and inputs.calibration.intermittent_share:
        raise Skip("some replies are wrong whatever is asked")


def require_low_noise(inputs: Observations, *, in_every_reply: bool = True) -> None:
    if inputs.scorer and inputs.calibration.is_too_noisy:
        raise Skip("the noise on the main prompts is already too high")
    if in_every_reply:
        require_steady_replies(inputs)
    if inputs.hypothesis.recorded:
        raise Skip("the baseline holds the fault that was found only for the main prompts")


def answered_by(inputs: Observations, check: str) -> list[Exchange]:
    """The check's own exchanges, of which there must be some."""
    if exchanges := inputs.of(check):
        return exchanges
    was_asked = any(exchange.check == check for exchange in inputs.exchanges)
    raise Skip("the engine answered none of its requests" if was_asked else "its requests were not sent")
