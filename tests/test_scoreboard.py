"""The scoreboard's own arithmetic, and that it is fair to the peers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.scoreboard.cases import draw_cases
from benchmarks.scoreboard.rates import best_threshold, interval
from benchmarks.scoreboard.reference_replies import ReferenceReply
from benchmarks.scoreboard.top_five import TopFive
from gencheck.engines.base import Engine
from gencheck.model.card import read_card
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from rig.paths import GPT2, SMOLLM

SCORES = st.lists(st.integers(0, 9), max_size=12)


def test_intervals_are_clopper_and_pearsons():
    assert interval(0, 60) == pytest.approx((0, 1 - 0.05 ** (1 / 60)), abs=1e-6)
    assert interval(30, 30) == pytest.approx((0.05 ** (1 / 30), 1), abs=1e-6)
    assert interval(5, 10) == pytest.approx((0.2224, 0.7776), abs=1e-4)


@given(SCORES, SCORES, st.floats(-1, 10))
def test_no_threshold_serves_a_peer_better(healthy, faulty, other):
    def mistakes(threshold):
        false_alarms = sum(score > threshold for score in healthy)
        return false_alarms + sum(score <= threshold for score in faulty), false_alarms

    assert mistakes(best_threshold(healthy, faulty)) <= mistakes(other)


def test_the_seed_draws_enough_different_cases():
    def drawn(seed):
        return [(case.name, case.prompt_seed, case.setup.value) for case in draw_cases(seed)]

    faulty = [case for case in draw_cases(1) if case.is_faulty]
    assert len(faulty) >= 30
    assert len(set(drawn(1))) - len(faulty) >= 60
    assert {case.setup.model for case in faulty} == {SMOLLM, GPT2}
    assert drawn(1) == drawn(1)
    assert not {seed for _, seed, _ in drawn(1)} & {seed for _, seed, _ in drawn(2)}
    assert [value for *_, value in drawn(1)] != [value for *_, value in drawn(2)]


class Ranking(Engine):
    """Prefers lower ids, from 100 on."""

    info = EngineInfo(offers={"native": ["prompt_ids", "logit_bias"]})

    def generate(self, request):
        return Reply(token_ids=[min(set(range(100, 110)) - set(request.settings.logit_bias))])


@pytest.mark.parametrize(
    ("references_top", "holds"), [([100], True), ([104, 100], True), ([105, 100], False), ([101, 102], False)]
)
def test_the_top_five_rule_looks_both_ways(references_top, holds):
    exchange = Exchange(id="1", request=Request.raw("a"), reply=Reply(prompt_ids=[5], token_ids=[7, 100, 8]))
    reference = ReferenceReply(ids=[7, references_top[0]], top_ids=[[7], references_top], seconds=0)
    assert TopFive(Ranking(), read_card(SMOLLM)).holds(exchange, reference) == holds
