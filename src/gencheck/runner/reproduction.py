"""For each fault, a request that shows it: shrunk against the live engine when that is wanted."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gencheck.checks import stopping
from gencheck.checks.probing import Probing
from gencheck.checks.text import defect_in
from gencheck.diagnosis.trial import compare
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Reproduction
from gencheck.records.request import Request
from gencheck.records.run import Run
from gencheck.scorers.assumption import DECLARED
from gencheck.scorers.evidence import ORDINARY, Evidence

SHRINK = "shrink"
_MOST_REQUESTS, _MOST_FINDINGS = 14, 3
_TOKENS_AFTER_THE_END = 6

Sighting = tuple[int, str | None]
"""How many tokens it takes to see the fault, and the text that should have come instead."""


def attach(run: Run, evidence: Evidence, probing: Probing | None) -> None:
    by_id = {exchange.id: exchange for exchange in run.exchanges}
    for place, finding in enumerate(f for f in run.findings if f.severity != "info" and f.exchanges):
        spot = finding.evidence.spot
        exchange = by_id[spot.exchange if spot else finding.exchanges[0]]
        expected = f"{spot.before}{spot.expected}" if spot and spot.expected else None
        finding.reproduction = _reproduction(exchange, expected if finding.id[:3] != "eos" else None)
        if probing and place < _MOST_FINDINGS and exchange.check in ORDINARY and exchange.greedy:
            finding.reproduction = (
                _shrunk(probing, exchange, partial(_sighting, evidence, finding)) or finding.reproduction
            )
        card, request = evidence.scorer and evidence.scorer.card, finding.reproduction.request
        if card and card.template and request.messages:
            finding.reproduction.rendered = card.as_raw_prompt(request.messages)


def _reproduction(exchange: Exchange, expected: str | None, *, shrunk: bool = False) -> Reproduction:
    reply = exchange.reply
    seen = reply.error or reply.text
    return Reproduction(request=exchange.request, call=reply.call, seen=seen, expected=expected, shrunk=shrunk)


def _sighting(evidence: Evidence, finding: Finding, exchange: Exchange) -> Sighting | None:
    scores = evidence.scores(exchange, DECLARED)
    if CATALOGUE[finding.id].topic == "Text" or not scores:
        defect = defect_in(exchange, tuple(evidence.end_tokens.values()))
        is_models = scores and scores.margins[scores.usable].max(initial=0) < evidence.allowance.limit * 4
        if not defect or defect.id != finding.id or is_models:
            return None
        return max(24, (exchange.token_limit or 0) // 2), None
    text = evidence.reference.text
    if CATALOGUE[finding.id].topic == "Stopping":
        sign = stopping.sign_in(evidence, exchange, scores)
        if not sign or sign.id[:3] != finding.id[:3] or sign.chance > 0.05:
            return None
        return sign.row + _TOKENS_AFTER_THE_END, text(scores.output[: sign.row]) if sign.id[:3] == "eos" else None
    # A token that is clearly not the model's, and that the named cause accounts for.
    assumed = evidence.scores(exchange)
    clear = scores.usable & (scores.margins > max(0.25, 3 * min(evidence.noise, evidence.allowance.limit)))
    if assumed and "gain" in finding.params:
        clear &= assumed.margins < scores.margins / 4
        if compare([scores], [assumed]).gain < 0:
            return None
    if not clear.any():
        return None
    row = int(np.argmax(clear))
    return row + 1, text([*scores.output[:row], int(scores.top_ids[row, 0])])


def _smaller(request: Request) -> Iterator[Request]:
    """Fewer turns, then fewer words. A templated prompt is left whole."""
    messages = request.messages or []
    if len(messages) > 1:
        yield request.but(messages=messages[-1:])
    words = (messages[-1].content if messages else request.prompt or "").split(" ")
    if request.prompt_ids or any("<" in word for word in words):
        return
    half, quarter = len(words) // 2, len(words) // 4
    for kept in (words[:half], words[half:], words[: len(words) - quarter], words[quarter:]):
        if 0 < len(kept) < len(words) and (text := " ".join(kept).strip()):
            last = [messages[-1].model_copy(update={"content": text})] if messages else None
            yield request.but(messages=[*messages[:-1], *last]) if last else request.but(prompt=text)


def _shrunk(probing: Probing, start: Exchange, shows: Callable[[Exchange], Sighting | None]) -> Reproduction | None:
    quiet = replace(probing, exchanges=[])  # These requests are no evidence, so the run does not keep them.
    best, sighting = start, shows(start)
    if not sighting:
        return None
    options = _smaller(best.request)
    while len(quiet.exchanges) < _MOST_REQUESTS and (request := next(options, None)):
        exchange = quiet.send_one(SHRINK, "smaller", request)
        if exchange.answered and (found := shows(exchange)):
            best, sighting, options = exchange, found, _smaller(exchange.request)
    short = quiet.send_one(SHRINK, "shorter", best.request.but(max_tokens=min(sighting[0], best.token_limit or 10**9)))
    probing.seconds_waited = quiet.seconds_waited
    if short.answered and (found := shows(short)):
        best, sighting = short, found
    return _reproduction(best, sighting[1], shrunk=True)
