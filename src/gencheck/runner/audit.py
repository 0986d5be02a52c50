"""Judges output that was already saved, with no engine."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

from gencheck.checks import errors, text
from gencheck.checks.table import CHECKS, selected
from gencheck.readers.sources import read_saved
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.records.run import CheckResult, Run
from gencheck.runner import reproduction, verdict
from gencheck.runner.examination import Examination, new_run
from gencheck.runner.model_side import ModelSide
from gencheck.runner.options import Options
from gencheck.runner.saved import exchanges_of
from gencheck.runner.unknowns import settle_unknowns
from gencheck.scorers.evidence import Evidence

KEPT_REPLIES, KEPT_FOR_A_FINDING, LISTED_IDS = 1000, 200, 100_000
_REPLAYED_AT_ONCE = 256
_CHECKS = [check for check in CHECKS if check.name in ("errors", "agreement", "stopping", "text", "sampler")]


def audit_files(paths: Sequence[str], given: Request, options: Options, listener: Listener) -> Run:
    files = [(path, read_saved(path)) for path in paths]
    if len(files) == 1 and (earlier := files[0][1].run) and earlier.command == "run":
        return audit_run(earlier, options, listener)
    run = new_run("audit", options)
    run.engine = next((saved.engine for _, saved in files if saved.engine), run.engine)
    run.engine.target = ", ".join(paths)
    return audit_exchanges(run, exchanges_of(files, given, run), options, listener)


def audit_run(earlier: Run, options: Options, listener: Listener) -> Run:
    """Every check whose requests the run holds judges them again."""
    was_only_collected = not earlier.checks
    model = options.model or (earlier.model if was_only_collected else None)
    options = replace(options, model=model, precision=options.precision or earlier.precision)
    run = new_run("run" if model else "audit", options)
    run.engine, run.depth, run.seed, run.interrupted = earlier.engine, earlier.depth, earlier.seed, earlier.interrupted
    run.exchanges = [
        exchange.model_copy(update={"tokens": None}) for exchange in earlier.exchanges if not exchange.is_redacted
    ]
    asked = {exchange.check for exchange in run.exchanges}
    checks = [check for check in selected("deep", options.only) if check.depth == "quick" or check.name in asked]
    side = ModelSide(options, listener)
    side.start(run.engine)
    examination = Examination(run, checks, side, listener)
    examination.diagnose(earlier.started)
    examination.weigh_fixes()
    examination.judge()
    reproduction.attach(run, examination.evidence, None)
    return run


def audit_exchanges(run: Run, exchanges: Iterable[Exchange], options: Options, listener: Listener) -> Run:
    started, side = time.monotonic(), ModelSide(options, listener)
    if side.card:
        _with_model(run, iter(exchanges), side, listener)
    else:
        _text_only(run, exchanges, options)
    reproduction.attach(run, Evidence(run.exchanges, run.engine), None)
    run.seconds = {"total": round(time.monotonic() - started, 1)}
    return run


def _text_only(run: Run, exchanges: Iterable[Exchange], options: Options) -> None:
    """In constant memory: beyond the first replies, only examples and ids are kept."""
    examples: list[text.Seen] = []
    ids: dict[str, list[str]] = {}
    counts: Counter[str] = Counter()
    failures: list[Exchange] = []
    for exchange in exchanges:
        run.replies += 1
        keep = run.replies <= KEPT_REPLIES
        counts[outcome := _outcome(exchange)] += 1
        if outcome == "failed" and len(failures) < KEPT_FOR_A_FINDING:
            failures.append(exchange)
            keep = True
        if outcome == "read" and (defect := text.defect_in(exchange)):
            counts[defect.id] += 1
            if counts[defect.id] <= LISTED_IDS:
                ids.setdefault(defect.id, []).append(exchange.id)
            if counts[defect.id] <= KEPT_FOR_A_FINDING:
                examples.append((exchange, defect))
                keep = True
        if keep:
            run.exchanges.append(exchange)
    findings = text.without_reference(examples, run.replies)
    for finding in findings:
        finding.exchanges, finding.evidence.seen = ids[finding.id], counts[finding.id]
        finding.params["value"] = round(counts[finding.id] / run.replies, 6)
    made = CheckResult(name=text.NAME, status="fail" if findings else "pass", note=f"{counts['read']:,} replies")
    unread = CheckResult(name=text.NAME, status="skipped", note="every record is an error, or ids that need --model")
    run.checks = [made if counts["read"] else unread]
    run.checks += [
        CheckResult(name=c.name, status="skipped", note="it needs --model") for c in _CHECKS if c.needs_reference
    ]
    if failures:
        findings.append(errors.of_failures(failures, counts["failed"], run.replies - counts["refused"]))
    verdict.conclude(run, findings, options, has_reference=False)


def _outcome(exchange: Exchange) -> str:
    if not exchange.answered:
        return "refused" if exchange.reply.refused else "failed"
    return "ids" if exchange.reply.token_ids and not exchange.reply.text else "read"


def _with_model(run: Run, exchanges: Iterator[Exchange], side: ModelSide, listener: Listener) -> None:
    """A part at a time, so that memory stays flat. The first part decides the causes."""
    side.start(run.engine)
    parts: list[Run] = []
    earlier: Evidence | None = None
    while batch := list(islice(exchanges, _REPLAYED_AT_ONCE)):
        part = run.model_copy(update={"exchanges": batch, "checks": [], "sampling": [], "replies": 0})
        examination = Examination(part, _CHECKS, side, listener)
        settle_unknowns(batch, side)
        earlier = examination.continue_from(earlier) if earlier else examination.diagnose()
        examination.judge()
        earlier.reference.forget()
        if parts:
            named = {name for finding in part.findings for name in finding.exchanges[: KEPT_FOR_A_FINDING // 20]}
            named |= {finding.evidence.spot.exchange for finding in part.findings if finding.evidence.spot}
            part.exchanges = [exchange for exchange in batch if exchange.id in named]
        parts.append(part)
    first = parts[0]
    run.reference, run.noise, run.sampling = first.reference, first.noise, first.sampling
    failed = {check.name: check for part in reversed(parts) for check in part.checks if check.status == "fail"}
    run.checks = [failed.get(check.name, check) for check in first.checks]
    run.replies = sum(part.replies for part in parts)
    run.exchanges = [exchange for part in parts for exchange in part.exchanges]
    verdict.conclude(
        run, _pooled([f for part in parts for f in part.findings], run.replies), side.options, has_reference=True
    )


def _pooled(findings: list[Finding], replies: int) -> list[Finding]:
    pooled = verdict.arranged(findings)
    for finding in pooled:
        if finding.evidence.out_of and replies > _REPLAYED_AT_ONCE:
            finding.evidence.seen, finding.evidence.out_of = len(finding.exchanges), replies
    return pooled
