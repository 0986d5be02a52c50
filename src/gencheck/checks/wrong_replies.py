"""Replies that belong to another request. Each costs only a token or two, so the noise does not show them."""

import numpy as np

from gencheck.checks.base import finding
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.scores import Mask, Scores
from gencheck.scorers.observations import Observations, prompt_key
from gencheck.scorers.spots import worst_spot
from gencheck.stats import thresholds
from gencheck.stats.budget import Level, poisson_tail
from gencheck.stats.noise import fit_noise


def outlier_rows(scores: Scores, margin: float) -> Mask:
    """A token outside the stored top is only known to be at least as far behind as the last of them."""
    is_listed = (scores.top_ids == scores.tokens[:, None]).any(axis=1)
    limits = np.where(is_listed, margin, max(thresholds.LEAST_OUTLIER_MARGIN_AT_A_FORK, margin / 2))
    return scores.usable & (scores.margins > limits)


def outlier_margin(inputs: Observations) -> float:
    """By the noise of most tokens, which a few outliers do not raise."""
    noise = min(fit_noise(inputs.choices(inputs.greedy)).scale, inputs.calibration.warn_at)
    return max(
        thresholds.LEAST_OUTLIER_MARGIN_AT_A_FORK, thresholds.OUTLIER_NOISES * max(noise, inputs.calibration.own_noise)
    )


def wrong_replies(inputs: Observations, greedy: list[Exchange], level: Level) -> list[Finding]:
    if inputs.calibration.is_too_noisy:  # Its first tokens are then no worse than the rest.
        return []
    starts = {e.id: _start(inputs.reference.noise_rows(scores)) for e, scores in inputs.scored(greedy)}
    copied = _copied(greedy, starts)
    if len(copied) > 1:
        exchange, owner = copied[0]
        summary = f"The engine gives one request the reply to another: {exchange.id} got that of {owner.id}."
        return [_finding(inputs, "wrong-reply", summary, [exchange for exchange, _ in copied], len(greedy))]
    margin = outlier_margin(inputs)
    wrong = [e for e in greedy if outlier_rows(starts[e.id], margin).any()]
    expected = inputs.calibration.healthy_outlier_rate * sum(int(start.usable.sum()) for start in starts.values())
    if len(wrong) > 1 and poisson_tail(len(wrong), expected) < level.p_value:
        summary = "Some replies start with a token that no rounding would choose, as a reply to another prompt would."
        return [_finding(inputs, "unexplained", summary, wrong, len(greedy))]
    return []


def _start(scores: Scores) -> Scores:
    return scores.only(np.arange(len(scores.tokens)) < thresholds.FIRST_TOKENS)


def _copied(greedy: list[Exchange], starts: dict[str, Scores]) -> list[tuple[Exchange, Exchange]]:
    """Replies that do not fit their own prompt, each with another prompt that got the same text and does fit it."""

    def starts_wrongly(exchange: Exchange) -> bool:
        start = starts[exchange.id]
        is_unlisted = ~(start.top_ids == start.tokens[:, None]).any(axis=1)
        return bool((start.usable & (is_unlisted | (start.margins > thresholds.LEAST_OUTLIER_MARGIN))).any())

    long = [e for e in greedy if len(e.reply.text.strip()) >= thresholds.LEAST_COPIED_CHARACTERS]
    owners = {exchange.reply.text: exchange for exchange in long if not starts_wrongly(exchange)}
    pairs = [(exchange, owners[exchange.reply.text]) for exchange in long if exchange.reply.text in owners]
    # One sentence for many prompts is another fault: a stock refusal, or a model that ignores its prompt.
    firsts = {
        owner.id: (e, owner) for e, owner in reversed(pairs) if starts_wrongly(e) and prompt_key(e) != prompt_key(owner)
    }
    return list(reversed(firsts.values()))


def _finding(inputs: Observations, name: str, summary: str, wrong: list[Exchange], replies: int) -> Finding:
    value = round(len(wrong) / replies, 3)
    return finding(name, summary, wrong, spot=worst_spot(inputs, wrong), out_of=replies, value=value, position=0)
