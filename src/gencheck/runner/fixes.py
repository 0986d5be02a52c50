"""Where a request can apply a fix, sends it and sees whether the fault goes away."""

from collections.abc import Sequence
from typing import Any

from gencheck.checks import stopping
from gencheck.checks.probing import Probe, Probing
from gencheck.checks.sampler import PLAIN, SPELLED_OUT
from gencheck.diagnosis.trial import compare
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, FixTrial
from gencheck.records.request import NEUTRAL, Request
from gencheck.scorers.assumption import Assumption
from gencheck.scorers.evidence import Evidence

FIX = "fix"
_RESENT = 3
_TEMPLATED = {"prompt": "rendered with the model's own template"}


def send_fixes(probing: Probing, findings: Sequence[Finding]) -> None:
    by_id = {exchange.id: exchange for exchange in probing.exchanges}
    for finding in findings:
        if settings := _cure(probing, finding):
            sources = [by_id[name] for name in finding.exchanges[:_RESENT]]
            probes = [
                Probe(finding.id, request, source.notes | {"settings": settings})
                for source in sources
                if (request := _cured(probing, source.request, settings))
            ]
            probing.send(FIX, probes)


def _cure(probing: Probing, finding: Finding) -> dict[str, Any] | None:
    info, params = probing.info, finding.params
    is_generic = info.kind == "openai"  # It may well take the usual extensions.
    if finding.id == "eos-ignored" and params["token"]:  # A baseline from an engine does not know the token.
        if info.can("stop_tokens"):
            return {"stop_tokens": params["end_tokens"]}
        is_visible = any(params["token"] in e.reply.text for e in probing.exchanges if e.id in finding.exchanges)
        if info.can("stop_token_ids") or (is_generic and not is_visible):
            return {"stop_token_ids": params["end_ids"]}
        return {"stop": [params["token"]]} if is_visible and info.can("stop") else None
    if finding.id == "repetition-penalty" and finding.severity == "warning":
        return (
            {params["parameter"]: NEUTRAL[params["parameter"]]} if is_generic or info.can(params["parameter"]) else None
        )
    if finding.id == "run-on" and info.can("stop"):
        return {"stop": [params["stop"]]}
    if finding.id == "chat-template" and finding.severity != "info" and probing.card and info.can("prompt"):
        return _TEMPLATED
    return None


def _cured(probing: Probing, request: Request, settings: dict[str, Any]) -> Request | None:
    if settings is not _TEMPLATED:
        info = probing.info
        only_raw = request.messages and info.can(*settings) and not info.can("messages", *settings)
        return (_cured(probing, request, _TEMPLATED) or request if only_raw else request).but(**settings)
    if not request.messages or not probing.card:
        return None
    return request.but(messages=None, prompt=probing.card.as_raw_prompt(request.messages))


def _resent(evidence: Evidence, finding: Finding) -> list[Exchange]:
    """Those that can be scored, since the others would show no fault either way."""
    return [exchange for exchange, _ in evidence.scored([e for e in evidence.of(FIX) if e.probe == finding.id])]


def _gain(evidence: Evidence, exchanges: list[Exchange], before: Assumption, after: Assumption) -> float:
    comparable = evidence.reference.comparable
    return compare(*([comparable(s) for _, s in evidence.scored(exchanges, a)] for a in (before, after))).gain


def weigh_penalty_fix(evidence: Evidence, findings: Sequence[Finding]) -> Evidence:
    """A penalty that cannot be turned off is the engine's fault, and holds for every later probe too."""
    for finding in findings:
        if finding.id == "repetition-penalty" and (resent := _resent(evidence, finding)):
            forced = evidence.assumption.but(penalty_is_forced=True)
            gain = _gain(evidence, resent, evidence.assumption, forced)
            finding.fix_trial = _trial(resent, cured=gain < 0)
            if gain > 5 and evidence.engine.can(finding.params["parameter"]):
                finding.severity, finding.blame = "error", "engine"
                finding.summary = finding.summary.replace("that was not asked for", "even when asked for none")
            if gain >= 0:
                return evidence.under(forced)
    return evidence


def _trial(resent: list[Exchange], *, cured: bool) -> FixTrial:
    return FixTrial(settings=resent[0].notes["settings"], cured=cured, exchanges=[exchange.id for exchange in resent])


def attach_trials(evidence: Evidence, findings: Sequence[Finding]) -> None:
    for finding in findings:
        resent = _resent(evidence, finding)
        if finding.id in ("top-k", "top-p", "min-p") and finding.params["asked"] is None:
            finding.fix_trial = _spelled_out_trial(evidence, finding, findings)
        elif not resent or finding.fix_trial:
            continue
        elif finding.id == "eos-ignored":
            signs = [stopping.sign_in(evidence, *pair) for pair in evidence.scored(resent)]
            finding.fix_trial = _trial(resent, cured=not any(sign and sign.id.startswith("eos") for sign in signs))
        elif finding.id == "run-on":
            stop = finding.params.get("stop", "")
            cured = [e.reply.finish_reason != "length" and stop not in e.reply.text.strip() for e in resent]
            finding.fix_trial = _trial(resent, cured=any(cured))
        elif finding.id == "chat-template":
            finding.fix_trial = _trial(resent, cured=not evidence.misfits(resent, evidence.assumption.but(edits=())))


def _spelled_out_trial(evidence: Evidence, finding: Finding, findings: Sequence[Finding]) -> FixTrial | None:
    """The sampler check has already sent the neutral value."""
    name = finding.params["parameter"]
    sent = [
        e for e in evidence.of("sampler") if e.probe == SPELLED_OUT and getattr(e.request.settings, name) is not None
    ]
    if not sent or not any(e.probe == PLAIN and e.id in finding.exchanges for e in evidence.of("sampler")):
        return None
    persists = any(other.id == finding.id and sent[0].id in other.exchanges for other in findings)
    settings = {
        key: value for key, value in sent[0].request.settings.given().items() if key in ("top_k", "top_p", "min_p")
    }
    return FixTrial(settings=settings, cured=not persists, exchanges=[exchange.id for exchange in sent])
