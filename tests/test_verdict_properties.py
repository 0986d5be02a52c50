"""No mix of outcomes passes below the coverage rule, and no order or grouping changes a verdict."""

import json
from dataclasses import FrozenInstanceError
from functools import reduce
from operator import add

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gencheck
from gencheck.checks import text
from gencheck.checks.table import selected
from gencheck.judging.loading import ScorerLoader, ScorerSource
from gencheck.judging.pipeline import Criteria, calibrate, conclude, judge, list_findings, tally_of_causes
from gencheck.judging.verdict import decide
from gencheck.records.coverage import EXCUSED, JUDGED, MAIN_GROUPS, REASONS, Coverage
from gencheck.records.engine_info import EngineInfo
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.records.run import Run
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import SHARES, WHOLE_RUN, Budget
from tests.playback import RECORDED, Playback
from tests.tiny import built_in

LIVE_REPLIES = {
    "error": Reply(error="HTTP 500: broken"),
    "gateway": Reply(error="HTTP 502: no upstream"),
    "refusal": Reply(error="HTTP 400: no", refused=True),
    "filtered": Reply(error="a content filter withheld the reply", refused=True),
    "tool call": Reply(tool_calls=True, finish_reason="tool_calls"),
    "reasoning only": Reply(reasoning="", finish_reason="length"),
}
SAVED_LINES = {
    "sound": {"prompt": "Hi", "text": "Hello."},
    "error": {"prompt": "Hi", "error": "out of memory"},
    "refusal": {"prompt": "Hi", "status_code": 400},
    "no reply field": {"prompt": "Hi"},
    "ids": {"prompt": "Hi", "output_ids": [5, 6]},
    "not JSON": None,
}


def mostly(sound, others):
    """Lists around the threshold, where a rule could be off by a little."""
    spoilt = st.dictionaries(st.integers(0, 39), st.sampled_from(list(others)), max_size=12)
    return spoilt.map(lambda places: [places.get(place, sound) for place in range(40)])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(MAIN_GROUPS), st.sampled_from([JUDGED] * 60 + list(REASONS))), max_size=80))
def test_the_ledger_alone_decides_between_pass_and_inconclusive(entries):
    def is_enough(outcomes, tenths):
        return 10 * outcomes.count(JUDGED) >= tenths * sum(outcome not in EXCUSED for outcome in outcomes)

    outcomes = [outcome for _, outcome in entries]
    groups = [[outcome for group, outcome in entries if group == name] for name in MAIN_GROUPS]
    passes = JUDGED in outcomes and is_enough(outcomes, 9) and all(is_enough(group, 5) for group in groups)
    assert decide([], Coverage.of(entries))[0] == ("pass" if passes else "inconclusive")


@pytest.mark.parametrize(("failed", "verdict"), [(1, "pass"), (5, "pass"), (6, "inconclusive"), (10, "inconclusive")])
def test_the_answers_to_a_skipped_check_outweigh_its_few_errors(failed, verdict):
    of_the_check = [("concurrency", "error" if place < failed else "skipped") for place in range(10)]
    assert decide([], Coverage.of([("chats", JUDGED)] * 200 + of_the_check))[0] == verdict


@settings(max_examples=30)
@given(mostly(None, LIVE_REPLIES))
def test_no_mix_of_live_replies_passes_below_the_rule(plan):
    sent = []

    def spoil(request, pieces):
        sent.append(kind := plan[len(sent) % len(plan)])
        return LIVE_REPLIES[kind].model_copy() if kind else pieces

    run = gencheck.run(Playback(spoil=spoil), baseline=RECORDED)
    assert (run.coverage.asked, run.coverage.judged) == (len(sent), sent.count(None))
    assert not run.passed or 10 * sent.count(None) >= 9 * len(sent)
    assert run.passed or any(sent)


@settings(max_examples=100)
@given(mostly("sound", SAVED_LINES))
def test_no_mix_of_saved_lines_passes_below_the_rule(tmp_path_factory, kinds):
    path = tmp_path_factory.getbasetemp() / "mix.jsonl"
    path.write_text("".join((json.dumps(SAVED_LINES[kind]) if SAVED_LINES[kind] else "{oops") + "\n" for kind in kinds))
    run = gencheck.audit(path)
    assert (run.coverage.asked, run.coverage.judged) == (len(kinds), kinds.count("sound"))
    assert run.passed == (10 * kinds.count("sound") >= 9 * len(kinds))


def verdict_of(tally, exchanges, reference=None):
    run = Run(command="run" if reference else "audit", exchanges=list(exchanges), reference=reference)
    list_findings(run, tally)
    return conclude(run, tally, Criteria())


@pytest.fixture(
    scope="module",
    params=[pytest.param((), marks=pytest.mark.slow), ("repetition-penalty=1.2", "stop-string", "cache")],
    ids=["healthy", "faulty"],
)
def diagnosis(request, tiny_reference, tiny):
    with built_in(tiny_reference, *request.param) as url:
        run = gencheck.run(url, tiny, collect_only=True)
    loader = ScorerLoader(ScorerSource(tiny), Listener())
    loader.start(run.engine)
    return calibrate(loader.inputs(run.exchanges, run.engine), Criteria(), Listener())


@settings(max_examples=3)
@given(checks=st.permutations(selected("standard", ())).filter(lambda checks: checks != selected("standard", ())))
def test_the_order_of_the_checks_changes_nothing(diagnosis, checks):
    def report(order):
        tally = judge(diagnosis.inputs, order, Listener()) + tally_of_causes(diagnosis, {})
        return verdict_of(tally, diagnosis.inputs.exchanges, "the reference").model_dump(exclude={"started"})

    assert report(checks) == report(selected("standard", ()))


def test_a_calibration_cannot_change(diagnosis):
    calibration = diagnosis.inputs.calibration
    before = [calibration.looks_like(noise) for noise in (0.01, 0.1, 0.4)]
    assert calibration.fail_at >= calibration.warn_at
    assert [calibration.looks_like(noise) for noise in (0.01, 0.1, 0.4)] == before
    with pytest.raises(FrozenInstanceError):
        calibration.warn_at = 9


REPLIES = [Reply(text="Hello."), Reply(text="!" * 99), Reply(text=""), *LIVE_REPLIES.values()]


@given(st.lists(st.tuples(st.sampled_from(REPLIES), st.integers(0, 3)), min_size=1, max_size=30), st.randoms())
def test_tallies_add_up_in_any_order_and_grouping(replies, random):
    exchanges = [Exchange(id=str(n), request=Request.raw("Hi"), reply=reply) for n, (reply, _) in enumerate(replies)]
    batches = [[e for e, (_, batch) in zip(exchanges, replies, strict=True) if batch == n] for n in range(4)]
    random.shuffle(batches)

    def summary(groups):
        tallies = (judge(Observations(tuple(group), EngineInfo()), [text.CHECK], Listener()) for group in groups)
        run = verdict_of(reduce(add, tallies), exchanges)
        found = {f.id: (f.severity, f.evidence.seen, f.evidence.out_of, set(f.exchanges)) for f in run.findings}
        return run.verdict, run.coverage, found

    assert summary(batches) == summary([exchanges])


@given(st.integers(1, 10_000), st.integers(1, 10_000))
def test_the_budget_holds_for_any_number_of_tests_and_batches(batches, tests):
    spent = sum(Budget(batches).level(family, tests).p_value * tests * batches for family in SHARES)
    assert spent == pytest.approx(WHOLE_RUN)
