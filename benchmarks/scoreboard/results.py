"""What is kept of one case, so that the scoreboard can resume and judge again without an engine."""

import re
from pathlib import Path

from benchmarks.scoreboard.cases import Case
from gencheck.records.base import Record
from gencheck.records.exchange import Exchange
from gencheck.records.files import save_record
from gencheck.records.run import Run
from rig.paths import HOME

FOLDER = HOME / "scoreboard"


class Pair(Record):
    """One greedy request, answered by the engine and by the reference: all that the peers go by."""

    engine_text: str
    reference_text: str
    margins: list[float]
    fork_is_close: bool
    """At the first fork, if there is one, each side's token is in the other's top five."""
    engine_tokens: int
    engine_seconds: float
    reference_seconds: float


class Result(Record):
    run: Run
    pairs: list[Pair]
    replay_seconds: float


def _file(case: Case, seed: int) -> Path:
    words = re.sub(r"\W+", "-", case.name.lower())
    return FOLDER / f"seed-{seed}" / f"{words}-{case.prompt_seed}.json"


def kept(case: Case, seed: int) -> Result | None:
    file = _file(case, seed)
    return Result.model_validate_json(file.read_text()) if file.exists() else None


def keep(case: Case, seed: int, result: Result) -> None:
    _file(case, seed).parent.mkdir(parents=True, exist_ok=True)
    save_record(result, _file(case, seed))


def tokens_of(exchange: Exchange) -> int:
    """How many the engine generated. Some streams give no count, and then words stand in."""
    reply = exchange.reply
    return reply.completion_tokens or len(reply.token_ids or exchange.tokens or reply.text.split())
