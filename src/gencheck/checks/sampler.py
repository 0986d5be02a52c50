"""The sampler that the engine really applies, beside the one that was asked for."""

from collections import defaultdict
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, finding, require_low_noise
from gencheck.checks.prober import Probe, Prober
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import NEUTRAL, Request
from gencheck.records.run import SettingReading
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.observations import Observations
from gencheck.stats import sampling
from gencheck.stats.excess import tokens_exceed
from gencheck.stats.noise import Choices, fit_noise
from gencheck.stats.penalties import REACHES, fit_penalty
from gencheck.stats.sampling import Sampler
from gencheck.stats.thresholds import FEWEST_DRAWS, HOTTEST_DEFAULT

NAME = "sampler"

SPELLED_OUT, PLAIN, TRUNCATED = "every setting spelled out", "a plain client", "with truncation"
_TOKENS = 80
_MOST_GROUPS = 8
# Noise moves the edges of a truncation, which favours a wrong sampler by this much a draw for each logit of noise.
_NATS_OF_NOISE = 0.02
_GARBLED_TOKENS, _GARBLED_NATS = 4, 8.0
_FINEST_NOISE = 0.03
# Stock defaults go as far as top-k 20, top-p 0.8 and min-p 0.1. A fitted value is a little off.
_TIGHTEST_STOCK_DEFAULTS = {"top_k": 15, "top_p": 0.75, "min_p": 0.15}


def ask(prober: Prober) -> None:
    if not prober.info.can("temperature"):
        raise Skip("the engine takes no temperature")
    random, count = prober.random(NAME), 16 if prober.deep else 7
    plan = {SPELLED_OUT: {"temperature": 0.7}, PLAIN: {"temperature": 1.0}}
    if prober.deep:
        wanted = {"top_k": 20, "top_p": 0.9}
        plan[TRUNCATED] = {"temperature": 0.9, **{name: v for name, v in wanted.items() if prober.info.can(name)}}
    for client, settings in plan.items():
        probes = []
        for index in range(count):
            request = _open_request(prober, random, index).but(max_tokens=_TOKENS, **settings)
            # Some engines start every request from one seed unless they are given another.
            request = request.but(seed=random.randrange(2**31)) if prober.info.can("seed") else request
            probes.append(Probe(client, request if client == PLAIN else prober.with_neutral_settings(request)))
        prober.send(NAME, probes)


def _open_request(prober: Prober, random: Random, index: int) -> Request:
    if prober.chats:
        return Request(messages=prompts.open_chats(random)[("story", "letter", "explanation")[index % 3]])
    return Request(prompt=prompts.open_texts(random)[("tale", "diary", "essay", "review")[index % 4]])


def judge(inputs: Observations) -> Judgement:
    if not inputs.reference.has_logits:
        raise Skip("it needs the reference's whole distribution")
    groups: dict[tuple[str, str], list[Exchange]] = defaultdict(list)
    for exchange in [*inputs.of(NAME), *inputs.main_replies]:
        settings = exchange.request.settings
        # Replies that were picked for looking wrong would seem hotter than the engine is.
        if not exchange.greedy and not exchange.notes.get("is_suspect"):
            client = exchange.probe if exchange.check == NAME else "your requests"
            groups[client, repr(settings.model_dump(include={"temperature", *NEUTRAL}))].append(exchange)
    draws = {key: _draws(inputs, group) for key, group in groups.items()}
    enough = [key for key in groups if len(draws[key]) >= FEWEST_DRAWS][:_MOST_GROUPS]
    if not enough:
        _require_a_usual_temperature(inputs)
        raise Skip(f"it takes {FEWEST_DRAWS} sampled tokens with the same settings")
    require_low_noise(inputs)
    nats = inputs.budget.level(NAME, tests=len(enough) * (1 + len(sampling.TRUNCATIONS))).nats
    judged = [pair for key in enough for pair in _judge_group(inputs, key[0], groups[key], draws[key], nats)]
    if not any(found and found.severity == "error" for _, found in judged):
        _require_a_usual_temperature(inputs)
    return Judgement(
        "{} replies, {} sampled tokens",
        [found for _, found in judged if found],
        sampling=[*(reading for reading, _ in judged), *_penalty_readings(inputs)],
        counts=(sum(len(groups[key]) for key in enough), sum(len(draws[key]) for key in enough)),
    )


def _require_a_usual_temperature(inputs: Observations) -> None:
    """Where none is known, any text at all would fit a temperature that is high enough."""
    unknown = [e for e in inputs.main_replies if e.request.settings.temperature is None and not e.greedy]
    _, limit = sampling.honest_temperatures(HOTTEST_DEFAULT, inputs.calibration.noise)
    if tokens_exceed(inputs.noise_rows(unknown), limit, inputs.budget.level(NAME, tests=1)):
        fitted = fit_noise(inputs.choices(unknown)).scale
        raise Inconclusive(f"the replies fit a temperature of {fitted:.2g}, and none is known; give --temperature")


def _draws(inputs: Observations, group: list[Exchange]) -> Choices:
    """Once a text is garbled it no longer tokenises as it was drawn, which would look like a higher temperature."""
    kept = []
    for exchange, scores in inputs.scored(group):
        surprise = np.cumsum(np.pad(scores.log_total - scores.chosen, (_GARBLED_TOKENS, 0)))
        garbled = np.logical_or.accumulate(
            surprise[_GARBLED_TOKENS:] - surprise[:-_GARBLED_TOKENS] > _GARBLED_TOKENS * _GARBLED_NATS
        )
        sound = np.ones_like(garbled) if exchange.reply.token_ids else ~np.pad(garbled[:-1], (1, 0))
        kept.append(inputs.reference.noise_rows(scores).only(sound))
    return Choices.of(kept)


def _judge_group(
    inputs: Observations, client: str, group: list[Exchange], draws: Choices, nats: float
) -> Iterator[tuple[SettingReading, Finding | None]]:
    settings, noise = group[0].request.settings, max(inputs.calibration.noise, _FINEST_NOISE)
    asked, needed = Sampler.asked(settings), nats + _NATS_OF_NOISE * noise * len(draws)
    if settings.temperature is None:  # Unknown, so it is estimated and not assumed.
        asked = sampling.fit_sampler(draws, asked, {"temperature"}, noise).sampler
    fit, gains = sampling.departures(draws, asked, noise, needed)
    for name in ("temperature", *sampling.TRUNCATIONS):
        value, low, high = sampling.setting_range(draws, fit.sampler, name, noise)
        if name == "temperature":
            value, low = sampling.without_noise(value, noise), sampling.without_noise(low, 1.4 * noise)
        reading = SettingReading(
            client=client, name=name, asked=getattr(settings, name), applied=round(value, 3), low=low, high=high
        )
        is_known = group[0].check != "" or reading.asked is not None
        is_fault = name in gains and is_known and (reading.asked is not None or name != "temperature")
        yield reading, _finding(inputs, reading, group, gains[name], needed) if is_fault else None


def _finding(
    inputs: Observations, reading: SettingReading, group: list[Exchange], gain: float, needed: float
) -> Finding:
    name, card = reading.name, inputs.reference.card
    label, value = name.replace("_", "-"), reading.applied
    rounded = float(f"{value:.2g}")
    measures = [
        Measure(name=f"{label} applied", value=value),
        Measure(name="log-likelihood gain", value=gain, limit=needed),
    ]
    params: dict[str, Any] = {
        "value": value,
        "asked": reading.asked,
        "low": reading.low,
        "high": reading.high,
        "parameter": name,
    }
    if reading.asked is not None:
        summary = f"The engine samples with {label} {rounded:g} when it is asked for {reading.asked:g}."
        # A cut that the request had no way to lift can look like another one.
        could_lift_all = all(getattr(group[0].request.settings, other) is not None for other in sampling.TRUNCATIONS)
        is_sure = name == "temperature" or could_lift_all or _is_looser(name, value, reading.asked)
        severity, blame = ("error", "engine") if is_sure else ("warning", "unknown")
        made = finding(label, summary, group, severity=severity, blame=blame, measures=measures, **params)  # type: ignore[arg-type]
        if name == "temperature" and value > reading.asked and not inputs.measured:
            made.evidence.notes.append(
                "With no greedy replies or logprobs, a fault in the forward pass can look the same. "
                "`gencheck run` tells them apart."
            )
        return made
    if card and set(card.sampling_defaults) & set(sampling.TRUNCATIONS):
        declared = ", ".join(f"{n} {v:g}" for n, v in card.sampling_defaults.items() if n in sampling.TRUNCATIONS)
        summary = (
            f"The engine cuts unlikely tokens unasked, and the model's generation_config.json declares {declared}."
        )
        return finding(label, summary, group, severity="info", blame="model", measures=measures, **params)
    summary = f"The engine applies {label} of about {rounded:g} to requests that do not set it."
    made = finding(label, summary, group, severity="warning", blame="settings", measures=measures, **params)
    made.severity = "warning" if _is_looser(name, _TIGHTEST_STOCK_DEFAULTS[name], value) else "info"
    reported = {n: v for n, v in inputs.engine.defaults.items() if n in sampling.TRUNCATIONS and v != NEUTRAL[n]}
    if reported:
        listed = ", ".join(f"{n} {v:g}" for n, v in reported.items())
        made.evidence.notes.append(f"The engine reports the defaults {listed}; the tightest hides the others.")
    return made


def _is_looser(name: str, applied: float, asked: float) -> bool:
    if name == "top_k":
        return asked > 0 and (applied == 0 or applied > asked)
    return applied > asked if name == "top_p" else applied < asked


def _penalty_readings(inputs: Observations) -> list[SettingReading]:
    """Greedy replies measure a penalty far better than sampled ones."""
    plain = [exchange for exchange in inputs.greedy if exchange.request.settings.repetition_penalty is None]
    scored = inputs.scored(plain, inputs.hypothesis.but(hidden_penalty=None))
    if not scored:
        return []
    hidden = inputs.hypothesis.hidden_penalty
    replies = [inputs.reference.noise_rows(scores) for _, scores in scored]
    fit = fit_penalty(replies, "repetition_penalty", [hidden.reach if hidden else REACHES[0]], with_interval=True)
    name = "repetition_penalty"
    return [
        SettingReading(client=PLAIN, name=name, asked=None, applied=round(fit.value, 3), low=fit.low, high=fit.high)
    ]


CHECK = Check(NAME, ("temperature", "top-k", "top-p", "min-p"), judge, ask, needs_the_model=True)
