"""The scoreboard's own arithmetic, and that it is fair to the peers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.scoreboard.cases import Case, draw_cases
from benchmarks.scoreboard.faults import Fault
from benchmarks.scoreboard.healthy import ON_OTHER_ENGINES
from benchmarks.scoreboard.outcomes import (
    has_a_second_error,
    has_a_wrong_cause,
    is_named_first,
    of_a_fault,
    of_a_healthy_run,
)
from benchmarks.scoreboard.peer_scores import divergence
from benchmarks.scoreboard.rates import best_threshold, interval
from benchmarks.scoreboard.reference_replies import ReferenceReply
from benchmarks.scoreboard.results import Summary
from benchmarks.scoreboard.top_five import TopFive
from gencheck.engines.base import Engine
from gencheck.model.card import read_card
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from rig.paths import GPT2, SMOLLM
from rig.setups import llama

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
    cases = draw_cases(1)
    faults, healthy = [fault for case in cases for fault in case.faults], [case for case in cases if not case.faults]
    assert len(faults) >= 70
    assert sum(fault.shipped for fault in faults) >= 15
    assert sum(case.is_a_miniature for case in cases if case.faults) >= 20
    assert {"layer", "config-field", "tool-call", "reasoning", "image-preprocessing"} <= {fault.id for fault in faults}
    assert all(case.depth == "standard" for case in cases if case.faults and not (case.is_a_miniature or case.is_large))
    assert len(healthy) >= 300
    assert sum(case.depth == "standard" for case in healthy) >= 60
    assert sum(case.name in ON_OTHER_ENGINES for case in healthy) >= 60
    assert sum(case.setup.model not in (SMOLLM, GPT2) for case in healthy) >= 30
    assert len({case.key for case in cases}) == len({case.prompt_seed for case in cases}) == len(cases)


def test_another_seed_draws_other_prompts_and_values():
    def drawn(seed):
        return [(case.prompt_seed, case.setup.value, case.faults) for case in draw_cases(seed)]

    assert drawn(1) == drawn(1)
    for part in range(3):
        assert [each[part] for each in drawn(1)] != [each[part] for each in drawn(2)]


def test_a_default_run_gets_no_hint():
    case = Case("", llama("Q8_0", only=["length"], precision="8", max_memory=1), 0)
    assert case.options(hinted=False) == {"max_memory": 1}
    assert case.options(hinted=True).keys() == {"max_memory", "only", "precision"}


def found(finding_id, severity="error", blame="engine", **params):
    return Finding(id=finding_id, severity=severity, blame=blame, summary="", params=params)


def summary(verdict, *findings):
    return Summary(verdict=verdict, adapter="ollama", findings=findings, tokens=1, seconds=1)


@pytest.mark.parametrize(
    ("run", "outcome", "is_named"),
    [
        (summary("fail", found("layer", layer=3)), "caught", True),
        (summary("fail", found("early-stop"), found("layer", layer=3)), "caught", True),
        (summary("fail", found("layer", layer=4)), "caught", False),
        (summary("fail", found("salad"), found("layer", layer=3)), "caught", False),
        (summary("fail", found("early-stop")), "missed", False),  # Every Ollama has that.
        (summary("pass", found("layer", "warning", layer=3)), "only a warning", True),
        (summary("pass", found("layer", "warning", "settings", layer=3)), "caught", True),
        (summary("pass", found("kv-cache", "warning", "settings")), "only a warning", False),
        (summary("inconclusive", found("unexplained", "warning")), "inconclusive", False),
    ],
)
def test_how_a_fault_counts(run, outcome, is_named):
    case = Case("", llama("Q8_0"), 0, faults=(fault := Fault("layer", {"layer": 3}),))
    assert (of_a_fault(case, run, fault), is_named_first(case, run, fault)) == (outcome, is_named)


@pytest.mark.parametrize(
    ("findings", "counts"),
    [
        ([found("layer", layer=3, gain=9)], (False, False)),
        ([found("layer", layer=4, gain=9)], (True, False)),
        ([found("layer", layer=3, gain=9), found("salad")], (False, True)),
        ([found("layer", layer=3, gain=9), found("rope-base", gain=9)], (True, False)),
        ([found("unexplained")], (False, False)),
    ],
)
def test_a_wrong_cause_and_a_second_error_count_apart(findings, counts):
    case, run = Case("", llama("Q8_0"), 0, faults=(fault := Fault("layer", {"layer": 3}),)), summary("fail", *findings)
    assert (has_a_wrong_cause(case, run), has_a_second_error(case, run, fault)) == counts


def test_one_fault_of_a_setup_does_not_catch_another():
    case = Case("", llama("Q8_0"), 0, faults=(Fault("batching"), Fault("cache")))
    run = summary("fail", found("batching"), found("salad"))
    assert [of_a_fault(case, run, fault) for fault in case.faults] == ["caught", "missed"]


@pytest.mark.parametrize(
    ("run", "outcome"),
    [
        (summary("pass", found("top-k", "warning", "settings")), "pass"),
        (summary("pass", found("temperature", "warning")), "false alarm"),
        (summary("fail", found("early-stop")), "false alarm"),
        (summary("inconclusive", found("unexplained", "warning")), "inconclusive"),
        (summary("inconclusive", found("rope-base", "warning")), "false alarm"),
    ],
)
def test_how_a_healthy_run_counts(run, outcome):
    assert of_a_healthy_run(Case("", llama("Q8_0"), 0), run) == outcome


def test_the_divergence_ignores_what_the_other_tokens_hold():
    assert divergence(np.log([0.4, 0.4]), [7.0, 7 + np.log(3)]) == pytest.approx(0.5 * np.log(2) + 0.5 * np.log(2 / 3))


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
    reference = ReferenceReply(ids=[7, references_top[0]], top_ids=[[7], references_top])
    assert TopFive(Ranking(), read_card(SMOLLM)).holds(exchange, reference) == holds
