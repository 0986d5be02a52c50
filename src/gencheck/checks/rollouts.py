"""Saved replies with the logprob of each chosen token, as training with RL keeps them: do they belong to the model?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from gencheck.checks.agreement import NOISE_TESTS
from gencheck.checks.base import Check, Judgement, finding
from gencheck.records.exchange import RAW_LOGPROBS, Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.rollouts import CLIPPED_AT, Ratios, Rollouts, WorstToken
from gencheck.records.scores import Floats, Scores
from gencheck.records.skips import Skip
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model
from gencheck.scorers.logprobs import chosen_by_row, has_rivals
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import Level
from gencheck.stats.rollouts import Pairs, k3
from gencheck.stats.sampling import Sampler
from gencheck.stats.thresholds import FEWEST_TOKENS, LEAST_EFFECT

NAME = "rollouts"

_SHIFTS, _WORST = (1, -1, 2, -2), 5


def applies_to(exchange: Exchange) -> bool:
    """One that is 0 throughout is that of a greedy token after the sampler."""
    has_them = any(entry.logprob for entry in exchange.reply.logprobs or ())
    return has_them and not (exchange.check or has_rivals(exchange) or exchange.request.settings.penalised)


def pairs_of(inputs: Observations, exchanges: Sequence[Exchange], hypothesis: Hypothesis = NO_FAULT) -> Pairs:
    scored = [(e, s) for e, s in zip(exchanges, inputs.reference.score(exchanges, hypothesis), strict=True) if s]
    return Pairs.of([s for _, s in scored], [chosen_by_row(s, e, inputs.reference.id_printed_as) for e, s in scored])


def _asked(exchange: Exchange) -> Sampler:
    return Sampler() if exchange.greedy else Sampler.asked(exchange.request.settings)


def form_of(pairs: Pairs, asked: Sampler) -> Sampler:
    """Engines give logprobs before the sampler, after its temperature, or after all of it."""
    return min(dict.fromkeys((Sampler(), Sampler(asked.temperature), asked)), key=pairs.error)


def _by_sampler(inputs: Observations) -> list[list[Exchange]]:
    given = [exchange for exchange, _ in inputs.scored(list(filter(applies_to, inputs.of(""))), NO_FAULT)]
    return [list(group) for _, group in groupby(sorted(given, key=lambda each: repr(_asked(each))), _asked)]


def note_raw_logprobs(inputs: Observations) -> None:
    """The search for a cause can then use them, whatever the sampler."""
    for group in _by_sampler(inputs):
        for exchange in group * (form_of(pairs_of(inputs, group), _asked(group[0])) == Sampler()):
            exchange.notes[RAW_LOGPROBS] = True


def _judge(inputs: Observations) -> Judgement:
    findings, figures, replies = list[Finding](), list[Rollouts](), 0
    for exchanges in (groups := _by_sampler(inputs)):
        if len((declared := pairs_of(inputs, exchanges)).raw) >= FEWEST_TOKENS:
            pairs = pairs_of(inputs, exchanges, inputs.hypothesis)
            form, level = form_of(pairs, _asked(exchanges[0])), inputs.budget.level("noise", NOISE_TESTS * len(groups))
            findings += filter(None, [_problem(inputs, exchanges, pairs, form, level)])
            figures.append(_figures(inputs, exchanges, declared, form))
            replies += len(exchanges)
    if not figures:
        raise Skip(f"fewer than {FEWEST_TOKENS} logprobs with one sampler could be matched to their tokens")
    whole = sum(figures[1:], figures[0])
    made = Judgement(
        "{} replies, {} logprobs of chosen tokens", findings, counts=(replies, whole.tokens), rollouts=whole
    )
    doubt = next((each.summary for each in findings if each.severity != "error"), None)
    return replace(made, checked=doubt[0].lower() + doubt[1:-1], outcome="inconclusive") if doubt else made


def _problem(
    inputs: Observations, exchanges: list[Exchange], pairs: Pairs, form: Sampler, level: Level
) -> Finding | None:
    calibration, error, asked = inputs.calibration, pairs.error(form, deviations=level.deviations), _asked(exchanges[0])
    made = partial(
        finding, measures=[Measure(name="error of the logprobs", value=pairs.error(form), limit=calibration.warn_at)]
    )
    # Another temperature leaves so plain a trace that it shows within the limit too.
    fitted = round(pairs.temperature(form), 2)
    is_other = abs(fitted / form.temperature - 1) > LEAST_EFFECT / 2
    if is_other and pairs.error(form.but(temperature=fitted)) < min(calibration.warn_at, error / 2):
        summary = f"The logprobs are those at a temperature of {fitted:g}"
        if exchanges[0].request.settings.temperature is None:
            return made("temperature", f"{summary}; give that as --temperature.", exchanges, severity="warning")
        return made(
            "temperature", f"{summary}, not {asked.temperature:g}.", exchanges, value=fitted, asked=asked.temperature
        )
    if error <= calibration.warn_at:
        return None
    for shift in _SHIFTS:
        if min(pairs.error(each, shift) for each in (Sampler(), asked)) < min(calibration.fail_at, error / 2):
            where = f"{abs(shift)} place{'s' * (abs(shift) > 1)} too {'late' if shift > 0 else 'early'}"
            fix = "Look for an off-by-one where the logprobs are cut from the prompt's, or joined across turns."
            return made("logprobs", f"Each token's logprob stands {where}.", exchanges, fix=fix, shift=shift)
    summary = "The logprobs lie further from the model's than rounding can explain."
    return made("logprobs", summary, exchanges, severity="error" if error > calibration.fail_at else "warning")


def _figures(inputs: Observations, exchanges: list[Exchange], pairs: Pairs, form: Sampler) -> Rollouts:
    model, twin = pairs.model(form), changed_model(rounding=inputs.calibration.precision)
    rounded = pairs_of(inputs, exchanges, twin) if inputs.reference.can(twin) else None
    healthy = model - rounded.model(form) if rounded and len(rounded.raw) == len(model) else None
    tokens = [(e, s, row) for e, s in inputs.scored(exchanges, NO_FAULT) for row in _rows_of(inputs, e, s)]
    worst = [
        WorstToken(
            exchange=tokens[n][0].id,
            position=tokens[n][2],
            text=inputs.reference.text([tokens[n][1].output[tokens[n][2]]]),
            engine=pairs.engine[n],
            model=model[n],
        )
        for n in np.argsort(-np.abs(model - pairs.engine))[:_WORST]
    ]
    words = (
        "raw"
        if form == Sampler()
        else "after temperature"
        if form == Sampler(form.temperature)
        else "after the sampler"
    )
    return Rollouts(
        tokens=len(model),
        logprobs_are=words,
        k3=k3(model - pairs.engine),
        expected_k3=None if healthy is None else k3(healthy),
        ratios=_ratios(model - pairs.engine, pairs),
        expected_ratios=None if healthy is None else _ratios(healthy, pairs),
        worst=worst,
    )


def _rows_of(inputs: Observations, exchange: Exchange, scores: Scores) -> list[int]:
    is_known = np.isfinite(chosen_by_row(scores, exchange, inputs.reference.id_printed_as))
    return np.flatnonzero(scores.usable & is_known).tolist()


def _ratios(logarithms: Floats, pairs: Pairs) -> Ratios:
    def span(values: Floats) -> tuple[float, float]:
        low, high = np.exp(np.clip([values.min(), values.max()], -50, 50))
        return float(low), float(high)

    outside = float(np.mean(np.abs(np.expm1(np.minimum(logarithms, 50))) > CLIPPED_AT))
    return Ratios(
        tokens=span(logarithms), sequences=span(np.bincount(pairs.reply, logarithms).astype(float)), outside=outside
    )


CHECK = Check(NAME, ("logprobs", "temperature"), _judge, depth="quick")
