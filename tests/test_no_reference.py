"""With no weights: the engine against itself, against its baseline and against another set-up."""

import re
from unittest.mock import patch

import pytest

import gencheck
from gencheck.checks import own_choice
from gencheck.cli import exit_status_of
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import CONTROL, Exchange, Reply, TokenLogprob
from gencheck.records.request import Request
from gencheck.records.setup import Setup
from gencheck.reports.terminal import as_text
from gencheck.scorers.controls import ControlScorer
from gencheck.scorers.observations import Observations
from gencheck.stats.kernels import allowance_between
from tests.tiny import built_in, problems

QUICK = {"no_reference": True, "depth": "quick"}


@pytest.fixture(autouse=True)
def _no_model_on_this_machine(monkeypatch):
    monkeypatch.setattr("gencheck.runner.served_model.model_on_this_machine", lambda _: None)


def errors(run):
    return [finding.id for finding in run.findings if finding.severity == "error"]


def test_it_passes_only_when_asked_to_and_says_what_that_means(healthy):
    allowed, plain = gencheck.run(healthy, **QUICK), gencheck.run(healthy, depth="quick")
    assert (allowed.verdict, plain.verdict, allowed.reference) == ("pass", "inconclusive", None)
    assert "not compared with the model" in " ".join(as_text(allowed).split())
    assert "--no-reference" in plain.reason
    assert allowed.noise.measured < 0.01 < allowed.noise.limit


@pytest.mark.slow
def test_a_healthy_engine_passes_every_check_that_needs_no_model(healthy):
    run = gencheck.run(healthy, no_reference=True)
    made = {check.name for check in run.checks if check.status == "pass"}
    assert (run.verdict, errors(run)) == ("pass", [])
    assert made >= {"agreement", "greedy", "prefill", "limits", "parameters", "streams", "length"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "only", "found"),
    [
        ("cache", ["cache"], "cache"),
        ("batching", ["concurrency"], "batching"),
        ("repetition-penalty=1.5", [], "repetition-penalty"),
        ("parameter-ignored=seed", ["parameters"], "parameter-ignored"),
        ("constant-token", [], "constant-token"),
    ],
)
def test_a_fault_is_found(tiny_reference, fault, only, found):
    with built_in(tiny_reference, fault) as url:
        assert found in problems(gencheck.run(url, only=only, **QUICK))


def test_the_small_files_add_the_template(tiny, tiny_reference, monkeypatch):
    monkeypatch.setattr("gencheck.judging.loading.load_reference", None)
    with built_in(tiny_reference, "chat-template") as url:
        assert errors(gencheck.run(url, tiny, **QUICK)) == ["chat-template"]


@pytest.fixture(scope="module")
def yesterday(healthy, tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "baseline.json"
    arguments = "record", "--from", healthy, "--depth", "quick", "--precision", "32", "--out", str(path)
    with patch("gencheck.baseline.source_checks.require_sound_text"):  # A random model never stops.
        assert exit_status_of(list(arguments)) == 0
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "severities"), [([], []), (["rope-base=95000"], ["warning"]), (["rope-scale=2"], ["error"])]
)
def test_drift_has_three_answers(tiny_reference, yesterday, faults, severities):
    with built_in(tiny_reference, *faults) as url:
        run = gencheck.run(url, baseline=yesterday, depth="quick")
    assert [finding.severity for finding in run.findings if finding.id == "drift"] == severities
    assert errors(run) == ["drift"] * (severities == ["error"])
    assert run.tokens_spent[1] <= 400


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "verdict"), [([], "pass"), (["rope-scale=2"], "fail")])
def test_two_setups_are_compared_and_neither_is_called_the_worse(healthy, tiny_reference, faults, verdict):
    with built_in(tiny_reference, *faults) as url:
        run = gencheck.run(url, against=healthy, precision="32", **QUICK)
    assert (run.verdict, errors(run)) == (verdict, ["drift"] * bool(faults))
    assert ("nothing shows which is the worse" in " ".join(as_text(run).split())) == bool(faults)


def test_two_setups_without_logprobs_do_not_pass_as_alike():
    def engine(prompt, max_tokens):
        return "A sound reply."

    assert gencheck.run(engine, against=engine, **QUICK).verdict == "inconclusive"


def copying_from(chance):
    """An engine that copies a list with a chance that depends on how far back that lies."""

    def engine(prompt, max_tokens):
        second = re.search(r"\n2\. (\w+)", prompt)
        draw = int(re.search(r"\d+", prompt + "0")[0]) % 100 / 100
        return f" {second[1]}" if second and draw < chance(len(prompt) * 0.33) else " Nothing comes to mind."

    return engine


@pytest.mark.parametrize(
    ("chance", "position"),
    [(lambda tokens: tokens < 3000, 3000), (lambda tokens: 1.3 - tokens / 3000, None), (lambda _: 1, None)],
    ids=["an edge", "a decline", "no loss"],
)
def test_only_a_sharp_edge_in_copying_is_a_finding(chance, position):
    run = gencheck.run(copying_from(chance), only="length", **QUICK)
    assert [found.params["position"] for found in run.findings if found.id == "attention-window"] == (
        [pytest.approx(position, rel=0.06)] if position else []
    )


def test_the_limits_are_those_of_the_docs_and_other_weights_get_more():
    def limit(precision, **facts):
        return allowance_between(Setup(precision=precision), Setup(precision=precision, facts=facts)).limit

    assert [round(limit(each), 2) for each in ("32", "bf16", "4", "fp8", None)] == [0.24, 0.24, 0.37, 1.27, 1.27]
    assert limit("4", engine="another") > 4 * limit("4")


@pytest.mark.parametrize(("text", "margin"), [(", and", 1), ("about it", 2), (" about it", 2), ("that it", 0)])
def test_a_first_token_is_known_with_its_space_or_without_one(text, margin):
    request, best = Request.raw("She told me", temperature=0), [(" that", -1), (",", -2), (" about", -3), (" of", -9)]
    reply = Reply(text=" that", finish_reason="length", logprobs=[TokenLogprob(text=" that", logprob=-1, best=best)])
    (scorer := ControlScorer(None)).learn([Exchange(id="1", notes={CONTROL: True}, request=request, reply=reply)])
    (scores,) = scorer.score([Exchange(id="2", request=request, reply=Reply(text=text))])
    assert scores.margins[0] == pytest.approx(margin)


@pytest.mark.parametrize("reported", [None, "presence_penalty"])
def test_a_penalty_is_named_only_as_the_engine_reports_it(reported):
    entry = TokenLogprob(text=" new", logprob=-2, best=[(" old", -1), (" new", -2)])
    requests = [Request.raw(f"{word} old", temperature=0) for word in ("An", "The")]
    exchanges = tuple(
        Exchange(id=r.text, check="agreement", request=r, reply=Reply(logprobs=[entry])) for r in requests
    )
    (found,) = own_choice.findings(Observations(exchanges, EngineInfo(defaults={reported: 0.6} if reported else {})))
    assert (found.id, found.params.get("parameter")) == ("repetition-penalty", reported)
