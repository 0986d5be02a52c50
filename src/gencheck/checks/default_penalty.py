"""A default penalty that is too small to stand out from the noise. The engine itself gives it away."""

from dataclasses import replace

import numpy as np

from gencheck.checks.base import finding
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import NEUTRAL, PENALTIES
from gencheck.records.scores import Scores
from gencheck.scorers.judge_input import JudgeInput
from gencheck.stats.mismatch import Residuals
from gencheck.stats.penalties import fit_penalty
from gencheck.stats.thresholds import SAME_PENALTY

# A greedy engine without a penalty never passes over its own first token.
_FEWEST_PASSED_OVER, _SHARE_LEFT = 4, 0.25


def default_penalties(inputs: JudgeInput) -> list[Finding]:
    probes = [exchange for exchange in inputs.greedy if not exchange.request.settings.penalised]
    if not probes or inputs.hypothesis.hidden_penalty:
        return []
    reported = {n: value for n in PENALTIES if (value := inputs.engine.defaults.get(n, NEUTRAL[n])) != NEUTRAL[n]}
    values, how = (reported, "reports") if reported else (_from_its_logprobs(inputs, probes), "applies")
    return [_finding(inputs, name, value, how, probes) for name, value in values.items()]


def _as_the_engine_saw_it(scores: Scores) -> Scores | None:
    """With its own logprobs for logits, so that no rounding is left. The reference gives only their offset."""
    if scores.logprobs is None or scores.logprob_ids is None:
        return None
    logprobs = np.nan_to_num(scores.logprobs, nan=-1e4)
    own = np.where(scores.logprob_ids == scores.tokens[:, None], logprobs, -1e4).max(axis=1)
    order = np.argsort(-logprobs, axis=1, kind="stable")
    ids, logits = (np.take_along_axis(each, order, axis=1) for each in (scores.logprob_ids, logprobs - own[:, None]))
    seen = replace(scores, top_ids=ids, top_logits=logits + scores.chosen[:, None])
    return seen.only(Residuals.of(scores).rows & (own > -1e4))


def _passed_over(replies: list[Scores]) -> int:
    return sum(int((scores.usable & (scores.margins > 1e-3)).sum()) for scores in replies)


def _from_its_logprobs(inputs: JudgeInput, probes: list[Exchange]) -> dict[str, float]:
    replies = list(filter(None, map(_as_the_engine_saw_it, inputs.noise_rows(probes))))
    if not inputs.reference.has_logits or (passed_over := _passed_over(replies)) < _FEWEST_PASSED_OVER:
        return {}
    name, fit = max(((name, fit_penalty(replies, name)) for name in PENALTIES), key=lambda pair: pair[1].log_likelihood)
    is_explained = _passed_over(list(map(fit.penalty.applied, replies))) <= _SHARE_LEFT * passed_over
    return {name: round(fit.value, 3)} if is_explained else {}


def _finding(inputs: JudgeInput, name: str, value: float, how: str, probes: list[Exchange]) -> Finding:
    summary = f"The engine {how} a default {name.replace('_', ' ')} of {value:g}, which changes even greedy replies."
    made = finding(
        "repetition-penalty", summary, probes, severity="warning", blame="settings", value=value, parameter=name
    )
    declared = inputs.card.sampling_defaults.get(name) if inputs.card else None
    if declared and abs(declared - value) < SAME_PENALTY:
        made.severity, made.blame = "info", "model"
        made.summary += " The model's generation_config.json declares it."
    return made
