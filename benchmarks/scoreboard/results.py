"""What is kept of each case: a line of the outcomes file for the tables, and its run files in the rig's folder."""

import re
from pathlib import Path
from typing import Self

from filelock import FileLock

from benchmarks.kept import Outcome
from benchmarks.scoreboard.cases import Case
from gencheck.records.base import Record
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.run import Run, Verdict
from rig.paths import HOME

FOLDER = HOME / "scoreboard"


class Summary(Record):
    """Of one run of gencheck."""

    verdict: Verdict
    reason: str = ""
    adapter: str
    findings: list[Finding]
    """The errors and warnings, without their evidence."""
    noise: tuple[float, float] | None = None
    """As measured, and its limit."""
    tokens: int
    seconds: float
    waited: float = 0
    """The part of those in which it waited for the engine."""

    @classmethod
    def of(cls, run: Run) -> Self:
        findings = [
            Finding.model_validate(found.model_dump(include={"id", "severity", "blame", "summary", "params"}))
            for found in run.findings
            if found.severity != "info"
        ]
        return cls(
            verdict=run.verdict,
            reason=run.reason,
            adapter=run.engine.kind,
            findings=findings,
            noise=run.noise and (round(run.noise.measured, 3), round(run.noise.limit, 3)),
            tokens=sum(map(tokens_of, run.exchanges)),
            seconds=round(run.seconds["total"], 1),
            waited=round(run.seconds.get("engine", 0), 1),
        )


class PeerScore(Record):
    statistics: dict[str, float]
    """Higher is worse."""
    tokens: int
    seconds: float


class Result(Outcome):
    seed: int
    run: Summary
    hinted: Summary | None = None
    peers: dict[str, PeerScore]
    """Those that could score the replies."""


def kept(file: Path, seed: int) -> dict[str, Result]:
    with FileLock(FOLDER / "outcomes.lock"):
        lines = file.read_bytes().splitlines() if file.exists() else []
    return {result.key: result for result in map(Result.model_validate_json, lines) if result.seed == seed}


def keep(file: Path, result: Result) -> None:
    with FileLock(FOLDER / "outcomes.lock"):
        result.add_to(file)


def run_file(case: Case, seed: int, *, hinted: bool = False) -> Path:
    (folder := FOLDER / f"seed-{seed}").mkdir(parents=True, exist_ok=True)
    return folder / (re.sub(r"\W+", "-", case.key.lower()) + "-hinted" * hinted + ".json")


def tokens_of(exchange: Exchange) -> int:
    """How many the engine generated. Some streams give no count, and then words stand in."""
    reply = exchange.reply
    return reply.completion_tokens or len(reply.token_ids or exchange.tokens or reply.text.split())
