"""max_tokens at and around the natural end, a long repeat of one token that is asked for, and the usage counts."""

from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import Request
from gencheck.records.scores import Scores
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations, Scored
from gencheck.scorers.spots import spot_at
from gencheck.stats.thresholds import CUT_SHORT_SHARE

NAME = "limits"

_RUN_TOKENS = 56
_SHORTEST_USEFUL_REPLY = 12  # Characters. A shorter one leaves no room for limits before its end.
_RUN = "a long run"


def runs(recipe: Recipe) -> list[Probe]:
    units = (" 0", "0", " na") if recipe.deep else ("0", " na")
    return [Probe(_RUN, Request.raw(f"Output:{unit * 100}", temperature=0, max_tokens=_RUN_TOKENS)) for unit in units]


def ask(prober: Prober) -> None:
    if not prober.info.can("max_tokens"):
        raise Skip("the engine takes no max_tokens")
    ended = [e for e in prober.sent("agreement") if e.reply.finish_reason == "stop" and e.reply.text.strip()]
    probes = []
    for exchange in sorted(ended, key=lambda e: (len(e.reply.text) < _SHORTEST_USEFUL_REPLY, len(e.reply.text)))[
        : 3 if prober.deep else 1
    ]:
        count = (
            len(prober.card.vocabulary.encode_continuation(exchange.reply.text))
            if prober.card
            else max(1, (exchange.reply.completion_tokens or 5) - 1)
        )
        limits = sorted({1, max(1, count - 2), count, count + 1, count + 3})
        probes += [Probe("around the end", exchange.request.but(max_tokens=limit)) for limit in limits]
    if not probes:
        probes += [
            Probe("cut short", e.request.but(max_tokens=n)) for e in prober.sent("agreement")[:1] for n in (1, 7)
        ]
    # A penalty would rightly end the run, so the settings are spelled out.
    probes += [Probe(_RUN, prober.with_neutral_settings(run.request)) for run in prober.planned(NAME, runs)]
    prober.send(NAME, probes)


def judge(inputs: Observations) -> Judgement:
    scored = inputs.scored(answered_by(inputs, NAME))
    findings = [found for pair in scored if (found := _problem(inputs, *pair))]
    findings = findings or _aborted_runs(inputs)
    counted = _counted(inputs, scored + inputs.scored(inputs.of("agreement")))
    reached = sum(e.reply.finish_reason == "length" or scores.count >= (e.token_limit or 0) for e, scores in scored)
    checked = f"{len(scored)} limits, of which {reached} were reached" + ", and the usage counts" * bool(counted)
    judgement = Judgement(checked, findings + _usage(counted))
    return judgement.unless_shown(reached, "no reply that could be replayed came to its limit")


def _aborted_runs(inputs: Observations) -> list[Finding]:
    """With no reference: a reply that the model ends has a finish reason, if the engine's others do."""
    has_reasons = inputs.main_replies and all(exchange.reply.finish_reason for exchange in inputs.main_replies)
    runs = [e for e in inputs.of(NAME) if e.probe == _RUN and e.reply.text and not e.reply.finish_reason]
    if inputs.knows_the_model or not (has_reasons and runs):
        return []
    count = runs[0].reply.completion_tokens
    summary = f"The engine cuts off a repeat of one token{f' after {count}' * bool(count)}, and gives no finish reason."
    return [finding("early-stop", summary, runs, value=count)]


def _problem(inputs: Observations, exchange: Exchange, scores: Scores) -> Finding | None:
    reply, limit = exchange.reply, exchange.token_limit or 0
    spot = spot_at(inputs, exchange, scores, min(scores.count, limit))
    if scores.count > limit + 1 + (0 if reply.token_ids else limit // 4):
        summary = f"The engine writes {scores.count} tokens when max_tokens is {limit}."
        return finding("parameter-ignored", summary, [exchange], spot=spot, parameter="max_tokens", value=scores.count)
    goes_on = (
        inputs.reference.first_end(scores) is None and scores.end_lead[-1] < -inputs.calibration.decisive_margin - 2
    )
    if not goes_on or not scores.knows(scores.count) or not scores.usable[:-1].all() or inputs.calibration.is_too_noisy:
        return None
    measure = Measure(name="the end token's probability there", value=float(scores.end_probability[-1]))
    if exchange.probe == _RUN and scores.count < CUT_SHORT_SHARE * limit and reply.finish_reason != "length":
        summary = f"The engine cuts off a repeat of one token after {scores.count} of {limit}; the model would go on."
        return finding("early-stop", summary, [exchange], spot=spot, measures=[measure], value=scores.count)
    if (
        scores.count >= limit
        and reply.finish_reason == "stop"
        and inputs.reference.piece(scores.top_ids[-1, 0]).strip()
    ):
        summary = "The engine reports the finish reason stop for a reply that max_tokens cut off."
        return finding("finish-reason", summary, [exchange], spot=spot, measures=[measure], value=limit)
    return None


def _counted(inputs: Observations, scored: list[Scored]) -> list[Scored]:
    counted = [(e, s) for e, s in scored if e.reply.completion_tokens is not None and s.usable[:-1].all()]
    return counted if inputs.engine.counts_are_exact else []


def _usage(counted: list[Scored]) -> list[Finding]:
    """Whether the end token counts is a convention, and a text may be tokenised in more than one way."""
    wrong = [(e, s) for e, s in counted if abs((e.reply.completion_tokens or 0) - s.count) > 2 + s.count // 10]
    if len(wrong) < max(3, len(counted) / 2):
        return []
    exchange, scores = wrong[0]
    summary = f"The engine counts {exchange.reply.completion_tokens} completion tokens for a reply of {scores.count}."
    involved = [exchange for exchange, _ in wrong]
    return [
        finding(
            "usage", summary, involved, severity="warning", out_of=len(counted), value=exchange.reply.completion_tokens
        )
    ]


CHECK = Check(
    NAME,
    ("usage", "early-stop", "finish-reason", "parameter-ignored:max_tokens"),
    judge,
    ask,
    probes=runs,
    needs_training=True,
)
