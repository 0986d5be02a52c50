"""For each fault, a request that shows it: shrunk against the live engine when that is wanted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from gencheck.causes.search_round import compare
from gencheck.checks import end_token, own_requests
from gencheck.checks.defects.replies import defect_in
from gencheck.checks.prober import Prober
from gencheck.model.template import TemplateRefuses
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import MAIN_CHECKS, Exchange
from gencheck.records.finding import Finding, Reproduction
from gencheck.records.request import Request
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.judge_input import JudgeInput
from gencheck.stats.thresholds import EARLY_END_PROBABILITY

SHRINK = "shrink"
_MOST_REQUESTS, _MOST_FINDINGS = 14, 3
_TOKENS_AFTER_THE_END = 6

Sighting = tuple[int, str | None]
"""How many tokens it takes to see the fault, and the text that should have come instead."""


def attach(findings: Sequence[Finding], inputs: JudgeInput) -> None:
    for finding, exchange in _with_examples(findings, inputs):
        spot = finding.evidence.spot
        expected = f"{spot.before}{spot.expected}" if spot and spot.expected and finding.id[:3] != "eos" else None
        finding.reproduction = finding.reproduction or _reproduction(inputs, exchange, expected)


def shrink(findings: Sequence[Finding], inputs: JudgeInput, prober: Prober) -> None:
    for finding, exchange in _with_examples(findings, inputs)[:_MOST_FINDINGS]:
        can_shrink = exchange.check in MAIN_CHECKS and exchange.greedy and not own_requests.applies_to(exchange)
        if (
            can_shrink
            and not exchange.request.images
            and (found := _shrunk(prober, exchange, partial(_sighting, inputs, finding)))
        ):
            finding.reproduction = _reproduction(inputs, *found).model_copy(update={"shrunk": True})


def _with_examples(findings: Sequence[Finding], inputs: JudgeInput) -> list[tuple[Finding, Exchange]]:
    by_id = {exchange.id: exchange for exchange in inputs.exchanges}
    return [(f, by_id[f.example]) for f in findings if f.severity != "info" and f.example and f.example in by_id]


def _reproduction(inputs: JudgeInput, exchange: Exchange, expected: str | None) -> Reproduction:
    request, reply, card = exchange.request, exchange.reply, inputs.card
    found = Reproduction(
        request=request, call=reply.call, seen=reply.error or reply.message.in_words, expected=expected
    )
    if card and request.messages:
        with suppress(TemplateRefuses):
            found.rendered = card.as_raw_prompt(request.messages, request.template_arguments)
    return found


def _sighting(inputs: JudgeInput, finding: Finding, exchange: Exchange) -> Sighting | None:
    scores = inputs.scores(exchange, NO_FAULT)
    if CATALOGUE[finding.id].topic == "Text" or not scores:
        defect = defect_in(exchange, tuple(inputs.end_tokens.values()))
        is_models = scores and scores.margins[scores.usable].max(initial=0) < inputs.calibration.warn_at * 4
        if not defect or defect.id != finding.id or is_models:
            return None
        return max(24, (exchange.token_limit or 0) // 2), None
    text = inputs.reference.text
    if CATALOGUE[finding.id].topic == "Stopping":
        problem = end_token.stop_problem(inputs, exchange, scores)
        if not problem or problem.id[:3] != finding.id[:3] or problem.chance > EARLY_END_PROBABILITY:
            return None
        return problem.row + _TOKENS_AFTER_THE_END, text(scores.output[: problem.row]) if problem.id[
            :3
        ] == "eos" else None
    # A token that is clearly not the model's, and that the named cause accounts for.
    assumed = inputs.scores(exchange)
    clear = scores.usable & (scores.margins > max(0.25, 3 * min(inputs.calibration.noise, inputs.calibration.warn_at)))
    if assumed and finding.is_cause:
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


def _shrunk(
    prober: Prober, start: Exchange, shows: Callable[[Exchange], Sighting | None]
) -> tuple[Exchange, str | None] | None:
    quiet = replace(prober, exchanges=[], without_reply=[])  # These requests are no evidence, so no run keeps them.
    best, sighting = start, shows(start)
    if not sighting:
        return None
    options = _smaller(best.request)
    while len(quiet.exchanges) < _MOST_REQUESTS and (request := next(options, None)):
        exchange = quiet.send_one(SHRINK, "smaller", request)
        if exchange.answered and (found := shows(exchange)):
            best, sighting, options = exchange, found, _smaller(exchange.request)
    short = quiet.send_one(SHRINK, "shorter", best.request.but(max_tokens=min(sighting[0], best.token_limit or 10**9)))
    if short.answered and (found := shows(short)):
        best, sighting = short, found
    return best, sighting[1]
