"""A run without the user's own prompts and replies. The built-in probes hold nothing private."""

import re

from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import REDACTED, Exchange, Reply
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.records.run import Run

_QUOTED = re.compile(r"(?<!\w)'.*'(?!\w)|\".*\"")


def redacted(run: Run) -> Run:
    run = run.model_copy(deep=True)
    own_prompts = {exchange.request.text for exchange in run.exchanges if exchange.is_own}
    # A fix is tried on the same prompt, which may have been put in a template.
    private = {
        exchange.id
        for exchange in run.exchanges
        if exchange.is_own or (exchange.check == "fix" and any(p in exchange.request.text for p in own_prompts))
    }
    run.exchanges = [_emptied(exchange) if exchange.id in private else exchange for exchange in run.exchanges]
    for finding in run.findings:
        if private & set(finding.exchanges) or run.command == "audit":
            _redact_finding(finding, private)
        if private:  # The shortest prompt is shown, which may be the user's.
            finding.evidence.prompts = None
    for case in run.cases:
        case.prompt = REDACTED
    if private:
        run.differences = [d for d in run.differences if d.what not in ("bos", "chat-template", "tokenizer")]
    run.unreadable = [line.partition(": ")[0] for line in run.unreadable]
    run.against = run.against and redacted(run.against)
    return run


def _emptied(exchange: Exchange) -> Exchange:
    settings = exchange.request.settings.model_copy(update={"stop": None, "json_schema": None})
    counts = exchange.reply.model_dump(
        include={"finish_reason", "prompt_tokens", "completion_tokens", "seconds", "refused"}
    )
    reply = Reply(text=REDACTED, error=exchange.reply.error and REDACTED, **counts)
    return Exchange(
        id=exchange.id, check=exchange.check, request=Request(prompt=REDACTED, settings=settings), reply=reply
    )


def _redact_finding(finding: Finding, private: set[str]) -> None:
    spot = finding.evidence.spot
    if (spot.exchange if spot else next(iter(finding.exchanges), None)) in private:
        finding.evidence.spot = finding.reproduction = None
    if CATALOGUE[finding.id].topic == "Text":
        finding.summary = _QUOTED.sub(REDACTED, finding.summary)
        finding.params.pop("token", None)
    if finding.id == "engine-error":
        finding.summary = CATALOGUE[finding.id].meaning
