"""The estimators recover known values from simulated choices, and their tests keep within the budget."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gencheck.records.request import Settings
from gencheck.records.scores import NO_TOKEN, Scores
from gencheck.reference.sampler import pick_token
from gencheck.reference.summaries import summarise
from gencheck.stats import budget
from gencheck.stats.excess import excess
from gencheck.stats.noise import Choices, break_point, fit_noise
from gencheck.stats.penalties import REACHES, repeats
from gencheck.stats.sampling import Sampler, departures, gain_without_truncation

NOISE_NATS, SAMPLER_NATS = (budget.Budget().level(family, tests=4).nats for family in ("noise", "sampler"))
seeds = st.integers(0, 2**32 - 1)


def logits_like_a_models(random, rows):
    return (
        -random.uniform(1.1, 3.0, (rows, 1)) * np.log(np.arange(1, 301)) + random.gumbel(0, 0.7, (rows, 300))
    ).astype("f")


def replies_of(logits, picks, *, sampled=False, replies=10):
    parts = []
    for rows in np.array_split(np.arange(len(logits)), replies):
        tokens = np.array([*picks[rows], NO_TOKEN])
        fields = summarise(torch.tensor(logits[[*rows, 0]]), tokens.tolist(), [], sampled)
        parts.append(Scores(prompt=(0,), tokens=tokens, usable=tokens != NO_TOKEN, **fields))
    return parts


def noisy_greedy(random, scale, rows=900):
    logits = logits_like_a_models(random, rows)
    return replies_of(logits, (logits + random.gumbel(0, scale, logits.shape)).argmax(1))


def drawn(random, noise=0.0, rows=500, **applied):
    logits = logits_like_a_models(random, rows)
    seen = logits + random.normal(0, 1.28 * noise, logits.shape)
    picks = np.array([pick_token(row, Settings(**applied), [0], [], random) for row in seen])
    return Choices.of(replies_of(logits, picks, sampled=True))


def test_the_shares_add_up_to_the_budget():
    assert sum(budget.SHARES.values()) == pytest.approx(budget.WHOLE_RUN)


@given(seeds, st.floats(0.15, 0.6))
def test_the_noise_scale_is_recovered(seed, scale):
    assert fit_noise(Choices.of(noisy_greedy(np.random.default_rng(seed), scale))).scale == pytest.approx(
        scale, rel=0.3
    )


def test_an_engine_right_at_its_limit_is_not_accused():
    random = np.random.default_rng(0)
    runs = [noisy_greedy(random, 0.3) for _ in range(200)]
    assert sum(excess(replies, 0.3).nats > NOISE_NATS for replies in runs) == 0
    assert sum(excess(replies, 0.15).nats > NOISE_NATS for replies in runs) > 190


def test_one_token_never_fails_an_engine():
    replies = noisy_greedy(np.random.default_rng(1), 0.01)
    replies[0].chosen[5] -= 40
    assert excess(replies, 0.05, outlier_rate=0.003).nats == 0


@pytest.mark.slow
@settings(max_examples=15)
@given(seeds, st.sampled_from([0.03, 0.3, 0.55]))
def test_an_honest_sampler_is_not_accused_however_noisy(seed, noise):
    draws = drawn(np.random.default_rng(seed), noise, temperature=0.7, top_p=0.9)
    assert departures(draws, Sampler(0.7, top_p=0.9), noise, SAMPLER_NATS + 10 * noise)[1] == {}


@pytest.mark.parametrize(
    ("name", "value"), [("temperature", 1.4), ("temperature", 0.5), ("top_k", 5), ("top_p", 0.7), ("min_p", 0.1)]
)
def test_the_applied_setting_is_named(name, value):
    draws = drawn(np.random.default_rng(2), **{"temperature": 1.0, name: value})
    fit, gains = departures(draws, Sampler(1.0), 0.03, SAMPLER_NATS)
    assert list(gains) == [name]
    assert getattr(fit.sampler, name) == pytest.approx(value, rel=0.15)


@given(seeds, st.sampled_from([{"top_k": 2}, {"top_p": 0.05}, {"min_p": 0.7}]), st.sampled_from([0.03, 0.3, 0.75]))
def test_a_truncation_is_told_from_none_however_noisy(seed, cut, noise):
    random, asked = np.random.default_rng(seed), Sampler(1.3, **cut)
    obeying, ignoring = (drawn(random, noise, rows=32, temperature=1.3, **applied) for applied in (cut, {}))
    assert gain_without_truncation(obeying, asked, noise) < SAMPLER_NATS
    assert gain_without_truncation(ignoring, asked, noise) > 0


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=90),
    st.lists(st.integers(0, 4), max_size=90),
    st.sampled_from(REACHES),
)
def test_repeats_are_counted_within_their_reach(prompt, output, reach):
    tokens = np.array([*output, NO_TOKEN])
    fields = summarise(torch.arange(5.0).repeat(len(tokens), 1), tokens.tolist(), [], False)
    counts = repeats(Scores(prompt=tuple(prompt), tokens=tokens, usable=tokens >= 0, **fields), reach)
    for row, token in enumerate(output):
        assert counts[row, -1] == (prompt * reach.prompt + output[:row])[-(reach.last or 999) :].count(token)


@given(st.integers(30, 150))
def test_the_break_point_is_found(place):
    positions = np.arange(200)
    assert break_point(positions, positions % 50, np.where(positions >= place, 3.0, 0.0), 0.5, 0.5) == place
    assert break_point(positions, positions % 50, np.full(200, 3.0), 0.5, 0.5) is None


def test_a_fault_that_starts_some_tokens_into_each_reply_has_no_position():
    rows = np.concatenate([np.arange(8)] * 12 + [np.arange(72)])
    positions = rows + np.repeat([*range(20, 80, 5), 64], [8] * 12 + [72])
    assert break_point(positions, rows, np.where(rows > 8, 4.0, 0.0), 0.5, 0.5) is None


@given(st.integers(0, 10**6))
def test_a_fault_that_is_everywhere_has_no_break_point(seed):
    random = np.random.default_rng(seed)
    surprise = np.minimum(random.exponential(3, 1000), 4) * (random.random(1000) < 0.25)
    assert break_point(random.integers(20, 130, 1000), np.zeros(1000, int), surprise, 0.5, 0.5) is None
