"""A run without the user's own text. Only what is listed here as safe is kept, so a new field cannot leak."""

import re
from collections.abc import Mapping
from typing import Any

from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import FIX, OWN_CASE, REDACTED, Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request, Settings
from gencheck.records.run import CaseResult, Run

_SAFE_IN_A_RUN = (
    *("format", "command", "verdict", "coverage", "not_checked", "checks", "engine", "launch", "model", "baseline"),
    *("weights", "precision", "reference", "depth", "seed", "strict", "noise", "sampling", "culprit", "replies"),
    *("started", "seconds", "versions", "sides", "model_was_found", "read_as", "alarm", "sensitivity", "miniature"),
)
_SAFE_IN_A_REPLY = ("prompt_tokens", "completion_tokens", "seconds", "refused", "retried", "tool_calls")
_SAFE_IN_EVIDENCE = ("measures", "seen", "out_of", "fit", "by_layer")
# Their summaries are made of numbers and of names from the model's files, and quote no prompt or reply.
_SAFE_TOPICS = ("Prompt", "Forward pass", "Sampler", "Images")
_SAFE_IF_THE_ENGINES_FAULT = ("eos-ignored", "eos-suppressed", "eos-padding", "finish-reason", "usage")
_QUOTES_A_PROMPT = ("bos",)
_SHORTEST_QUOTE = 12


def redacted(run: Run) -> Run:
    private = _private_ids(run)
    names = {old: old if _is_numbered(old) else f"reply-{place}" for place, old in enumerate(private, 1)}
    has_own_text = run.holds_own_text
    safe = _only(run, _SAFE_IN_A_RUN)
    # An error may quote the request that caused it.
    safe.interrupted = run.interrupted and (run.interrupted if run.was_cancelled else f"The error is {REDACTED}.")
    is_worded_here = not has_own_text or any(check.inconclusive for check in run.checks)
    safe.reason = run.reason and (safe.interrupted or (run.reason if is_worded_here else REDACTED))
    safe.command_line = None if has_own_text else run.command_line
    safe.next_command = None if has_own_text or run.interrupted else run.next_command
    safe.exchanges = [_emptied(e, names[e.id]) if e.id in private else e for e in run.exchanges]
    safe.findings = [_redacted_finding(found, run, names) if has_own_text else found for found in run.findings]
    safe.cases = [
        CaseResult(prompt=REDACTED, **case.model_dump(include={"exchanges", "seen", "unanswered", "not_judged"}))
        for case in run.cases
    ]
    safe.rollouts = run.rollouts and run.rollouts.model_copy(update={"worst": []})
    safe.trials = run.trials  # A sweep sends the built-in probes alone.
    safe.differences = [d for d in run.differences if not has_own_text or d.what not in CATALOGUE]
    safe.unreadable = [match[0] for line in run.unreadable if (match := re.match(r".*?, line \d+|and \S+ more$", line))]
    safe.against = run.against and redacted(run.against)
    return safe


def _only(record: Any, names: tuple[str, ...]) -> Any:
    return type(record)(**{name: getattr(record, name) for name in names})


def _private_ids(run: Run) -> dict[str, None]:
    """In their order: the user's own exchanges, their repeats, and probes that were answered with the user's text."""
    own = [exchange for exchange in run.exchanges if exchange.is_own]
    own_ids, texts = {e.id for e in own}, {text.strip() for e in own for text in (e.request.text, e.reply.text)}
    quotes = [text for text in texts if len(text) >= _SHORTEST_QUOTE]

    def is_private(exchange: Exchange) -> bool:
        if exchange.is_own or exchange.derived_from in own_ids:
            return True
        answer = exchange.reply.message.in_words + (exchange.reply.error or "")
        return any(quote in answer for quote in quotes)

    return dict.fromkeys(exchange.id for exchange in run.exchanges if is_private(exchange))


def _is_numbered(name: str) -> bool:
    """By gencheck. Any other id came from the user's file."""
    return bool(re.fullmatch(rf"(?:{OWN_CASE}|{FIX}|agreement|reply)-\d{{1,6}}", name))


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}


def _emptied(exchange: Exchange, name: str) -> Exchange:
    old, reply = exchange.reply, _only(exchange.reply, _SAFE_IN_A_REPLY)
    reply.text, reply.finish_reason = REDACTED, old.finish_reason if old.finish_reason in ("stop", "length") else None
    reply.error = old.error and (f"HTTP {old.error_status}: {REDACTED}" if old.error_status else REDACTED)
    request = Request(prompt=REDACTED, settings=Settings(**_numbers(exchange.request.settings.given())))
    probe = exchange.probe if exchange.check == OWN_CASE else ""
    return Exchange(id=name, check=exchange.check, probe=probe, request=request, reply=reply)


def _redacted_finding(finding: Finding, run: Run, names: Mapping[str, str]) -> Finding:
    public = {exchange.id for exchange in run.exchanges} - names.keys()
    # A large audit lists ids whose exchanges it does not keep.
    ids = [names.get(name, name) for name in finding.exchanges if name in names or name in public]
    entry, evidence = CATALOGUE.get(finding.id), _only(finding.evidence, _SAFE_IN_EVIDENCE)
    is_worded_safely = public.issuperset(finding.exchanges) or (
        (entry and entry.topic in _SAFE_TOPICS and finding.id not in _QUOTES_A_PROMPT)
        or (finding.id in _SAFE_IF_THE_ENGINES_FAULT and finding.blame == "engine")
    )
    safe = Finding(
        id=finding.id,
        severity=finding.severity,
        blame=finding.blame,
        summary=entry.meaning if entry else REDACTED,
        params=_numbers(finding.params),
        exchanges=ids,
        evidence=evidence,
        fix=entry.general_fix if entry and finding.fix and finding.blame != "model" else "",
    )
    if is_worded_safely:
        safe.summary, safe.params, safe.fix, safe.fix_trial = (
            finding.summary,
            finding.params,
            finding.fix,
            finding.fix_trial,
        )
    if finding.example in public:
        # An exact request may have been made from any reply, and so from the user's.
        is_exact = finding.reproduction and finding.reproduction.is_exact
        evidence.spot, safe.reproduction = finding.evidence.spot, None if is_exact else finding.reproduction
        evidence.parsing, evidence.images = finding.evidence.parsing, finding.evidence.images
    return safe
