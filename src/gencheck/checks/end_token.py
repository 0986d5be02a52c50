"""Does the engine stop where the model does, and say truly why it stopped?"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gencheck.checks.base import Check, Judgement, finding
from gencheck.records.exchange import ABORTED, OWN_CASE, Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.scores import Scores
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations, prompt_key
from gencheck.scorers.spots import spot_at
from gencheck.stats import budget, thresholds
from gencheck.stats.budget import Level

NAME = "stopping"

# The ids that it can find, which share its part of the false-alarm budget.
_IDS = ("eos-ignored", "eos-suppressed", "eos-padding", "early-stop", "finish-reason")
_LEAST_PADDING = 4  # Repeats of one ordinary token.
_STOP_STRINGS = ("\n\n\n", "\nQ:", "\nUser:", "\ndef ", "\nclass ", "\n#", "\n\n", "\n")


@dataclass(frozen=True)
class StopProblem:
    """Something wrong with the end of one reply."""

    id: str
    exchange: Exchange
    scores: Scores
    row: int
    chance: float
    """That a healthy engine would do it."""
    summary: str


def judge(inputs: Observations) -> Judgement:
    scored = inputs.scored(inputs.main_replies)
    if not scored:
        raise Skip("no reply with a known prompt could be replayed")
    problems: dict[str, list[StopProblem]] = defaultdict(list)
    for exchange, scores in scored:
        if problem := stop_problem(inputs, exchange, scores):
            problems[problem.id].append(problem)
    stopped = [e for e, scores in scored if _stopped_rightly(inputs, e, scores) and _end_is_known(inputs, scores)]
    if "eos-ignored" in problems:  # Where a stripped token could not be placed, the same fault looks like the other.
        problems["eos-ignored"] += problems.pop("eos-suppressed", [])
    # A reply that is checked on its own is the whole run, so it may spend the whole budget.
    is_alone = len(scored) == 1 and inputs.budget.batches == 1
    level = Level(budget.WHOLE_RUN) if is_alone else inputs.budget.level(NAME, tests=len(_IDS))
    findings = [
        _finding(inputs, group, len(scored)) for group in problems.values() if _is_certain(group, len(stopped), level)
    ]
    if not findings:
        findings = _model_goes_on(inputs, scored)
    if not findings and not stopped:
        raise Skip("no reply came to a place where the model wants to stop")
    return Judgement(
        "{} replies, of which {} reached the model's end token", findings, counts=(len(scored), len(stopped))
    )


def _is_certain(problems: list[StopProblem], right_stops: int, level: Level) -> bool:
    chances = {prompt_key(problem.exchange): problem.chance for problem in problems}
    # Among many replies a few will look odd. A miss counts against all the chances to miss.
    tries = len(problems) + right_stops
    ways = math.lgamma(tries + 1) - math.lgamma(len(problems) + 1) - math.lgamma(right_stops + 1)
    log_chance = sum(math.log(max(chance, 1e-300)) for chance in chances.values())
    return log_chance + ways <= -level.nats


def _was_cut_by_limit(inputs: Observations, exchange: Exchange, scores: Scores) -> bool:
    used = max(exchange.reply.completion_tokens or 0, scores.count)
    context = min(inputs.engine.context_limit or 10**9, getattr(inputs.reference.card, "context_length", 0) or 10**9)
    slack = 0 if exchange.reply.token_ids else 1 + used // 20
    return used + slack >= (exchange.token_limit or 10**9) or len(scores.prompt) + used + slack + 8 >= context


def _end_row(inputs: Observations, scores: Scores) -> int:
    end = inputs.reference.first_end(scores)
    return scores.count if end is None else end


def _end_is_known(inputs: Observations, scores: Scores) -> bool:
    return scores.knows(_end_row(inputs, scores))


def _stopped_rightly(inputs: Observations, exchange: Exchange, scores: Scores) -> bool:
    row = _end_row(inputs, scores)
    ended = row >= scores.count - 1 and exchange.reply.finish_reason != "length"
    return bool(
        ended
        and scores.end_lead[row] > -inputs.calibration.decisive_margin
        and not _was_cut_by_limit(inputs, exchange, scores)
    )


def _miss_chance(inputs: Observations, exchange: Exchange, lead: float) -> float:
    """That a healthy engine passes over a token that leads by this much."""
    settings = exchange.request.settings
    temperature = 0 if exchange.greedy else 1.0 if settings.temperature is None else settings.temperature
    return 1 / (1 + math.exp(min(50, max(-50, lead / math.hypot(inputs.calibration.tolerance, 1.3 * temperature)))))


def _least_chance(inputs: Observations, scores: Scores, row: int) -> float:
    """In a reply that errs as far with other tokens, a miss says nothing of the end token."""
    lead, is_other = abs(scores.end_lead[row]), np.arange(len(scores.tokens)) < _end_row(inputs, scores)
    is_other &= scores.usable & (scores.end_lead < 0)
    is_missed, is_as_clear = scores.margins >= lead, scores.top_logits[:, 0] - scores.top_logits[:, 1] >= lead
    tries = is_missed[is_other & (is_missed | is_as_clear)]
    return max(thresholds.SUREST_REPLY, float(tries.mean()) if tries.size else 0)


def stop_problem(inputs: Observations, exchange: Exchange, scores: Scores) -> StopProblem | None:
    return (
        _past_the_end(inputs, exchange, scores)
        or _missed_end(inputs, exchange, scores)
        or _wrong_end(inputs, exchange, scores)
    )


def _past_the_end(inputs: Observations, exchange: Exchange, scores: Scores) -> StopProblem | None:
    reference, reply = inputs.reference, exchange.reply
    row = _end_row(inputs, scores)
    if row == scores.count:
        # The text ends where the model does, yet the engine counted on to its limit.
        unseen = (reply.completion_tokens or 0) - scores.count if inputs.engine.counts_are_exact else 0
        if (
            reply.finish_reason == "length"
            and unseen > thresholds.UNSEEN_TOKENS
            and scores.end_lead[row] > 0
            and scores.usable[:-1].all()
        ):
            summary = f"The engine went on for {unseen} unseen tokens after the model's end token {{token}}."
            return StopProblem("eos-ignored", exchange, scores, row, thresholds.SUREST_REPLY, summary)
        return None
    rest = scores.output[row + 1 :]
    if not reference.text(rest).strip() and not (reply.token_ids and len(rest) > 1):
        return None
    # In a text, the token's name may have been spelled out, as when the prompt asks about it.
    is_fact = bool(reply.token_ids) or (
        row not in scores.hidden and scores.end_lead[row] > -inputs.calibration.decisive_margin
    )
    if not is_fact and row not in scores.hidden:
        return None
    if all(token in reference.end_tokens or token == reference.pad_id for token in rest) or (
        len(rest) >= _LEAST_PADDING
        and len(set(rest)) == 1
        and scores.margins[row + 1] > inputs.calibration.decisive_margin
    ):
        summary = "The reply ends correctly at its end token {token}, but is then padded up to the limit."
        return StopProblem("eos-padding", exchange, scores, row, 0, summary)
    shown = "" if reference.end_tokens[scores.output[row]] in reply.text else ", which does not show in the text,"
    summary = f"The model wrote its end token {{token}}{shown} and the engine went on generating."
    return StopProblem("eos-ignored", exchange, scores, row, 0 if is_fact else thresholds.SUREST_REPLY, summary)


def _missed_end(inputs: Observations, exchange: Exchange, scores: Scores) -> StopProblem | None:
    rows = np.flatnonzero(
        scores.usable & (scores.end_lead > 0) & (np.arange(len(scores.tokens)) < _end_row(inputs, scores))
    )
    chance = math.prod(_miss_chance(inputs, exchange, scores.end_lead[row]) for row in rows)
    # An engine that ended the reply after all does not suppress the token.
    has_ended = exchange.reply.finish_reason == "stop" or _end_is_known(inputs, scores)
    if chance > thresholds.MISSED_END_PROBABILITY or (has_ended and _stopped_rightly(inputs, exchange, scores)):
        return None
    if inputs.calibration.is_too_noisy:  # It misses every kind of token.
        return None
    row = int(
        next(
            (row for row in rows if scores.end_lead[row] > inputs.calibration.decisive_margin),
            rows[np.argmax(scores.end_lead[rows])],
        )
    )
    summary = "The engine never chooses the end token {token}, even where the model clearly wants it."
    return StopProblem(
        "eos-suppressed", exchange, scores, row, max(chance, _least_chance(inputs, scores, row)), summary
    )


def _wrong_end(inputs: Observations, exchange: Exchange, scores: Scores) -> StopProblem | None:
    reply, settings, row = exchange.reply, exchange.request.settings, _end_row(inputs, scores)
    is_readable = scores.usable[max(0, row - 3) : row].all()
    has_own_limit = inputs.engine.offers and not inputs.engine.can("max_tokens")
    may_be_stopped = settings.stop or settings.stop_token_ids or reply.calls  # A grammar may end the reply at a call.
    was_left = not exchange.check and reply.finish_reason == ABORTED
    if may_be_stopped or was_left or has_own_limit or not is_readable or inputs.calibration.is_too_noisy:
        return None
    was_cut = _was_cut_by_limit(inputs, exchange, scores)
    # Servers strip the space before an end token, so a text may end a little before the model does.
    may_have_ended = not reply.token_ids and not inputs.reference.piece(int(scores.top_ids[row, 0])).strip()
    chance = max(
        _miss_chance(inputs, exchange, -scores.end_lead[row]), _least_chance(inputs, scores, row), may_have_ended
    )
    if reply.finish_reason == "length":
        if exchange.token_limit and not was_cut and scores.usable[:-1].all():
            if row < scores.count or scores.end_lead[row] > 0:
                summary = "The engine reports the finish reason length for replies that the model ended itself."
                return StopProblem("finish-reason", exchange, scores, row, thresholds.SUREST_REPLY, summary)
            if max(reply.completion_tokens or 0, scores.count) < thresholds.CUT_SHORT_SHARE * exchange.token_limit:
                summary = "The engine cuts replies off well before max_tokens, at a limit of its own."
                return StopProblem("early-stop", exchange, scores, row, chance, summary)
        return None
    if chance > thresholds.EARLY_END_PROBABILITY:
        return None
    if was_cut:
        summary = "The engine reports the finish reason stop for replies that max_tokens cut off."
        return (
            StopProblem("finish-reason", exchange, scores, row, chance, summary)
            if reply.finish_reason == "stop"
            else None
        )
    if reply.finish_reason is None and not exchange.token_limit:  # An unknown limit may have cut it.
        return None
    return StopProblem(
        "early-stop", exchange, scores, row, chance, "The engine stops where the model would clearly go on."
    )


def _finding(inputs: Observations, problems: list[StopProblem], replies: int) -> Finding:
    problem = min(problems, key=lambda problem: (problem.chance, problem.exchange.check != OWN_CASE, problem.row))
    scores, row, ends = problem.scores, problem.row, inputs.reference.end_tokens
    seen = (int(token) for token in (scores.tokens[row], *scores.top_ids[row]) if token in ends)
    token = next(seen, next(iter(ends), -1))
    ordered = [token, *(other for other in ends if other != token)] if ends else []
    probability = float(scores.end_probability[row])
    spot = spot_at(inputs, problem.exchange, scores, row)
    if problem.id in ("eos-ignored", "eos-padding"):
        spot.expected = "the end of the reply"
    # Saved output that gives no settings may have had stop strings.
    may_be_asked_for = problem.id == "early-stop" and not problem.exchange.check and not problem.exchange.token_limit
    return finding(
        problem.id,
        problem.summary.replace(" {token}", f" {ends.get(token, '')}".rstrip()),
        [other.exchange for other in sorted(problems, key=lambda other: other is not problem)],
        severity="warning" if may_be_asked_for else "error",
        blame="unknown" if may_be_asked_for else "engine",
        spot=spot,
        measures=[Measure(name="the end token's probability there", value=probability)] if scores.knows(row) else [],
        out_of=replies,
        value=token if problem.id.startswith("eos") else round(probability, 6),
        token=ends.get(token),
        token_id=token,
        end_ids=ordered,
        end_tokens=[ends[other] for other in ordered],
    )


def _is_a_chat(inputs: Observations, exchange: Exchange) -> bool:
    card, request = inputs.reference.card, exchange.request
    return inputs.reference.is_chat_model and bool(request.messages or (card and card.is_templated(request.text)))


def _model_goes_on(inputs: Observations, scored: list[tuple[Exchange, Scores]]) -> list[Finding]:
    """A model that does not want to stop is no fault, but people take it for one."""
    own = [pair for pair in scored if pair[0].check != "agreement"]
    whole = [(e, scores) for e, scores in scored if not e.is_resumed and _end_is_known(inputs, scores)]
    asked = own or ([] if inputs.reference.is_chat_model else whole)
    endless = [
        (exchange, scores)
        for exchange, scores in asked
        if (exchange.reply.finish_reason == "length" or _was_cut_by_limit(inputs, exchange, scores))
        and _end_row(inputs, scores) == scores.count
        and scores.end_lead.max() < inputs.calibration.decisive_margin
        and not _is_a_chat(inputs, exchange)
    ]
    if not endless or inputs.calibration.is_too_noisy:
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
            spot=spot_at(inputs, exchange, scores, row),
            out_of=len(asked),
            fix=f"Send a stop string such as {stop!r}, or use an instruction-tuned model with its chat template.",
            value=round(highest, 6),
            stop=stop,
        )
    ]


CHECK = Check(NAME, _IDS, judge, depth="quick", needs_training=True)
