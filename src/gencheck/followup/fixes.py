"""Where a request can apply a fix, sends it and sees whether the fault goes away."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks import end_token, sampler
from gencheck.checks.prober import Probe, Prober
from gencheck.records.exchange import FIX, Exchange
from gencheck.records.finding import Finding, FixTrial
from gencheck.records.request import NEUTRAL, Request
from gencheck.scorers.measuring import exceeds_noise, under
from gencheck.scorers.observations import Observations
from gencheck.stats.comparison import gain_in_tokens
from gencheck.stats.thresholds import FORCED_PENALTY_NATS

_RESENT = 3
_PENALTY = "repetition-penalty"
_TRUNCATIONS = {"top-k": "top_k", "top-p": "top_p", "min-p": "min_p"}
_TEMPLATED = {"prompt": "rendered with the model's own template"}

Settings = dict[str, Any]


class _Fix(NamedTuple):
    settings: Callable[[Prober, Finding], Settings | None]
    """None if this engine cannot take it."""
    has_worked: Callable[[Observations, Finding, list[Exchange]], bool]


def _is_generic(prober: Prober) -> bool:
    """An unknown OpenAI-compatible server may well take the usual extensions."""
    return prober.info.kind == "openai"


def _stop_on_the_end_token(prober: Prober, finding: Finding) -> Settings | None:
    info, params = prober.info, finding.params
    if not params.get("token") or "end_ids" not in params:  # A baseline from an engine does not know the token.
        return None
    if info.can("stop_tokens"):
        return {"stop_tokens": params["end_tokens"]}
    is_visible = any(params["token"] in e.reply.text for e in prober.exchanges if e.id in finding.exchanges)
    if info.can("stop_token_ids") or (_is_generic(prober) and not is_visible):
        return {"stop_token_ids": params["end_ids"]}
    return {"stop": [params["token"]]} if is_visible and info.can("stop") else None


def _stops_now(inputs: Observations, _: Finding, resent: list[Exchange]) -> bool:
    problems = [end_token.stop_problem(inputs, *pair) for pair in inputs.scored(resent)]
    return not any(problem and problem.id.startswith("eos") for problem in problems)


def _stop_string(prober: Prober, finding: Finding) -> Settings | None:
    return {"stop": [finding.params["stop"]]} if "stop" in finding.params and prober.info.can("stop") else None


def _meets_the_stop_string(_: Observations, finding: Finding, resent: list[Exchange]) -> bool:
    stop = finding.params.get("stop", "")
    return any(e.reply.finish_reason != "length" and stop not in e.reply.text.strip() for e in resent)


def _own_template(prober: Prober, finding: Finding) -> Settings | None:
    is_about_plain_chats = finding.severity != "info" and "part" not in finding.params
    if not (is_about_plain_chats and prober.card and prober.info.can("prompt")):
        return None
    # A sampled reply would seem to disagree still.
    is_greedy = all(exchange.greedy for exchange in _sources(prober, finding))
    return _TEMPLATED if is_greedy else _TEMPLATED | {"temperature": 0}


def _agrees_now(inputs: Observations, _: Finding, resent: list[Exchange]) -> bool:
    return not exceeds_noise(inputs, resent, inputs.budget.level("noise", tests=1), inputs.hypothesis.but(edits=()))


_FIXES = {
    "eos-ignored": _Fix(_stop_on_the_end_token, _stops_now),
    "run-on": _Fix(_stop_string, _meets_the_stop_string),
    "chat-template": _Fix(_own_template, _agrees_now),
}


def send_fixes(prober: Prober, findings: Sequence[Finding]) -> None:
    for name, fix in _FIXES.items() if not prober.has_no_reference else ():  # Nothing could say that it worked.
        for finding in (finding for finding in findings if finding.id == name):
            if settings := fix.settings(prober, finding):
                _resend(prober, finding, settings)
                break


def _sources(prober: Prober, finding: Finding) -> list[Exchange]:
    by_id = {exchange.id: exchange for exchange in prober.exchanges}
    return [by_id[name] for name in finding.exchanges[:_RESENT]]


def _resend(prober: Prober, finding: Finding, settings: Settings) -> None:
    probes = [
        Probe(finding.id, request, source.notes | {"settings": settings}, derived_from=source.id)
        for source in _sources(prober, finding)
        if (request := _with_fix(prober, source.request, settings))
    ]
    prober.send(FIX, probes, alone=True)


def _with_fix(prober: Prober, request: Request, settings: Settings) -> Request | None:
    values = {name: value for name, value in settings.items() if name not in _TEMPLATED}
    if values != settings:
        return _rendered(prober, request.but(**values))
    only_raw = prober.info.can(*values) and not prober.info.can("messages", *values)
    return (_rendered(prober, request) or request if only_raw else request).but(**values)


def _rendered(prober: Prober, request: Request) -> Request | None:
    if not request.messages or request.images or not prober.card:
        return None
    return request.as_raw(prober.card.as_raw_prompt(request.messages, request.template_arguments))


def _resent(inputs: Observations, finding: Finding) -> list[Exchange]:
    """Those that can be scored, since the others would show no fault either way."""
    return [exchange for exchange, _ in inputs.scored([e for e in inputs.of(FIX) if e.probe == finding.id])]


def _trial(resent: list[Exchange], *, cured: bool) -> FixTrial:
    return FixTrial(settings=resent[0].notes["settings"], cured=cured, exchanges=[exchange.id for exchange in resent])


def send_neutral_penalty(prober: Prober, diagnosis: Diagnosis) -> None:
    """With any other that fits the tokens alike."""
    for finding in diagnosis.findings if diagnosis.inputs.hypothesis.hidden_penalty else ():
        if finding.id == _PENALTY and finding.severity == "warning":
            names = [finding.params["parameter"], *finding.params.get("alike", ())]
            if _is_generic(prober) or prober.info.can(*names):
                _resend(prober, finding, {name: NEUTRAL[name] for name in names})


def with_penalty_settled(diagnosis: Diagnosis, exchanges: Sequence[Exchange]) -> Diagnosis:
    """This fix is part of the calibration: a penalty that cannot be turned off holds for every later probe too."""
    inputs = diagnosis.inputs.with_exchanges(exchanges)
    penalty = next((finding for finding in diagnosis.findings if finding.id == _PENALTY), None)
    if not penalty or not inputs.hypothesis.hidden_penalty or not (resent := _resent(inputs, penalty)):
        return replace(diagnosis, inputs=inputs)
    forced = inputs.hypothesis.but(penalty_is_forced=True)
    gain = gain_in_tokens(*(inputs.noise_rows(resent, each) for each in (inputs.hypothesis, forced)))
    settled = penalty.model_copy(update={"fix_trial": _trial(resent, cured=gain < 0)})
    if gain > FORCED_PENALTY_NATS and inputs.engine.can(penalty.params["parameter"]):
        settled.severity, settled.blame = "error", "engine"
        settled.summary = penalty.summary.replace("that was not asked for", "even when asked for none")
    findings = tuple(settled if finding is penalty else finding for finding in diagnosis.findings)
    return replace(diagnosis, inputs=under(inputs, forced, inputs.excluded) if gain >= 0 else inputs, findings=findings)


def attach_trials(inputs: Observations, findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.id in _TRUNCATIONS and finding.params.get("asked") is None:
            finding.fix_trial = _neutral_value_trial(inputs, finding, findings) or finding.fix_trial
        elif finding.id in _FIXES and "part" not in finding.params and (resent := _resent(inputs, finding)):
            finding.fix_trial = _trial(resent, cured=_FIXES[finding.id].has_worked(inputs, finding, resent))


def _neutral_value_trial(inputs: Observations, finding: Finding, findings: Sequence[Finding]) -> FixTrial | None:
    """The sampler check has already sent it."""
    asked, name = inputs.of(sampler.NAME), _TRUNCATIONS[finding.id]
    sent = [e for e in asked if e.probe == sampler.SPELLED_OUT and getattr(e.request.settings, name) is not None]
    if not sent or not any(e.probe == sampler.PLAIN and e.id in finding.exchanges for e in asked):
        return None
    persists = any(other.id == finding.id and sent[0].id in other.exchanges for other in findings)
    settings = {key: value for key, value in sent[0].request.settings.given().items() if key in _TRUNCATIONS.values()}
    return FixTrial(settings=settings, cured=not persists, exchanges=[exchange.id for exchange in sent])
