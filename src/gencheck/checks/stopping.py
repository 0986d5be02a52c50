"""Does the engine stop where the model does, and say truly why it stopped?"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.records.exchange import OWN_CASE, Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.scores import Scores
from gencheck.scorers.evidence import Evidence, prompt_key
from gencheck.stats import budget

NAME = "stopping"

# Rounding shifts the end token's logit alike everywhere, so no single reply is surer than this.
_SUREST_REPLY = 0.01
_STOP_STRINGS = ("\n\n\n", "\nQ:", "\nUser:", "\ndef ", "\nclass ", "\n#", "\n\n", "\n")


@dataclass(frozen=True)
class Sign:
    """Something wrong with the end of one reply."""

    id: str
    exchange: Exchange
    scores: Scores
    row: int
    chance: float
    """That a healthy engine would do it."""
    summary: str


def judge(evidence: Evidence) -> Judgement:
    scored = evidence.scored(evidence.ordinary)
    if not scored:
        raise Skip("no reply with a known prompt could be replayed")
    signs: dict[str, list[Sign]] = defaultdict(list)
    for exchange, scores in scored:
        if sign := sign_in(evidence, exchange, scores):
            signs[sign.id].append(sign)
    stopped = [e for e, scores in scored if _stopped_rightly(evidence, e, scores) and _end_is_known(evidence, scores)]
    if "eos-ignored" in signs:  # Where a stripped token could not be placed, the same fault looks like the other.
        signs["eos-ignored"] += signs.pop("eos-suppressed", [])
    findings = [
        _finding(evidence, group, len(scored))
        for group in signs.values()
        if _is_certain(group, len(stopped), len(scored))
    ]
    if not findings:
        findings = _model_goes_on(evidence, scored)
    if not findings and not stopped:
        raise Skip("no reply came to a place where the model wants to stop")
    return Judgement(f"{len(stopped)} of {len(scored)} replies stopped where the model does", findings)


def _is_certain(signs: list[Sign], right_stops: int, replies: int) -> bool:
    chances = {prompt_key(sign.exchange): sign.chance for sign in signs}
    # Among many replies a few will look odd. A miss counts against all the chances to miss.
    tries = len(signs) + right_stops
    ways = math.lgamma(tries + 1) - math.lgamma(len(signs) + 1) - math.lgamma(right_stops + 1)
    log_chance = sum(math.log(max(chance, 1e-300)) for chance in chances.values())
    return log_chance + ways < -budget.nats("stopping") + (0 if replies > 1 else 4)


def _was_cut_by_limit(evidence: Evidence, exchange: Exchange, scores: Scores) -> bool:
    used = max(exchange.reply.completion_tokens or 0, scores.count)
    context = min(
        evidence.engine.context_limit or 10**9, getattr(evidence.reference.card, "context_length", 0) or 10**9
    )
    slack = 0 if exchange.reply.token_ids else 1 + used // 20
    return used + slack >= (exchange.token_limit or 10**9) or len(scores.prompt) + used + slack + 8 >= context


def _end_row(evidence: Evidence, scores: Scores) -> int:
    end = evidence.reference.first_end(scores)
    return scores.count if end is None else end


def _end_is_known(evidence: Evidence, scores: Scores) -> bool:
    return scores.knows(_end_row(evidence, scores))


def _stopped_rightly(evidence: Evidence, exchange: Exchange, scores: Scores) -> bool:
    row = _end_row(evidence, scores)
    ended = row >= scores.count - 1 and exchange.reply.finish_reason != "length"
    return bool(ended and scores.end_lead[row] > -evidence.firm and not _was_cut_by_limit(evidence, exchange, scores))


def _miss_chance(evidence: Evidence, exchange: Exchange, lead: float) -> float:
    """That a healthy engine passes over a token that leads by this much."""
    settings = exchange.request.settings
    heat = 0 if exchange.greedy else 1.0 if settings.temperature is None else settings.temperature
    return 1 / (1 + math.exp(min(50, max(-50, lead / math.hypot(evidence.tolerance, 1.3 * heat)))))


def sign_in(evidence: Evidence, exchange: Exchange, scores: Scores) -> Sign | None:
    return (
        _past_the_end(evidence, exchange, scores)
        or _missed_end(evidence, exchange, scores)
        or _wrong_end(evidence, exchange, scores)
    )


def _past_the_end(evidence: Evidence, exchange: Exchange, scores: Scores) -> Sign | None:
    reference, reply = evidence.reference, exchange.reply
    row = _end_row(evidence, scores)
    if row == scores.count:
        # The text ends where the model does, yet the engine counted on to its limit.
        unseen = (reply.completion_tokens or 0) - scores.count if evidence.engine.counts_are_exact else 0
        if reply.finish_reason == "length" and unseen > 3 and scores.end_lead[row] > 0 and scores.usable[:-1].all():
            summary = f"The engine went on for {unseen} unseen tokens after the model's end token {{token}}."
            return Sign("eos-ignored", exchange, scores, row, _SUREST_REPLY, summary)
        return None
    rest = scores.output[row + 1 :]
    if not reference.text(rest).strip() and not (reply.token_ids and len(rest) > 1):
        return None
    # In a text, the token's name may have been spelled out, as when the prompt asks about it.
    is_fact = bool(reply.token_ids) or (row not in scores.hidden and scores.end_lead[row] > -evidence.firm)
    if not is_fact and row not in scores.hidden:
        return None
    if all(token in reference.end_tokens or token == reference.pad_id for token in rest) or (
        len(rest) > 3 and len(set(rest)) == 1 and scores.margins[row + 1] > evidence.firm
    ):
        summary = "The reply ends rightly at its end token {token}, but is then padded up to the limit."
        return Sign("eos-padding", exchange, scores, row, 0, summary)
    shown = "" if reference.end_tokens[scores.output[row]] in reply.text else ", which does not show in the text,"
    summary = f"The model wrote its end token {{token}}{shown} and the engine went on generating."
    return Sign("eos-ignored", exchange, scores, row, 0 if is_fact else _SUREST_REPLY, summary)


def _missed_end(evidence: Evidence, exchange: Exchange, scores: Scores) -> Sign | None:
    rows = np.flatnonzero(
        scores.usable & (scores.end_lead > 0) & (np.arange(len(scores.tokens)) < _end_row(evidence, scores))
    )
    chance = math.prod(_miss_chance(evidence, exchange, scores.end_lead[row]) for row in rows)
    # An engine that ended the reply after all does not suppress the token.
    has_ended = exchange.reply.finish_reason == "stop" or _end_is_known(evidence, scores)
    if chance > 0.1 or (has_ended and _stopped_rightly(evidence, exchange, scores)):
        return None
    if evidence.is_erratic:  # It misses every kind of token.
        return None
    row = int(
        next((row for row in rows if scores.end_lead[row] > evidence.firm), rows[np.argmax(scores.end_lead[rows])])
    )
    summary = "The engine never chooses the end token {token}, even where the model clearly wants it."
    return Sign("eos-suppressed", exchange, scores, row, max(chance, _SUREST_REPLY), summary)


def _wrong_end(evidence: Evidence, exchange: Exchange, scores: Scores) -> Sign | None:
    reply, settings, row = exchange.reply, exchange.request.settings, _end_row(evidence, scores)
    is_readable = scores.usable[max(0, row - 3) : row].all()
    has_own_limit = evidence.engine.offers and not evidence.engine.can("max_tokens")
    if settings.stop or settings.stop_token_ids or has_own_limit or not is_readable or evidence.is_erratic:
        return None
    was_cut = _was_cut_by_limit(evidence, exchange, scores)
    # Servers strip the space before an end token, so a text may end a little before the model does.
    may_have_ended = not reply.token_ids and not evidence.reference.piece(int(scores.top_ids[row, 0])).strip()
    chance = 1.0 if may_have_ended else max(_miss_chance(evidence, exchange, -scores.end_lead[row]), _SUREST_REPLY)
    if reply.finish_reason == "length":
        if exchange.token_limit and not was_cut and scores.usable[:-1].all():
            if row < scores.count or scores.end_lead[row] > 0:
                summary = "The engine reports the finish reason length for replies that the model ended itself."
                return Sign("finish-reason", exchange, scores, row, _SUREST_REPLY, summary)
            if max(reply.completion_tokens or 0, scores.count) < 0.8 * exchange.token_limit:
                summary = "The engine cuts replies off well before max_tokens, at a limit of its own."
                return Sign("early-stop", exchange, scores, row, chance, summary)
        return None
    if chance > 0.05:
        return None
    if was_cut:
        summary = "The engine reports the finish reason stop for replies that max_tokens cut off."
        return Sign("finish-reason", exchange, scores, row, chance, summary) if reply.finish_reason == "stop" else None
    if reply.finish_reason is None and not exchange.token_limit:  # An unknown limit may have cut it.
        return None
    return Sign("early-stop", exchange, scores, row, chance, "The engine stops where the model would clearly go on.")


def _finding(evidence: Evidence, signs: list[Sign], replies: int) -> Finding:
    sign = min(signs, key=lambda sign: (sign.chance, sign.exchange.check != OWN_CASE, sign.row))
    scores, row, ends = sign.scores, sign.row, evidence.reference.end_tokens
    seen = (int(token) for token in (scores.tokens[row], *scores.top_ids[row]) if token in ends)
    token = next(seen, next(iter(ends), -1))
    ordered = [token, *(other for other in ends if other != token)] if ends else []
    probability = float(scores.end_probability[row])
    spot = evidence.spot(sign.exchange, scores, row)
    if sign.id in ("eos-ignored", "eos-padding"):
        spot.expected = "the end of the reply"
    # Saved output that gives no settings may have had stop strings.
    may_be_asked_for = sign.id == "early-stop" and not sign.exchange.check and not sign.exchange.token_limit
    return finding(
        sign.id,
        sign.summary.replace(" {token}", f" {ends.get(token, '')}".rstrip()),
        [other.exchange for other in sorted(signs, key=lambda other: other is not sign)],
        severity="warning" if may_be_asked_for else "error",
        blame="unknown" if may_be_asked_for else "engine",
        spot=spot,
        measures=[Measure(name="the end token's probability there", value=probability)] if scores.knows(row) else [],
        out_of=replies,
        value=token if sign.id.startswith("eos") else round(probability, 6),
        token=ends.get(token),
        token_id=token,
        end_ids=ordered,
        end_tokens=[ends[other] for other in ordered],
    )


def _is_a_chat(evidence: Evidence, exchange: Exchange) -> bool:
    card, request = evidence.reference.card, exchange.request
    return evidence.reference.is_chat_model and bool(request.messages or (card and card.is_templated(request.text)))


def _model_goes_on(evidence: Evidence, scored: list[tuple[Exchange, Scores]]) -> list[Finding]:
    """A model that does not want to stop is no fault, but people take it for one."""
    own = [pair for pair in scored if pair[0].check != "agreement"]
    whole = [(e, scores) for e, scores in scored if not e.is_resumed and _end_is_known(evidence, scores)]
    asked = own or ([] if evidence.reference.is_chat_model else whole)
    endless = [
        (exchange, scores)
        for exchange, scores in asked
        if (exchange.reply.finish_reason == "length" or _was_cut_by_limit(evidence, exchange, scores))
        and _end_row(evidence, scores) == scores.count
        and scores.end_lead.max() < evidence.firm
        and not _is_a_chat(evidence, exchange)
    ]
    if not endless or evidence.is_erratic:
        return []
    exchange, scores = max(endless, key=lambda pair: pair[1].end_probability.max())
    row, highest = int(scores.end_probability.argmax()), float(scores.end_probability.max())
    texts = [other.reply.text.lstrip() for other, _ in endless]
    stop = next((s for s in _STOP_STRINGS if 2 * sum(s in text for text in texts) >= len(texts)), "\n\n")
    return [
        finding(
            "run-on",
            f"The model itself does not want to stop: its end token was never likelier than {highest:.2%}.",
            [other for other, _ in sorted(endless, key=lambda pair: stop not in pair[0].reply.text.lstrip())],
            severity="info",
            blame="model",
            spot=evidence.spot(exchange, scores, row),
            out_of=len(asked),
            fix=f"Send a stop string such as {stop!r}, or use an instruction-tuned model with its chat template.",
            value=round(highest, 6),
            stop=stop,
        )
    ]


CHECK = Check(
    NAME, ("eos-ignored", "eos-suppressed", "eos-padding", "early-stop", "finish-reason"), judge, depth="quick"
)
