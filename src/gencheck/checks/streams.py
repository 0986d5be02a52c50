"""The same request streamed and not, with and without logprobs, and the logprobs against the reference."""

import re

import numpy as np

from gencheck.checks.base import Check, Judgement, answered_by, finding
from gencheck.checks.forks import is_decided_at
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import Request
from gencheck.records.skips import Skip
from gencheck.records.texts import is_subsequence, shared_length
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import text_spot

NAME = "streams"

_TOKENS = 18
# Repeated, so that even a small model writes them again.
_LINES = {
    "emoji": ("🌻 🦊 ", "🎈🐙 ", "🍋 🧭 "),
    "CJK": ("猫が窓辺で眠る。", "鹦鹉喜欢唱歌。"),
    "spaces before punctuation": ("Wait , what ? It 's true ! ", "Oui ! Non ? Ah , bon . "),
    "line separators": ("one\u2028two\u0085three ",),
}
# A token limit may cut a character or a space off the end.
_CUT_CHARACTERS = 2
# Logprobs are compared only where the token was in doubt, since a certain one has about 0 either way.
_DOUBTFUL_LOGPROB, _FEWEST_DOUBTFUL, _CERTAIN_LOGPROB = -0.2, 6, 1e-3
_FRAGILE, _SPACE = re.compile(r"[^\x21-\x7e]"), re.compile(r"\s", re.ASCII)


def probes(_: Recipe) -> list[Probe]:
    texts = ((topic, (line * 5).rstrip()) for topic, lines in _LINES.items() for line in lines)
    return [Probe(topic, Request.raw(text, temperature=0, max_tokens=_TOKENS)) for topic, text in texts]


def ask(prober: Prober) -> None:
    info, random, planned = prober.info, prober.random(NAME), prober.planned(NAME, probes)
    routes = [route for route in info.offers if info.can("stream", route=route) or info.can("logprobs", route=route)]
    if not routes:
        raise Skip("the engine offers neither streams nor logprobs")
    for index, topic in enumerate(list(dict.fromkeys(p.name for p in planned))[: None if prober.deep else 3]):
        # Emoji show the most, so they go to every route.
        for route in routes if prober.deep or index == 0 else [routes[index % len(routes)]]:
            request = random.choice([probe.request for probe in planned if probe.name == topic])
            request = prober.with_neutral_settings(request, route)
            base = prober.send_one(NAME, topic, request)
            forms = [{"stream": True}, {"logprobs": True}, {"stream": True, "logprobs": True}]
            offered = [form for form in forms if info.can(*form, route=route)]
            prober.send(NAME, [Probe(topic, request.but(**form), {"base": base.id}) for form in offered])
    story = next((e.request for e in prober.sent("agreement") if not e.notes.get("closed")), None)
    if story and info.can("logprobs"):
        prober.send_one(NAME, "logprobs", prober.with_neutral_settings(story.but(logprobs=True, max_tokens=32)))


def judge(inputs: Observations) -> Judgement:
    exchanges = {exchange.id: exchange for exchange in answered_by(inputs, NAME)}
    pairs = [(e, exchanges[e.notes["base"]]) for e in exchanges.values() if e.notes.get("base") in exchanges]
    findings = [found for pair in pairs if (found := _mismatch(inputs, *pair))]
    compared = sum(_came_in_its_form(exchange) for exchange, _ in pairs)
    checked = f"{compared} other forms of the same requests"
    for exchange in exchanges.values():
        if exchange.probe == "logprobs" and (distance := _logprob_distance(inputs, exchange)) is not None:
            checked += ", and the logprobs"
            if distance > (limit := 2 * inputs.calibration.tolerance):
                measure = Measure(name="median distance, nats", value=distance, limit=limit)
                summary = "The logprobs that the engine reports are not the model's."
                findings.append(finding("logprobs", summary, [exchange], measures=[measure], value=round(distance, 3)))
    return Judgement(checked, findings).unless_shown(compared, "the engine sent neither a stream nor logprobs")


def _came_in_its_form(exchange: Exchange) -> bool:
    """A server may ignore `stream` or `logprobs`."""
    reply = exchange.reply
    return bool((reply.streamed_between or not reply.call) if exchange.request.settings.stream else reply.logprobs)


def _trimmed(reply: Reply) -> str:
    """A limit may fall inside a character, and space at either end is a convention."""
    return reply.text.rstrip("\ufffd").strip()


def _has_lost_characters(reply: Reply, base: Reply) -> bool:
    """As many tokens, and the same text but for characters that decoding can lose. No near tie does that."""
    text, whole = _trimmed(reply), _trimmed(base)
    if not reply.finish_reason == base.finish_reason == "length" or _FRAGILE.sub("", text) != _FRAGILE.sub("", whole):
        return False
    # A word is one token with its space and another without, so only the ids show that a space was lost in decoding.
    solid, whole_solid = _SPACE.sub("", text), _SPACE.sub("", whole)
    if whole_solid.startswith(solid) and len(whole_solid) - len(solid) <= _CUT_CHARACTERS:
        return bool(reply.token_ids) and reply.token_ids == base.token_ids
    return "\ufffd" in text or is_subsequence(text, whole)


def _mismatch(inputs: Observations, exchange: Exchange, base: Exchange) -> Finding | None:
    text, whole = _trimmed(exchange.reply), _trimmed(base.reply)
    fork = shared_length(text, whole)
    is_tail_of_limit = (
        fork == min(len(text), len(whole)) and abs(len(text) - len(whole)) <= _CUT_CHARACTERS and fork > 0
    )
    if text == whole or is_tail_of_limit or "\ufffd" in whole[: fork + 1]:
        return None
    lead = len(base.reply.text) - len(base.reply.text.lstrip())
    is_decoded_wrongly = len(whole) - fork > _CUT_CHARACTERS and _has_lost_characters(exchange.reply, base.reply)
    if not is_decoded_wrongly and not is_decided_at(inputs, base, lead + fork):
        return None
    settings = exchange.request.settings
    form = " and ".join(name for name in ("stream", "logprobs") if getattr(settings, name))
    lead = len(exchange.reply.text) - len(exchange.reply.text.lstrip())
    spot = text_spot(exchange, lead + fork, lead + fork + 1, whole[fork : fork + 12])
    summary = f"With {form} on, the engine gives another text for the same request ({exchange.probe})."
    return finding("stream-mismatch", summary, [exchange, base], spot=spot, value=fork, form=form)


def _logprob_distance(inputs: Observations, exchange: Exchange) -> float | None:
    scores, entries = inputs.scores(exchange), exchange.reply.logprobs or []
    if scores is None or inputs.calibration.is_too_noisy or inputs.hypothesis.recorded:  # That holds only a few logits.
        return None
    pairs = []
    for row, entry in enumerate(entries[: scores.count]):
        spelled = inputs.reference.text([scores.output[row]]).strip()
        if not scores.knows(row) or not (
            entry.text.strip().lstrip("Ġ▁") == spelled or entry.text == f"token_id:{scores.output[row]}"
        ):
            break
        pairs.append((-99.0 if entry.logprob is None else entry.logprob, scores.chosen[row] - scores.log_total[row]))
    # Some engines report them after the sampler, where a greedy token has probability 1.
    doubtful = [abs(theirs - ours) for theirs, ours in pairs if ours < _DOUBTFUL_LOGPROB]
    if len(doubtful) < _FEWEST_DOUBTFUL or all(abs(theirs) < _CERTAIN_LOGPROB for theirs, _ in pairs):
        return None
    return float(np.median(doubtful))


CHECK = Check(NAME, ("stream-mismatch", "logprobs"), judge, ask, needs_reference=False, probes=probes)
