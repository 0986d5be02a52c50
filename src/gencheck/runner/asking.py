"""The first requests: the user's own case, then the built-in greedy probes."""

from gencheck.checks import agreement, text
from gencheck.checks.probing import Probe, Probing
from gencheck.checks.table import named
from gencheck.engines.transport import is_local
from gencheck.model.card import ModelCard
from gencheck.records.errors import EngineError
from gencheck.records.exchange import OWN_CASE
from gencheck.records.request import DEFAULT_MAX_TOKENS, Request
from gencheck.runner.model_side import ModelSide
from gencheck.runner.options import Options
from gencheck.runner.walking import BaselineSide
from gencheck.scorers.evidence import Evidence

_BEFORE_STOPPING_EARLY, _WATCHED = 8, 16


def as_meant(request: Request, card: ModelCard | None, *, raw: bool, chats: bool) -> Request:
    """Plain text for a chat model is a user's message. Text that is already templated stays as it is."""
    if raw or not chats or request.prompt is None or request.prompt_ids or (card and card.is_templated(request.prompt)):
        return request
    return request.but(prompt=None, messages=Request.chat(request.prompt).messages)


def ask_first(probing: Probing, side: ModelSide, options: Options) -> None:
    if isinstance(side, BaselineSide):
        side.walk(probing)
        _require_an_answer(probing)
        return
    announced: set[str] = set()
    target = probing.info.target

    def after_reply() -> None:
        side.catch_up(probing.exchanges, is_local(target) or "://" not in target)
        ends = probing.card.end_tokens if probing.card else {}
        # The latest replies are enough, and keep a long list of prompts from being read over and over.
        for finding in text.beyond_doubt(Evidence(probing.exchanges[-_WATCHED:], probing.info, end_tokens=ends)):
            if finding.id not in announced:
                announced.add(finding.id)
                probing.listener.found(finding)

    probing.after_reply = after_reply
    probing.send(OWN_CASE, _own_probes(probing, options))
    if list(options.only) != [OWN_CASE]:
        probes = _built_in(probing, options)
        first = len(probes) if probing.info.slow_to_launch else _BEFORE_STOPPING_EARLY
        probing.send(agreement.NAME, probes[:first])
        _require_an_answer(probing)
        if "constant-token" not in announced or options.collect_only:
            probing.send(agreement.NAME, probes[first:])
    probing.after_reply = lambda: None
    _require_an_answer(probing)


def ask_remaining_probes(probing: Probing, options: Options) -> bool:
    """After an early stop, if the reference turns out to write the same as the engine."""
    asked = {exchange.probe for exchange in probing.exchanges if exchange.check == agreement.NAME}
    evidence = probing.evidence
    if options.baseline or not asked or not evidence or not evidence.scorer:
        return False
    remaining = [probe for probe in _built_in(probing, options) if probe.name not in asked]
    if not remaining or any(finding.severity == "error" for finding in text.judge(evidence).findings):
        return False
    return bool(probing.send(agreement.NAME, remaining))


def _built_in(probing: Probing, options: Options) -> list[Probe]:
    probes = agreement.probes(probing.card, probing.seed, probing.info, deep=probing.deep)
    only_to_calibrate = options.only and all(check.depth != "quick" for check in named(options.only))
    return probes[: len(probes) // 2 + 1] if only_to_calibrate else probes


def _own_probes(probing: Probing, options: Options) -> list[Probe]:
    probes = []
    for number, given in enumerate(options.requests, 1):
        request = as_meant(given, probing.card, raw=options.raw, chats=probing.chats)
        if probing.card:
            probing.card.prompt_ids(request)  # A chat that the model cannot render is refused here.
        if request.settings.max_tokens is None:
            request = request.but(max_tokens=DEFAULT_MAX_TOKENS)
        offered = {name for names in probing.info.offers.values() for name in names}
        if lacking := sorted(set(request.settings.given()) - offered - {"temperature", "max_tokens"}):
            probing.listener.note(f"{probing.info.name} may not take {', '.join(lacking)}.")
        probes += [Probe(f"prompt {number}", request)] * options.repeat
    return probes


def _require_an_answer(probing: Probing) -> None:
    if probing.exchanges and all(exchange.reply.refused for exchange in probing.exchanges):
        error, status = probing.exchanges[0].reply.error or "", probing.exchanges[0].reply.error_status
        step = "check the URL" if status in (404, 405) else "see its log"
        if "model" in error.lower():
            step = "set --served-name to the name that it serves"
        elif status == 429:
            step = "try again when it is less busy"
        raise EngineError(f"{probing.info.target} refused every request ({error}); {step}.")
