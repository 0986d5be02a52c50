"""Broken text, and whether the model would have written it too."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.checks.defects import find_defect
from gencheck.checks.defects.base import Defect, Sample
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, Finding, Measure
from gencheck.records.scores import Scores
from gencheck.scorers.assumption import DECLARED
from gencheck.scorers.base import Scorer
from gencheck.scorers.evidence import Evidence, prompt_key, text_spot
from gencheck.stats import budget, sampling
from gencheck.stats.noise import Choices, excess_nats, fit_noise, wild_chance

NAME = "text"

Seen = tuple[Exchange, Defect]

_JUDGED_BY_STOPPING = ("eos-ignored", "eos-padding", "early-stop")
# On how many prompts it must show. A small model may well get stuck on one.
_BEYOND_DOUBT = {"constant-token": 3, "eos-ignored": 1, "eos-padding": 1}
# Sound text costs even a small model 2 to 4 nats a token.
_STRETCH, _SALAD_NATS = 16, 7.5
_HOTTEST_DEFAULT = 1.2
# Unlikely draws tokenise again into still less likely tokens.
_RETOKENISED_HEAT = 1.5


def defect_in(exchange: Exchange, end_tokens: tuple[str, ...] = ()) -> Defect | None:
    reply, request = exchange.reply, exchange.request
    if not reply.text.strip() and (reply.reasoning is not None or reply.tool_calls or request.settings.stop):
        return None
    if not reply.text and reply.token_ids and not end_tokens:  # Ids that nobody could decode.
        return None
    defect = find_defect(Sample(reply.text, request.text, reply.finish_reason, end_tokens))
    return None if defect and defect.id == "empty" and exchange.is_resumed else defect


def unlikely_stretch(scorer: Scorer, scores: Scores) -> Defect | None:
    """Salad in one script, which only a model can tell: a stretch in which no token follows from those before it."""
    known = scores.usable[: scorer.first_end(scores) or scores.count]
    if not scorer.scores_any_text or len(known) < _STRETCH:
        return None
    surprise = np.where(known, np.minimum(scores.log_total - scores.chosen, 12)[: len(known)], 0)
    stretches = np.flatnonzero(np.convolve(surprise, np.ones(_STRETCH), "valid") > _STRETCH * _SALAD_NATS)
    if not len(stretches):
        return None
    start, onset_end, end = (
        len(scorer.text(scores.output[:row])) for row in (stretches[0], stretches[0] + _STRETCH, None)
    )
    return Defect("salad", start, end, "turns into words that do not follow from each other", onset_end)


def without_reference(seen: Sequence[Seen], replies: int) -> list[Finding]:
    """Broken text is an error, and nobody can be blamed for it."""
    return [_finding(group, replies, "unknown") for group in _by_id(seen)]


def beyond_doubt(evidence: Evidence) -> list[Finding]:
    """What needs no weights to be believed."""
    groups = [group for group in _by_id(_seen(evidence)) if group[0][1].id in _BEYOND_DOUBT]
    certain = [
        group
        for group in groups
        if len({prompt_key(exchange) for exchange, _ in group}) >= _BEYOND_DOUBT[group[0][1].id]
    ]
    return [_finding(group, len(evidence.ordinary), "unknown") for group in certain]


def judge(evidence: Evidence) -> Judgement:
    # Broken text in a reply that was set aside is a symptom of the cause that was named.
    replies, seen = len(evidence.ordinary), [pair for pair in _seen(evidence) if pair[0].id not in evidence.set_aside]
    if not replies:
        raise Skip("there is no reply")
    flagged = {exchange.id for exchange, _ in seen}
    others = evidence.scored([exchange for exchange in evidence.ordinary if exchange.id not in flagged])
    seen += [
        (exchange, defect) for exchange, found in others if (defect := unlikely_stretch(evidence.reference, found))
    ]
    scores = {exchange.id: found for exchange, found in evidence.scored([exchange for exchange, _ in seen])}
    findings = without_reference([pair for pair in seen if pair[0].id not in scores], replies)
    scored = [
        (e, defect) for e, defect in seen if e.id in scores and not _is_past_the_end(evidence, scores[e.id], defect)
    ]
    for group in _by_id(scored):
        if group[0][1].id not in _JUDGED_BY_STOPPING:
            findings += _with_reference(evidence, group, replies)
    return Judgement(f"{replies} replies", findings)


def _is_past_the_end(evidence: Evidence, scores: Scores, defect: Defect) -> bool:
    """Whatever follows an ignored end token is a symptom of that."""
    end = evidence.reference.first_end(scores)
    return (
        end is not None
        and end < scores.count - 1
        and len(evidence.reference.text(scores.output[:end])) <= defect.start + 2
    )


def _seen(evidence: Evidence) -> list[Seen]:
    ends = tuple(evidence.end_tokens.values())
    return [(exchange, defect) for exchange in evidence.ordinary if (defect := defect_in(exchange, ends))]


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
        spot=text_spot(exchange, defect.start, defect.end),
        out_of=replies,
        value=round(len(group) / replies, 4),
        token=defect.token,
    )
    entries = exchange.reply.logprobs or []
    if entries and all(entry.logprob is None for entry in entries):
        made.evidence.notes.append("Every logprob is null, so the engine's logits hold NaN.")
    return made


def _with_reference(evidence: Evidence, group: list[Seen], replies: int) -> list[Finding]:
    findings = []
    for is_greedy in (True, False):
        part = [pair for pair in group if pair[0].greedy == is_greedy]
        if part and (made := _blamed(evidence, part, replies, is_greedy)):
            findings.append(made)
    return findings


def _blamed(evidence: Evidence, group: list[Seen], replies: int, is_greedy: bool) -> Finding | None:
    defect = group[0][1]
    if defect.id in ("broken-text", "leaked-token") and _differs_from_its_tokens(evidence, group):
        return _finding(group, replies, "engine", ", though the tokens behind it are sound")
    onsets = [_onset(evidence, *pair) for pair in group]
    choices = Choices.of(onsets)
    if not _is_models_own(evidence, group, choices, is_greedy):
        made = _finding(group, replies, "engine", ", which the model would not do")
        (exchange, _), onset = group[0], onsets[0]
        margins = np.where(onset.usable, onset.margins, 0)
        made.evidence.spot = evidence.spot(exchange, onset, int(np.argmax(margins >= 0.5 * margins.max())))
        scale = fit_noise(choices).scale
        made.evidence.measures = [Measure(name="noise at the onset", value=scale, limit=evidence.allowance.outer_limit)]
        return made
    if evidence.assumption != DECLARED and not _is_models_own(
        evidence, group, Choices.of([_onset(evidence.under(DECLARED), *pair) for pair in group]), is_greedy
    ):
        if all(exchange.check == "agreement" for exchange, _ in group):
            return None
        made = _finding(group, replies, "engine", ", as a result of the cause named here")
        return made.model_copy(update={"severity": "warning"})
    if not evidence.reference.scores_any_text:
        return None
    if is_greedy:
        return _finding(group, replies, "model", ", but the model itself starts the same way")
    made = _finding(group, replies, "model", ", but every token up to there is a fair draw from the model")
    made.evidence.measures = [Measure(name="temperature that fits the draws", value=fit_noise(choices).scale)]
    return made


def _onset(evidence: Evidence, exchange: Exchange, defect: Defect) -> Scores:
    """Fed a loop, the reference continues it too, so only the way into it counts."""
    scores = evidence.scores(exchange)
    assert scores
    if defect.id == "empty" and not exchange.reply.text and scores.count <= 1:
        is_first = np.arange(len(scores.tokens)) == 0
        ended = exchange.reply.finish_reason != "length"
        chosen = scores.end_logit if ended else scores.top_logits[:, -1] - 10
        return Scores(**{**vars(scores), "usable": is_first, "chosen": chosen})
    reach = len(exchange.reply.text[: max(defect.onset_end, defect.start + 1)].encode("utf-8", "replace"))
    reach += len((exchange.reply.reasoning or "").encode("utf-8", "replace"))
    offsets = np.cumsum([0, *(len(evidence.reference.piece(token)) for token in scores.output)])
    return scores.only(np.arange(len(scores.tokens)) < np.searchsorted(offsets, reach) + 2)


def _is_models_own(evidence: Evidence, group: list[Seen], onsets: Choices, is_greedy: bool) -> bool:
    settings, allowance = group[0][0].request.settings, evidence.allowance
    heat = 0.0 if is_greedy else _HOTTEST_DEFAULT if settings.temperature is None else settings.temperature

    def strays(noise: float) -> bool:
        limit = noise if is_greedy else sampling.honest_temperatures(heat, noise)[1]
        if heat > _HOTTEST_DEFAULT and not group[0][0].reply.token_ids:
            limit *= _RETOKENISED_HEAT
        worst = float(onsets.margins.max(initial=0))
        # One token never fails an engine, but one that leads straight into broken text is more than one token.
        lone = worst > (10 * limit + 4 if is_greedy else 24 * limit) and not evidence.reference.has_experts
        wild = wild_chance(onsets, (6 if is_greedy else 14) * limit + 1, 0.01) < budget.level("noise")
        return lone or wild or excess_nats(onsets, limit, spare_a_reply=False) > budget.nats("noise")

    return not (strays(allowance.limit) and strays(allowance.outer_limit))


def _differs_from_its_tokens(evidence: Evidence, group: list[Seen]) -> bool:
    """The fault is then in the detokeniser. With no ids, only greedy replies tell: a draw may be any byte."""
    for exchange, defect in group:
        reply = exchange.reply
        if reply.token_ids:
            spelled = reply.model_copy(update={"text": evidence.reference.text(reply.token_ids)})
            if not defect_in(exchange.model_copy(update={"reply": spelled})):
                return True
        elif exchange.greedy and reply.text.count("\ufffd", defect.start, defect.start + 2) == 2 and len(group) > 1:
            return True  # Each byte of one character was decoded on its own.
    return False


CHECK = Check(
    NAME,
    ("constant-token", "loop", "salad", "leaked-token", "run-on", "broken-text", "empty"),
    judge,
    depth="quick",
    needs_reference=False,
)
