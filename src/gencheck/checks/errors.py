"""Errors and refusals. They are judged from the whole ledger, so no other check can drop one."""

from collections.abc import Sequence

from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.prober import Prober
from gencheck.records.coverage import MAIN_GROUPS, SAVED_REPLIES, Count, Coverage, group_of
from gencheck.records.exchange import MAIN_CHECKS, Exchange
from gencheck.records.finding import Finding, Severity
from gencheck.records.skips import Skip
from gencheck.stats.thresholds import FAILING_SHARE, FEWEST_FAILURES_IN_A_GROUP

NAME = "errors"


def ask_again_after_an_error(prober: Prober) -> None:
    """If the last request failed, one that was answered before shows whether the engine has stopped answering."""
    answered = next((e for e in prober.exchanges if e.check in MAIN_CHECKS and e.answered and not e.is_own), None)
    if answered and not prober.exchanges[-1].answered and prober.exchanges[-1].check not in MAIN_CHECKS:
        prober.send_one(NAME, "answered before", answered.request.but(max_tokens=1))


def judge(coverage: Coverage, examples: Sequence[Exchange]) -> Judgement:
    """`examples` are some of the exchanges that the ledger counts as failed, refused or retried."""
    if not coverage.asked:
        raise Skip("no request was sent")
    failed = [e for e in examples if not e.answered and not e.reply.refused]
    # A saved request that was refused may have been the client's mistake.
    refused = [e for e in examples if e.reply.refused and group_of(e) != SAVED_REPLIES]
    findings = [_failures(coverage, failed)] if failed else []
    if refused:
        summary = f"The engine refuses ordinary requests: {refused[0].reply.error}."
        findings.append(_counted("refused", summary, refused, coverage.count("refused"), coverage, "warning"))
    if is_unreliable(coverage) and not failed:
        summary = "Many requests were answered only on a retry, after HTTP 502, 503, 504 or a reset."
        findings.append(_counted("engine-error", summary, examples, coverage.retried, coverage, "warning"))
    unanswered = coverage.count("error", "refused", "invalid-utf8", "no-reply")
    note = f"{unanswered:,} of {coverage.asked:,} requests failed" if unanswered else "no request failed"
    return Judgement(note, findings)


def is_unreliable(coverage: Coverage) -> bool:
    return coverage.retried >= FEWEST_FAILURES_IN_A_GROUP and coverage.retried > FAILING_SHARE * coverage.asked


def _failures(coverage: Coverage, examples: list[Exchange]) -> Finding:
    def fails(count: Count, *reasons: str, fewest: int = 1) -> bool:
        return count.count(*reasons) >= max(fewest, FAILING_SHARE * count.due)

    main = [count for group, count in coverage.groups.items() if group in MAIN_GROUPS]
    in_a_group = any(fails(count, "error", fewest=FEWEST_FAILURES_IN_A_GROUP) for count in main)
    is_error = in_a_group or fails(coverage, "error", "invalid-utf8")
    examples = sorted(examples, key=lambda exchange: exchange.reply.failed_on_invalid_utf8)
    # A small model now and then writes bytes that make no character, whichever engine runs it.
    is_models = not coverage.count("error") and not any(exchange.is_own for exchange in examples)
    summary = f"The engine fails on valid requests: {examples[0].reply.error}."
    severity: Severity = "error" if is_error else "info" if is_models else "warning"
    return _counted("engine-error", summary, examples, coverage.count("error", "invalid-utf8"), coverage, severity)


def _counted(
    finding_id: str, summary: str, examples: Sequence[Exchange], seen: int, coverage: Coverage, severity: Severity
) -> Finding:
    value, is_answered = round(seen / coverage.asked, 4), examples[0].answered or examples[0].reply.refused
    made = finding(finding_id, summary, examples, severity=severity, out_of=coverage.asked, value=value)
    is_unclear = is_answered or not (examples[0].check or examples[0].reply.is_failure_of_the_engine)
    made.evidence.seen, made.blame = seen, "unknown" if is_unclear else "engine"
    return made


CHECK = Check(NAME, ("engine-error", "refused"), None, depth="quick", needs_reference=False)
