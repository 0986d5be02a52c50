"""A repetition penalty that the request did not ask for. It reuses the logits in hand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gencheck.causes.cause import Cause, Family
from gencheck.causes.trials import Trials
from gencheck.records.request import NEUTRAL, PENALTIES
from gencheck.records.scores import Scores
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.stats.budget import LIKELIER
from gencheck.stats.comparison import gain_in_tokens
from gencheck.stats.mismatch import Residuals
from gencheck.stats.penalties import REACHES, PenaltyFit, fit_penalty
from gencheck.stats.thresholds import SAME_PENALTY

ID = "repetition-penalty"
_UNLISTED = -1e4


def _cause(trials: Trials, name: str, value: float, summary: str, change: Hypothesis = NO_FAULT) -> Cause:
    is_forced, declared = change.penalty_is_forced, trials.card.sampling_defaults.get(name) if trials.card else None
    cause = Cause(ID, summary, change, {"value": round(value, 3), "parameter": name}, "warning", "settings")
    if declared and abs(declared - value) < SAME_PENALTY and not is_forced:
        words = name.replace("_", " ")
        summary = f"The engine applies the {words} of {declared:g} that the model's generation_config.json declares."
        return replace(cause, summary=summary, severity="info", blame="model")
    return replace(cause, severity="error", blame="engine") if is_forced else cause


def _of_fit(trials: Trials, name: str, fit: PenaltyFit) -> Cause:
    words, reach = name.replace("_", " "), fit.penalty.reach
    summary = f"The engine applies a {words} of {fit.value:.2f} that was not asked for, over {reach}."
    is_set = all(getattr(exchange.request.settings, name) is not None for exchange in trials.replies)
    cause = _cause(trials, name, fit.value, summary, Hypothesis(hidden_penalty=fit.penalty, penalty_is_forced=is_set))
    return replace(cause, params=cause.params | {"low": round(fit.low, 3), "high": round(fit.high, 3)}, curve=fit.curve)


def _without_one(trials: Trials, name: str) -> list[Scores]:
    unset = [exchange for exchange in trials.replies if getattr(exchange.request.settings, name) is None]
    return [trials.rows[exchange.id] for exchange in unset or trials.replies]


def _refit(name: str, trials: Trials) -> Cause:
    fit = fit_penalty(_without_one(trials, name), name, with_interval=True)
    return replace(_of_fit(trials, name, fit), refit=partial(_refit, name))


def _likely(trials: Trials) -> Iterator[Cause]:
    if not trials.inputs.reference.has_logits or trials.current.hidden_penalty:
        return
    if trials.inputs.calibration.uses_logprobs and not trials.is_suspect:  # The logprobs would have shown it.
        return
    for name in PENALTIES:
        fit = fit_penalty(_without_one(trials, name), name, REACHES[::3])
        if round(fit.value, 2) > NEUTRAL[name]:
            yield replace(_of_fit(trials, name, fit), refit=partial(_refit, name))


def _as_the_engine_saw_it(scores: Scores) -> Scores | None:
    """With its own logprobs for logits, so that no rounding is left. The reference gives only their offset."""
    if scores.logprobs is None or scores.logprob_ids is None or scores.temperature:
        return None
    logprobs = np.nan_to_num(scores.logprobs, nan=_UNLISTED)
    own = np.where(scores.logprob_ids == scores.tokens[:, None], logprobs, _UNLISTED).max(axis=1)
    order = np.argsort(-logprobs, axis=1, kind="stable")
    ids, logits = (np.take_along_axis(each, order, axis=1) for each in (scores.logprob_ids, logprobs - own[:, None]))
    seen = replace(scores, top_ids=ids, top_logits=logits + scores.chosen[:, None])
    return seen.only(Residuals.of(scores).rows & (own > _UNLISTED))


def _passed_over(replies: Sequence[Scores]) -> int:
    return sum(int((scores.usable & (scores.margins > 1e-3)).sum()) for scores in replies)


def _from_its_logprobs(trials: Trials) -> Iterator[Cause]:
    """A greedy engine without a penalty never passes over its own first token, so however small a one shows."""
    plain = [trials.rows[exchange.id] for exchange in trials.replies if not exchange.request.settings.penalised]
    replies = list(filter(None, map(_as_the_engine_saw_it, plain)))
    if not trials.inputs.reference.has_logits or (passed_over := _passed_over(replies)) < 2:
        return
    fits, defaults = (
        {name: fit_penalty(replies, name).log_likelihood for name in PENALTIES},
        trials.inputs.engine.defaults,
    )
    alike = [
        name for name in sorted(fits, key=lambda name: -fits[name]) if fits[name] > max(fits.values()) - LIKELIER.nats
    ]
    name = next((name for name in alike if defaults.get(name, NEUTRAL[name]) != NEUTRAL[name]), alike[0])
    fit = fit_penalty(replies, name, with_interval=True)
    penalised = list(map(fit.penalty.applied, replies))
    is_likelier = gain_in_tokens(replies, penalised) > trials.inputs.budget.level("cause", len(PENALTIES)).nats
    if is_likelier and 2 * _passed_over(penalised) < passed_over:
        cause = replace(_of_fit(trials, name, fit), is_reported=True)
        others = [other for other in alike if other != name and defaults.get(name, NEUTRAL[name]) == NEUTRAL[name]]
        yield replace(cause, params=cause.params | {"alike": others}) if others else cause


def _reported(trials: Trials, _found: Sequence[Cause]) -> Iterator[Cause]:
    """One that is too small to stand out from the noise."""
    is_shown = any(exchange.greedy and not exchange.request.settings.penalised for exchange in trials.replies)
    for name in PENALTIES if is_shown and not trials.current.hidden_penalty else ():
        if (value := trials.inputs.engine.defaults.get(name, NEUTRAL[name])) != NEUTRAL[name]:
            words = name.replace("_", " ")
            summary = f"The engine reports a default {words} of {value:g}, which changes even greedy replies."
            yield _cause(trials, name, value, summary)


FAMILY = Family("a hidden penalty", (ID,), facts=_from_its_logprobs, likely=_likely, symptoms=_reported)
