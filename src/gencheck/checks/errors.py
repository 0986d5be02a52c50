"""An engine's own errors on sound requests are evidence."""

from collections.abc import Sequence

from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.scorers.evidence import ORDINARY, Evidence

NAME = "errors"


def judge(evidence: Evidence) -> Judgement:
    asked = [exchange for exchange in evidence.exchanges if exchange.check in ORDINARY and not exchange.reply.refused]
    if not asked:
        raise Skip("the engine took no request")
    failed = [exchange for exchange in asked if not exchange.answered]
    if not failed:
        return Judgement(f"{len(asked)} requests answered")
    # The many short requests that resume a baseline's paths must not dilute a route that always fails.
    whole = [exchange for exchange in asked if not exchange.is_resumed]
    if 4 * len(failed_whole := [exchange for exchange in whole if not exchange.answered]) >= len(whole) > 0:
        return Judgement(f"{len(asked)} requests", [of_failures(failed_whole, len(failed_whole), len(whole))])
    return Judgement(f"{len(asked)} requests", [of_failures(failed, len(failed), len(asked))])


def of_failures(examples: Sequence[Exchange], failed: int, asked: int) -> Finding:
    # A small model sometimes writes bytes that make no character, and some servers then refuse their own reply.
    on_bad_bytes = all("\ufffd" in (e.reply.error or "") and e.check == "agreement" for e in examples)
    made = finding(
        "engine-error",
        f"The engine fails on sound requests: {examples[0].reply.error}.",
        examples,
        severity="error" if 4 * failed >= asked else "info" if on_bad_bytes else "warning",
        out_of=asked,
        value=round(failed / asked, 4),
    )
    made.evidence.seen = failed
    return made


CHECK = Check(NAME, ("engine-error",), judge, depth="quick", needs_reference=False)
