"""For each fault, a request that shows it. It has its HTTP call only if a healthy engine answers it otherwise."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from gencheck.checks.prober import Prober
from gencheck.followup.sure_places import Place, sure_places
from gencheck.model.template import TemplateRefuses
from gencheck.records.exchange import MAIN_CHECKS, Exchange
from gencheck.records.finding import Finding, Reproduction
from gencheck.records.request import Request
from gencheck.scorers.observations import Observations

SHRINK = "shrink"
_MOST_PLACES, _MOST_REQUESTS, _MOST_FINDINGS, _MOST_REPLIES = 4, 14, 3, 60
# The reply breaks a rule of the API, which holds whatever the model writes.
_BY_A_RULE = (
    "tool-call",
    "reasoning",
    "stop-string",
    "stream-mismatch",
    "finish-reason",
    "usage",
    "engine-error",
    "refused",
)
_RULES_OF_PARAMETERS = (
    "max_tokens",
    "response_format",
    "ignore_eos",
    "min_tokens",
    "logit_bias",
    "n",
    "tool_choice",
    "parallel_tool_calls",
)
_NEVER_GREEDY_TEXT = ("constant-token", "salad", "leaked-token", "eos-padding")
# One request does not show these.
_NOT_IN_ONE_REPLY = (
    "temperature",
    "top-k",
    "top-p",
    "min-p",
    "batching",
    "cache",
    "wrong-reply",
    "intermittent",
    "logprobs",
    "parameter-ignored",
)


def _breaks_a_rule(finding: Finding) -> bool:
    is_about_rendering = finding.id == "chat-template" and finding.params.get("part") not in (None, "images")
    is_a_parameter = finding.id == "parameter-ignored" and finding.params.get("parameter") in _RULES_OF_PARAMETERS
    return finding.id in _BY_A_RULE or is_about_rendering or is_a_parameter


def attach(findings: Sequence[Finding], inputs: Observations) -> None:
    for finding, exchange in _with_examples(findings, inputs):
        spot, shown = finding.evidence.spot, _reproduction(inputs, exchange)
        if _breaks_a_rule(finding):
            shown.expected = f"{spot.before}{spot.expected}" if spot and spot.expected else None
        elif not (finding.id in _NEVER_GREEDY_TEXT and exchange.greedy):
            shown.call, shown.may_mislead = None, True
        finding.reproduction = finding.reproduction or shown


def confirm(findings: Sequence[Finding], inputs: Observations, prober: Prober, *, shrink: bool) -> None:
    """Looks for a request with one right reply, and sends it to see that the engine gives another."""
    if not inputs.knows_the_model or (prober.info.slow_to_launch and not shrink):
        return
    quiet = replace(prober, exchanges=[], without_reply=[])  # These requests are no evidence, so no run keeps them.
    wanted = [
        (f, e) for f, e in _with_examples(findings, inputs) if not (_breaks_a_rule(f) or f.id in _NOT_IN_ONE_REPLY)
    ]
    for finding, example in [pair for pair in wanted if not (pair[0].reproduction and pair[0].reproduction.is_exact)][
        :_MOST_FINDINGS
    ]:
        side = next(side for side in inputs.sides if side.covers(example))
        named = [exchange for exchange in inputs.exchanges if exchange.id in finding.exchanges]
        replies = {e.id: e for e in (*named, *(side.main_replies if example.check in MAIN_CHECKS else ()))}
        places = [place for e in list(replies.values())[:_MOST_REPLIES] for place in sure_places(side, finding, e)]
        places.sort(key=lambda place: (not place.is_from_the_start, -place.lead))
        if found := next(filter(None, (_seen_at(quiet, place) for place in places[:_MOST_PLACES])), None):
            exchange, place = _shrunk(quiet, side, finding, *found) if shrink else found
            fields = {"expected": place.expected, "is_exact": True, "shrunk": shrink}
            finding.reproduction = _reproduction(inputs, exchange).model_copy(update=fields)


def _seen_at(prober: Prober, place: Place) -> tuple[Exchange, Place] | None:
    exchange = prober.send_one(SHRINK, "a sure place", place.request)
    is_the_same_prompt = bool(place.request.messages) or not exchange.request.messages
    is_wrong = exchange.answered and exchange.reply.text.strip() != place.expected.strip()
    return (exchange, place) if is_the_same_prompt and is_wrong else None


def _with_examples(findings: Sequence[Finding], inputs: Observations) -> list[tuple[Finding, Exchange]]:
    by_id = {exchange.id: exchange for exchange in inputs.exchanges}
    return [(f, by_id[f.example]) for f in findings if f.severity != "info" and f.example and f.example in by_id]


def _reproduction(inputs: Observations, exchange: Exchange) -> Reproduction:
    request, reply, card = exchange.request, exchange.reply, inputs.card
    seen = reply.error or reply.message.in_words
    found = Reproduction(request=request, call=reply.call, seen=seen)
    if card and request.messages:
        with suppress(TemplateRefuses):
            found.rendered = card.as_raw_prompt(request.messages, request.template_arguments)
    return found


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
    prober: Prober, inputs: Observations, finding: Finding, best: Exchange, place: Place
) -> tuple[Exchange, Place]:
    """A baseline knows no other prompt, and an image costs too much to send again and again."""
    if not inputs.reference.scores_any_text or best.request.images or not best.request.is_plain:
        return best, place
    options, last = _smaller(best.request), len(prober.exchanges) + _MOST_REQUESTS
    while len(prober.exchanges) < last and (request := next(options, None)):
        tried = prober.send_one(SHRINK, "smaller", request)
        smaller = next((each for each in sure_places(inputs, finding, tried) if each.is_from_the_start), None)
        if smaller and (found := _seen_at(prober, smaller)):
            (best, place), options = found, _smaller(request)
    return best, place
