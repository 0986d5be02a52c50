"""Whether an engine's logprobs can stand for its logits."""

from collections.abc import Sequence

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.scores import Scores
from gencheck.scorers.logprobs import has_rivals
from gencheck.stats import thresholds
from gencheck.stats.mismatch import Residuals, logprob_factor, mismatch_of, with_factor
from gencheck.stats.noise import Choices, fit_noise

NONE_GIVEN = "the replies have none"


def why_unusable(scored: Sequence[tuple[Exchange, Scores]]) -> str | None:
    """It completes "Logprobs were not used, since …". The scores hold only the rows that measure noise."""
    given = [(exchange, scores) for exchange, scores in scored if has_rivals(exchange)]
    if not given:
        return NONE_GIVEN
    compared = [(exchange, scores.only(Residuals.of(scores).rows)) for exchange, scores in given]
    rows = sum(int(scores.usable.sum()) for _, scores in compared)
    if rows < sum(scores.usable.sum() for _, scores in given) / 2:
        return "they do not list the tokens of the replies"
    most = sum(scores.usable.sum() for _, scores in scored) / 2
    if rows < max(thresholds.FEWEST_TOKENS, min(thresholds.TOKENS_TO_SEARCH_ON_GREEDY, most)):
        return "too few tokens had them"
    greedy = [scores for exchange, scores in compared if exchange.greedy]
    if share_chosen(greedy) < thresholds.LEAST_SHARE_CHOSEN:
        return "the engine often chooses other tokens than they put first"
    return "they lie much further from the model than its tokens do" if _is_beyond_the_tokens(greedy) else None


def share_chosen(greedy: Sequence[Scores]) -> float:
    """Of the tokens: those that the engine's own logprobs put first. A penalty lowers it rightly."""
    firsts = [np.ones(0, bool)]
    for scores in greedy:
        if scores.logprobs is not None and scores.logprob_ids is not None:
            rows, values = Residuals.of(scores).rows, np.nan_to_num(scores.logprobs, nan=-np.inf)
            own = np.where(scores.logprob_ids == scores.tokens[:, None], values, -np.inf).max(axis=1)
            firsts.append((own >= values.max(axis=1))[rows])
    return float(joined.mean()) if len(joined := np.concatenate(firsts)) else 1.0


def _is_beyond_the_tokens(greedy: Sequence[Scores]) -> bool:
    """A constant factor is a known form, and is left for the search to name."""
    factor, choices = logprob_factor(greedy), Choices.of(greedy)
    least = thresholds.LEAST_NOISE_FOR_A_MISMATCH * mismatch_of([with_factor(s, factor) for s in greedy]).size
    fit = fit_noise(choices)
    return fit.scale < least and fit.log_likelihood - choices.log_likelihoods(least).sum() > thresholds.DISHONEST_NATS
