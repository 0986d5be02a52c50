"""Temperature and truncation, estimated from sampled tokens with no shared seed."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gencheck.records.request import Settings
from gencheck.records.scores import Floats
from gencheck.stats.noise import Choices
from gencheck.stats.search import interval, maximise
from gencheck.stats.thresholds import TRUNCATION_LEAK

TRUNCATIONS: dict[str, tuple[float, ...]] = {
    "top_k": (0, 120, 100, 80, 64, 50, 40, 30, 25, 20, 15, 10, 8, 5, 4, 3, 2),
    "top_p": (1.0, 0.99, 0.98, 0.97, 0.95, 0.92, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5, 0.4, 0.3),
    "min_p": (0.0, 0.002, 0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.5),
}
COLDEST, HOTTEST = 0.02, 5.0

_OUTLIER_PROBABILITY = 1e-9
_USUAL_TOP_K = 40


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: float = 0
    top_p: float = 1.0
    min_p: float = 0.0
    temperature_first: bool = True
    """Engines differ, rightly, in whether temperature comes before truncation."""

    @classmethod
    def asked(cls, settings: Settings) -> "Sampler":
        given = settings.given()
        return cls(**{name: given[name] for name in ("temperature", *TRUNCATIONS) if name in given})

    def but(self, **changes: Any) -> "Sampler":
        return replace(self, **changes)


def _edges(draws: Choices, sampler: Sampler) -> Floats:
    """For each position, the relative logit below which tokens are cut."""
    heat = sampler.temperature if sampler.temperature_first else 1.0
    rivals, rows = draws.rivals, np.arange(len(draws))
    between = np.column_stack([(rivals[:, :-1] + rivals[:, 1:]) / 2, np.full(len(draws), -1e3)])
    edge = np.full(len(draws), heat * math.log(sampler.min_p) if sampler.min_p else -1e3)
    ranks = np.cumsum(draws.counts, axis=1)
    if sampler.top_k > 0:
        edge = np.maximum(edge, between[rows, (ranks[:, :-1] < sampler.top_k).sum(axis=1)])
    if sampler.top_p < 1:
        weights = np.exp(rivals / heat) * draws.counts
        mass = np.cumsum(weights * (ranks <= sampler.top_k) if sampler.top_k > 0 else weights, axis=1)
        edge = np.maximum(edge, between[rows, (mass[:, :-1] < sampler.top_p * mass[:, -1:]).sum(axis=1)])
    return edge


def logprobs_after(draws: Choices, sampler: Sampler) -> Floats:
    """Of the chosen tokens. One that noise has carried across the edge counts as kept."""
    edge = np.minimum(_edges(draws, sampler), -draws.margins)
    weights = np.exp(np.maximum(draws.rivals / sampler.temperature, -60)) * draws.counts
    return -draws.margins / sampler.temperature - np.log((weights * (draws.rivals >= edge[:, None] - 1e-4)).sum(axis=1))


def log_likelihood(draws: Choices, sampler: Sampler, noise: float) -> float:
    weights = np.exp(np.maximum(draws.rivals / sampler.temperature, -60)) * draws.counts
    chosen = np.exp(np.maximum(-draws.margins / sampler.temperature, -60))
    probability = chosen / weights.sum(axis=1)
    if sampler.top_k > 0 or sampler.top_p < 1 or sampler.min_p:
        edge, softness = _edges(draws, sampler).astype(np.float32), 2 * max(noise, 0.02)
        kept = (weights * (1 + np.tanh((draws.rivals - edge[:, None]) / softness))).sum(axis=1)
        truncated = chosen * (1 + np.tanh((-draws.margins - edge) / softness)) / kept
        probability = (1 - TRUNCATION_LEAK) * truncated + TRUNCATION_LEAK * probability
    return float(np.log(probability + _OUTLIER_PROBABILITY).sum(dtype=np.float64))


def gain_without_truncation(draws: Choices, asked: Sampler, noise: float) -> float:
    """The evidence that the truncation was ignored, in nats. An engine may then apply a default top-k."""
    ignoring = (Sampler(asked.temperature, top_k) for top_k in (0, _USUAL_TOP_K))
    obeying = (asked.but(temperature_first=first) for first in (True, False))
    without, with_it = (max(log_likelihood(draws, each, noise) for each in side) for side in (ignoring, obeying))
    return without - with_it


def honest_temperatures(asked: float, noise: float) -> tuple[float, float]:
    """What a correct engine may seem to use: quantisation looks like a higher temperature."""
    return max(COLDEST, 0.88 * asked), 1.06 * math.hypot(asked, 1.6 * noise)


def without_noise(temperature: float, noise: float) -> float:
    return math.sqrt(max(temperature**2 - (1.15 * noise) ** 2, 0))


class SamplerFit(NamedTuple):
    sampler: Sampler
    log_likelihood: float


def fit_sampler(draws: Choices, asked: Sampler, free: Collection[str], noise: float) -> SamplerFit:
    """The best sampler that differs from the one asked for only in the `free` settings."""
    low, high = (COLDEST, HOTTEST) if "temperature" in free else honest_temperatures(asked.temperature, noise)

    def with_best_temperature(sampler: Sampler) -> SamplerFit:
        log_heat, value = maximise(
            lambda x: log_likelihood(draws, sampler.but(temperature=math.exp(x)), noise),
            math.log(low),
            math.log(high),
            *((9, 7) if "temperature" in free else (3, 4)),
        )
        return SamplerFit(sampler.but(temperature=math.exp(log_heat)), value)

    fits = []
    loose = [name for name in TRUNCATIONS if name in free]
    order_matters = asked.top_p < 1 or asked.min_p or {"top_p", "min_p"} & set(free)
    for first in (True, False) if order_matters else (True,):
        fit = with_best_temperature(asked.but(temperature_first=first))
        for _ in range(2 if loose else 0):
            sampler = fit.sampler
            for name in loose:
                options = [sampler.but(**{name: value}) for value in TRUNCATIONS[name]]
                sampler = max([sampler, *options], key=lambda option: log_likelihood(draws, option, noise))
            if sampler == fit.sampler:
                break
            fit = with_best_temperature(sampler)
        fits.append(fit)
    # With temperature first, an edge seems to pin the temperature down, so that order has to earn its place.
    return max(fits, key=lambda fit: fit.log_likelihood - 2 * fit.sampler.temperature_first)


def departures(draws: Choices, asked: Sampler, noise: float, needed: float) -> tuple[SamplerFit, dict[str, float]]:
    """The applied sampler, and each setting that must differ from the request, with its gain in nats."""
    fits: dict[frozenset[str], SamplerFit] = {}

    def value(free: frozenset[str]) -> float:
        if free not in fits:
            fits[free] = fit_sampler(draws, asked, free, noise)
        return fits[free].log_likelihood

    free: frozenset[str] = frozenset()
    while others := [free | {name} for name in ("temperature", *TRUNCATIONS) if name not in free]:
        best = max(others, key=value)
        if value(best) - value(free) < needed:
            break
        free = best
    for name in sorted(
        free, key=lambda name: name != "temperature"
    ):  # At first, truncation can look like a lower temperature.
        if value(free) - value(free - {name}) < needed:
            free -= {name}
    return fits[free], {name: value(free) - value(free - {name}) for name in sorted(free)}


def setting_range(draws: Choices, sampler: Sampler, name: str, noise: float) -> tuple[float, float, float]:
    """The estimate of one setting with the others held, and its 95% interval."""

    def likelihood(value: float) -> float:
        return log_likelihood(draws, sampler.but(**{name: value}), noise)

    if name == "temperature":
        best = math.exp(maximise(lambda x: likelihood(math.exp(x)), math.log(COLDEST), math.log(HOTTEST), 9, 8)[0])
        return best, *interval(likelihood, best, COLDEST, HOTTEST)
    values = {value: likelihood(value) for value in (*TRUNCATIONS[name], getattr(sampler, name))}
    floor = min(max(values.values()) - 1.92, values[getattr(sampler, name)])
    # Top-k 0 means no limit, so it sorts last.
    fitting = sorted((v for v in values if values[v] >= floor), key=lambda v: v or (math.inf if name == "top_k" else 0))
    return getattr(sampler, name), fitting[0], fitting[-1]
