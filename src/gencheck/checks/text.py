"""Broken text, and whether the model would have written it too."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.chat.unparsed import left_unparsed
from gencheck.checks.defects.base import Defect
from gencheck.checks.defects.replies import JUDGED_BY_STOPPING, defect_in
from gencheck.records.exchange import MAIN_CHECKS, Exchange
from gencheck.records.finding import Blame, Finding, Measure
from gencheck.records.scores import Scores
from gencheck.records.skips import Skip
from gencheck.scorers.base import Scorer, assumed_temperature
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.scorers.observations import Observations, prompt_key
from gencheck.scorers.spots import spot_at, text_spot
from gencheck.stats import sampling, thresholds
from gencheck.stats.budget import Level
from gencheck.stats.excess import tokens_exceed
from gencheck.stats.noise import Choices, fit_noise, outlier_chance

NAME = "text"

Seen = tuple[Exchange, Defect]

# Greedy decoding makes a healthy small model do these now and then.
_SMALL_MODELS_DO = ("loop", "run-on", "broken-text")
# On how many prompts it must show. A small model may well get stuck on one.
_BEYOND_DOUBT = {"constant-token": 3, "eos-ignored": 1, "eos-padding": 1}
_ROOM_FOR_A_RUN = 48  # Tokens.


def unlikely_stretch(scorer: Scorer, scores: Scores) -> Defect | None:
    """Salad in one script, which only a model can tell: a stretch in which no token follows from those before it."""
    known = scores.usable[: scorer.first_end(scores) or scores.count]
    if not scorer.scores_any_text or len(known) < thresholds.SALAD_TOKENS:
        return None
    surprise = np.where(known, np.minimum(scores.log_total - scores.chosen, 12)[: len(known)], 0)
    stretches = np.flatnonzero(
        np.convolve(surprise, np.ones(thresholds.SALAD_TOKENS), "valid")
        > thresholds.SALAD_TOKENS * thresholds.SALAD_NATS
    )
    if not len(stretches):
        return None
    start, onset_end, end = (
        len(scorer.text(scores.output[:row])) for row in (stretches[0], stretches[0] + thresholds.SALAD_TOKENS, None)
    )
    return Defect("salad", start, end, "turns into words that do not follow from each other", onset_end)


def without_reference(seen: Sequence[Seen], replies: int) -> list[Finding]:
    """Broken text is an error, and nobody can be blamed for it."""
    return [_finding(group, replies, "unknown") for group in _by_id(seen)]


def _not_replayed(seen: Sequence[Seen], replies: int) -> list[Finding]:
    def is_excusable(group: list[Seen]) -> bool:
        return group[0][1].id in _SMALL_MODELS_DO and not any(exchange.is_own for exchange, _ in group)

    return [
        _finding(group, replies, "unknown").model_copy(
            update={"severity": "warning" if is_excusable(group) else "error"}
        )
        for group in _by_id(seen)
    ]


def _far_past_the_limit(inputs: Observations, replies: list[Exchange]) -> list[Finding]:
    """It needs no tokenizer, so it also covers baselines and text alone."""

    def is_too_long(exchange: Exchange) -> bool:
        most = thresholds.WORDS_A_TOKEN * (exchange.token_limit or 0) + thresholds.SPARE_WORDS
        return bool(exchange.token_limit and len(exchange.reply.text.split(None, most)) > most)

    # A saved reply may hold its prompt too, or come from a continued generation.
    asked = [exchange for exchange in replies if exchange.check] if inputs.engine.can("max_tokens") else []
    if not (long := list(filter(is_too_long, asked))):
        return []
    words, limit = len(long[0].reply.text.split()), long[0].token_limit
    summary = f"The engine writes {words:,} words when max_tokens is {limit}."
    return [finding("parameter-ignored", summary, long, out_of=len(replies), parameter="max_tokens", value=words)]


def beyond_doubt(inputs: Observations) -> list[Finding]:
    """What needs no weights to be believed."""
    groups = [group for group in _by_id(_seen(inputs, _replies(inputs))) if group[0][1].id in _BEYOND_DOUBT]
    certain = [
        group
        for group in groups
        if len({prompt_key(exchange) for exchange, _ in group}) >= _BEYOND_DOUBT[group[0][1].id]
    ]
    return [_finding(group, len(inputs.main_replies), "unknown") for group in certain]


def stuck_replies(inputs: Observations) -> set[str]:
    """Those that are one and the same token from the start, whatever the prompt, where the model would not write it.

    Any wrecked model goes on with such a reply, so it would confirm a wrong cause.
    """
    runs = {e.id: d.token for e, d in _seen(inputs, inputs.main_replies) if d.id == "constant-token" and d.start <= 1}
    token, count = next(iter(Counter(runs.values()).most_common(1)), (None, 0))
    if not token or count < _BEYOND_DOUBT["constant-token"]:
        return set()
    if not any(made.id == "constant-token" and made.severity == "error" for made in judge(inputs).findings):
        return set()
    return {e.id for e in inputs.main_replies if runs.get(e.id) == token or not e.reply.text.replace(token, "")}


def writes_one_token(inputs: Observations) -> bool:
    """In every reply that has room to show it. A damaged layer is less steady."""
    stuck = stuck_replies(inputs)
    replies = (e for e in inputs.main_replies if (e.token_limit or _ROOM_FOR_A_RUN) >= _ROOM_FOR_A_RUN)
    return bool(stuck) and all(exchange.id in stuck for exchange in replies)


def judge(inputs: Observations) -> Judgement:
    replies = _replies(inputs)
    if not any(e.reply.text or e.reply.reasoning or not e.reply.token_ids or inputs.end_tokens for e in replies):
        raise Skip("there is no reply with text")
    # Broken text in an excluded reply is a symptom of the cause that was named.
    seen = [pair for pair in _seen(inputs, replies) if pair[0].id not in inputs.excluded]
    flagged = {exchange.id for exchange, _ in seen}
    others = inputs.scored([e for e in inputs.main_replies if e.id not in flagged]) if inputs.knows_the_model else []
    seen += [(exchange, defect) for exchange, found in others if (defect := unlikely_stretch(inputs.reference, found))]
    replayed = [exchange for exchange, _ in seen if inputs.knows_the_model and not exchange.request.constrained]
    scores = {exchange.id: found for exchange, found in inputs.scored(replayed)}
    findings = _not_replayed([pair for pair in seen if pair[0].id not in scores], len(replies))
    scored = [
        (e, defect) for e, defect in seen if e.id in scores and not _is_past_the_end(inputs, scores[e.id], defect)
    ]
    groups = [group for group in _by_id(scored) if group[0][1].id not in JUDGED_BY_STOPPING]
    parts = [
        part for group in groups for greedy in (True, False) if (part := [p for p in group if p[0].greedy == greedy])
    ]
    level = inputs.budget.level(NAME, tests=2 * len(parts))
    broken = {exchange.id for exchange, _ in seen}
    chances = sum(exchange.id in broken or not _is_cut_short(exchange) for exchange in replies)
    findings += [made for part in parts if (made := _blamed(inputs, part, chances, level))]
    findings += _far_past_the_limit(inputs, replies)
    saved = [exchange for exchange in replies if not exchange.check and exchange.id not in flagged]
    findings += left_unparsed(saved, len(replies), is_replayed=bool(inputs.scorer))
    return Judgement("{} replies", findings, counts=(len(replies),))


def _is_cut_short(exchange: Exchange) -> bool:
    """A built-in probe of the first round, which has hardly the room to go wrong."""
    return bool(exchange.notes.get("is_cut"))


def _replies(inputs: Observations) -> list[Exchange]:
    """With the text that came before a failure."""
    failed = (e for e in inputs.exchanges if not e.answered and e.check in MAIN_CHECKS and e.reply.message.in_words)
    return [*inputs.of(*MAIN_CHECKS), *(e for e in failed if inputs.covers(e) and not e.is_redacted)]


def _is_past_the_end(inputs: Observations, scores: Scores, defect: Defect) -> bool:
    """Whatever follows an ignored end token is a symptom of that."""
    end = inputs.reference.first_end(scores)
    return (
        end is not None
        and end < scores.count - 1
        and len(inputs.reference.text(scores.output[:end])) <= defect.start + 2
    )


def _seen(inputs: Observations, replies: Sequence[Exchange]) -> list[Seen]:
    ends = tuple(inputs.end_tokens.values())
    return [(exchange, defect) for exchange in replies if (defect := defect_in(exchange, ends))]


def _by_id(seen: Sequence[Seen]) -> list[list[Seen]]:
    groups: dict[str, list[Seen]] = defaultdict(list)
    for exchange, defect in seen:
        groups[defect.id].append((exchange, defect))
    return list(groups.values())


def _finding(group: list[Seen], replies: int, blame: Blame, verdict: str = "") -> Finding:
    exchange, defect = group[0]
    made = finding(
        defect.id,
        f"The reply {defect.what}{verdict}.",
        [exchange for exchange, _ in group],
        severity="info" if blame == "model" else "error",
        blame=blame,
        spot=text_spot(exchange, defect.start, defect.end, text=defect.part),
        fix="" if blame == "model" else defect.fix,
        out_of=replies,
        value=round(len(group) / replies, 4),
        token=defect.token,
    )
    entries = exchange.reply.logprobs or []
    if entries and all(entry.logprob is None for entry in entries):
        made.evidence.notes.append("Every logprob is null, so the engine's logits hold NaN.")
    return made


def _blamed(inputs: Observations, group: list[Seen], replies: int, level: Level) -> Finding | None:
    defect = group[0][1]
    if defect.id in ("broken-text", "leaked-token") and _differs_from_its_tokens(inputs, group):
        return _finding(group, replies, "engine", ", though the tokens behind it are right")
    onsets = [_onset(inputs, *pair) for pair in group]
    if not _is_models_own(inputs, group, onsets, level):
        made = _finding(group, replies, "engine", ", which the model would not do")
        (exchange, _), onset = group[0], onsets[0]
        margins = np.where(onset.usable, onset.margins, 0)
        made.evidence.spot = spot_at(inputs, exchange, onset, int(np.argmax(margins >= 0.5 * margins.max())))
        scale = fit_noise(Choices.of(onsets)).scale
        made.evidence.measures = [Measure(name="noise at the onset", value=scale, limit=inputs.calibration.fail_at)]
        return made
    if inputs.hypothesis != NO_FAULT and not _is_models_own(
        inputs, group, [_onset(inputs, *pair, NO_FAULT) for pair in group], level
    ):
        if all(exchange.check == "agreement" for exchange, _ in group):
            return None
        made = _finding(group, replies, "engine", ", as a result of the cause named here")
        return made.model_copy(update={"severity": "warning"})
    if not inputs.reference.scores_any_text:
        return None
    if group[0][0].greedy:
        return _finding(group, replies, "model", ", but the model itself starts the same way")
    made = _finding(group, replies, "model", ", but every token up to there is a fair draw from the model")
    made.evidence.measures = [
        Measure(name="temperature that fits the draws", value=fit_noise(Choices.of(onsets)).scale)
    ]
    return made


def _onset(inputs: Observations, exchange: Exchange, defect: Defect, hypothesis: Hypothesis | None = None) -> Scores:
    """Fed a loop, the reference continues it too, so only the way into it counts."""
    scores = inputs.scores(exchange, hypothesis)
    assert scores
    if defect.id == "empty" and not exchange.reply.text and scores.count <= 1:
        is_first = np.arange(len(scores.tokens)) == 0
        ended = exchange.reply.finish_reason != "length"
        chosen = scores.end_logit if ended else scores.top_logits[:, -1] - 10
        return Scores(**{**vars(scores), "usable": is_first, "chosen": chosen})
    reasoning = exchange.reply.reasoning or ""
    onset_end = max(defect.onset_end, defect.start + 1) + (0 if defect.part else len(reasoning))
    reach = len((reasoning + exchange.reply.text)[:onset_end].encode("utf-8", "replace"))
    if defect.part not in (None, reasoning):  # It is in a call, and the calls come last.
        return scores
    offsets = np.cumsum([0, *(len(inputs.reference.piece(token)) for token in scores.output)])
    return scores.only(np.arange(len(scores.tokens)) < np.searchsorted(offsets, reach) + 2)


def _is_models_own(inputs: Observations, group: list[Seen], onsets: list[Scores], level: Level) -> bool:
    exchange, limit = group[0][0], inputs.calibration.fail_at
    if not exchange.greedy:
        temperature = assumed_temperature(exchange)
        limit = sampling.honest_temperatures(temperature, limit)[1]
        if temperature > thresholds.HOTTEST_DEFAULT and not exchange.reply.token_ids:
            limit *= thresholds.RETOKENISED_HEAT
    kind = 0 if exchange.greedy else 1
    decisive = thresholds.ONSET_DECISIVE_LIMITS[kind] * limit + thresholds.ONSET_DECISIVE_FLOOR * exchange.greedy
    # One token never fails an engine, but one that leads straight into broken text is more than one token.
    if Choices.of(onsets).margins.max(initial=0) > decisive and not inputs.reference.has_experts:
        return False
    margin = thresholds.ONSET_OUTLIER_LIMITS[kind] * limit + 1
    has_outliers = outlier_chance(Choices.of(onsets), margin, thresholds.OUTLIER_RATE_IN_BROKEN_TEXT) < level.p_value
    return not has_outliers and not tokens_exceed(onsets, limit, level)


def _differs_from_its_tokens(inputs: Observations, group: list[Seen]) -> bool:
    """The fault is then in the detokeniser. With no ids, only greedy replies tell: a draw may be any byte."""
    bytewise = 0  # Replies in which each byte of a character seems decoded on its own. One may be two stray bytes.
    for exchange, defect in group:
        reply = exchange.reply
        if reply.token_ids:
            spelled = reply.model_copy(update={"text": inputs.reference.text(reply.token_ids)})
            if not defect_in(exchange.model_copy(update={"reply": spelled})):
                return True
        else:
            bytewise += exchange.greedy and reply.text.startswith("\ufffd\ufffd", defect.start)
    return bytewise > 1


CHECK = Check(
    NAME,
    ("constant-token", "loop", "salad", "leaked-token", "run-on", "broken-text", "empty"),
    judge,
    depth="quick",
    needs_reference=False,
    needs_training=True,
)
