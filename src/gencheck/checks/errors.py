"""An engine's own errors on sound requests are evidence."""

from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.scorers.evidence import ORDINARY, Evidence

NAME = "errors"


def judge(evidence: Evidence) -> Judgement:
    asked = [exchange for exchange in evidence.exchanges if exchange.check in ORDINARY and not exchange.reply.refused]
    if not asked:
        raise Skip("the engine took no request")
    failed = [exchange for exchange in asked if not exchange.answered]
    if not failed:
        return Judgement(f"{len(asked)} requests answered")
    is_common = 4 * len(failed) >= len(asked)
    # A small model sometimes writes bytes that make no character, and some servers then refuse their own reply.
    on_bad_bytes = all("\ufffd" in (e.reply.error or "") and e.check == "agreement" for e in failed)
    problem = finding(
        "engine-error",
        f"The engine fails on sound requests: {failed[0].reply.error}.",
        failed,
        severity="error" if is_common else "info" if on_bad_bytes else "warning",
        out_of=len(asked),
        value=round(len(failed) / len(asked), 4),
    )
    return Judgement(f"{len(asked)} requests", [problem])


CHECK = Check(NAME, ("engine-error",), judge, depth="quick", needs_reference=False)
