"""The detectors, and how they name a slice."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.stats.alarms import HEALTHY_MEAN, Detector, score_of
from gencheck.stats.noise import Choices
from gencheck.watch.replays import Sample
from gencheck.watch.signals import REPLAY, Signal
from gencheck.watch.traffic import ALL, MOST_KEPT, Seen, fields_in


def seen(number, text=None, **labels):
    exchange = Exchange(id=str(number), request=Request.raw("Hi"), reply=Reply(text=text or str(number)))
    return Seen(exchange, labels, number=number)


def test_at_the_bound_itself_alarms_come_no_oftener_than_stated():
    scores, threshold, detector, alarms = np.random.default_rng(0).random(100_000) < HEALTHY_MEAN, 500, Detector(), 0
    for score in scores.tolist():
        detector.add(score, HEALTHY_MEAN)
        if detector.wealth >= threshold:
            detector, alarms = Detector(), alarms + 1
    assert 10 < alarms <= len(scores) / threshold


def mean_score(random, drawn_at, heat, top_k=12):
    scores = []
    for _ in range(150):
        logits = -np.sort(-random.normal(0, 2, (60, 12)))
        picks = (logits / drawn_at + random.gumbel(size=logits.shape))[:, :top_k].argmax(axis=1)
        scores.append(score_of(Choices.among(logits, logits[np.arange(60), picks]), heat, is_greedy=False))
    return np.mean(scores)


@given(st.integers(0, 99), st.floats(0.3, 1.2), st.floats(0.5, 1), st.integers(2, 12))
def test_fair_draws_stay_under_the_bound_however_they_are_truncated(seed, heat, colder, top_k):
    assert mean_score(np.random.default_rng(seed), colder * heat, heat, top_k) < HEALTHY_MEAN


def test_hotter_draws_score_high():
    assert mean_score(np.random.default_rng(0), 1.3, 0.7) > 0.6


@pytest.mark.parametrize(("bad", "expected"), [("c", ("replica", "c")), ("abcd", ALL)])
def test_an_alarm_says_where_and_since_when_and_ends_when_the_fault_does(bad, expected):
    signal, random, traffic = Signal(REPLAY), np.random.default_rng(1), iter(range(1, 10**6))

    def add(is_broken):
        replica, number = "abcd"[random.integers(4)], next(traffic)
        score = float(random.random() < (0.9 if is_broken and replica in bad else 0.01))
        return signal.add(seen(number, replica=replica, streamed=str(random.integers(2))), score)

    for _ in range(20_000):
        add(False)
    assert not signal.suspicion
    for _ in range(15 * 4 // len(bad)):
        add(True)
    assert signal.suspicion.slice == expected
    assert 19_990 < signal.suspicion.since[0] < 20_015
    signal.settle(is_raised=True)
    assert not any(add(True) or signal.suspicion for _ in range(1000))
    assert [where for _ in range(1000) for where in add(False)] == [expected]


def test_one_odd_reply_that_a_client_asks_for_again_and_again_counts_once():
    signal = Signal(REPLAY)
    for number in range(500):
        signal.add(seen(number, "the same"), 1.0)
    assert not signal.suspicion


def test_a_sample_of_a_burst_is_bounded_and_covers_all_of_it():
    sample = Sample()
    left_out = sum(not sample.offer(seen(number)) for number in range(10_000))
    numbers = [each.number for each in sample.take()]
    assert (len(numbers), left_out) == (MOST_KEPT, 10_000 - MOST_KEPT)
    assert min(np.histogram(numbers, 4, (0, 10_000))[0]) > MOST_KEPT / 8


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"replica": "b", "host": "gateway"}, None),
        ({"response": {"headers": {"X-Served-By": "b"}}}, None),
        ({"metadata": {"pod_name": "b"}, "hostname": "gateway"}, None),
        ({"api_base": "b"}, None),
        ({"replica": "a", "Zone": "b"}, "zone"),
    ],
)
def test_the_replica_is_found_under_its_usual_names(record, field):
    assert fields_in(record, field)["replica"] == "b"
