"""A quantised KV cache. It is a setting, and its noise is allowed for.

Rounding turns on the last digits of each key, so a replay repeats only a part of the engine's errors. They correlate
with those of the right format, and not with those of the same type in another layout.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from gencheck.causes.search_round import Cause, SearchRound
from gencheck.records.exchange import Exchange
from gencheck.records.scores import CacheFormat, Floats, ModelChange, Scores
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats import thresholds
from gencheck.stats.mismatch import Residuals

_TYPES = ("q4_0", "q4_1", "q5_0", "q5_1", "fp8")
_SIFTED = 5

_Trial = tuple[str, CacheFormat]
"""`keys` or `values`, and their format."""


def _change(formats: dict[str, CacheFormat]) -> ModelChange:
    return ModelChange(keys=formats.get("keys"), values=formats.get("values"))


def _cause(search: SearchRound, formats: dict[str, CacheFormat], how: str) -> list[Cause]:
    cache = _change(formats)
    if not (noise := search.inputs.reference.added_noise(Hypothesis(cache), search.exchanges)):
        return []
    stored = " and ".join(f"its {part} in {format.name}" for part, format in formats.items())
    summary = f"The engine's KV cache {how} {stored}, which adds about {noise:.2f} logits of noise."
    params = {"value": round(noise, 3)} | {part: format.name for part, format in formats.items()}
    assumed = Hypothesis(cache=cache, cache_noise=noise)
    return [Cause("kv-cache", summary, assumed, params, "warning", "settings", is_reported=True)]


def declared(search: SearchRound) -> list[Cause]:
    names = search.inputs.engine.kv_cache
    formats = {part: CacheFormat(name) for part, name in names.items() if name in _TYPES}  # q8_0 adds next to nothing.
    return _cause(search, formats, "is set to hold") if formats and not search.current.cache_noise else []


def _errors(replies: Sequence[Scores]) -> Floats:
    """A row of length 1 for each position with logprobs."""
    rows = np.concatenate([r.differences[r.rows] for r in map(Residuals.of, replies) if r.rows.any()])
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9)


def _correlations(search: SearchRound, trials: Sequence[_Trial], exchanges: Sequence[Exchange]) -> Floats:
    """[trial, position], of the engine's errors with those of each simulated cache."""
    hypotheses = [search.current + Hypothesis(_change(dict([trial]))) for trial in trials]
    exact, *simulated = search.scores([search.current, *hypotheses], exchanges)
    answers = ([_at_the_engines_tokens(*pair) for pair in zip(exact, row, strict=True)] for row in simulated)
    seen = _errors(exact)
    return np.array([(seen * _errors(row)).sum(axis=1) for row in answers])


def _at_the_engines_tokens(exact: Scores, simulated: Scores) -> Scores:
    if exact.logprobs is None or exact.logprob_ids is None:
        return exact
    return replace(exact, logprobs=simulated.logits_of(exact.logprob_ids) + 0 * exact.logprobs)


def _leads(search: SearchRound, trial: _Trial, exchanges: Sequence[Exchange]) -> Floats:
    """By position: how much better it correlates than the same type in another layout."""
    part, format = trial
    is_by_element = format.name == "fp8"
    decoy = (
        format._replace(is_rotated=True) if is_by_element else format._replace(is_interleaved=not format.is_interleaved)
    )
    right, wrong = _correlations(search, [trial, (part, decoy)], exchanges)
    return np.asarray(right - wrong if wrong.mean() > 0 else right)


def _nats(leads: Floats) -> float:
    return float(len(leads) * leads.mean() ** 2 / (2 * leads.var())) if leads.mean() > thresholds.CACHE_LEAD else 0.0


def _stands_out(search: SearchRound, trial: _Trial, *, chosen_among: int = 1) -> bool:
    """The evidence of all prompts has to pay for the choice, and half of the rest must come from the other prompts."""
    choosing, confirming = (_leads(search, trial, half) for half in search.widened.split)
    in_all = _nats(np.concatenate([choosing, confirming])) - math.log(chosen_among)
    return min(in_all, 2 * _nats(confirming)) > thresholds.CACHE_NATS


def _trials() -> list[_Trial]:
    layouts: dict[str, list[tuple[bool, ...]]] = {
        "keys": list(product((True, False), repeat=2)),
        "values": [(True, False), (False, False)],
    }
    return [
        (part, CacheFormat(name, *layout))
        for part in layouts
        for name in _TYPES
        for layout in (layouts[part] if name != "fp8" else [(False, False)])
    ]


def by_replay(search: SearchRound) -> list[Cause]:
    trials, halves = _trials(), (search.sample, *search.split)
    if search.current.cache_noise or not search.can(Hypothesis(_change(dict(trials[:1])))):
        return []
    if search.noise > search.inputs.calibration.four_bit_limit:  # Whatever its cause, so much must not pass.
        return []
    if not all(len(search.inputs.mismatch(exchanges)) for exchanges in halves):
        return []
    for exchanges, kept in ((search.sample, _SIFTED), (search.choosing, 1)):
        correlations = _correlations(search, trials, exchanges).mean(axis=1)
        trials = [trials[place] for place in np.argsort(-correlations)[:kept]]
    if correlations.max() < thresholds.CACHE_LEAD or not _stands_out(search, trials[0], chosen_among=len(_trials())):
        return []
    ((part, format),) = trials
    alike = "values", format._replace(is_interleaved=False)
    if part == "keys" and _stands_out(search, alike):
        trials.append(alike)
    return _cause(search, dict(trials), "behaves as if it held")
