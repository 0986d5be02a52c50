"""The built-in engine's faults on a small random model. They prove the plumbing, not accuracy."""

import pytest

import gencheck
from tests.engines.standins.loopback import serve
from tests.engines.standins.mii import mii_gateway
from tests.engines.standins.models import completions
from tests.tiny import built_in, make_model, problems, reference_of


def run_with(reference, *faults, kind="", **options):
    with built_in(reference, *faults) as url:
        return gencheck.run(kind + url, reference.card.name, **{"depth": "quick", **options})


def test_a_healthy_engine_passes_every_check(tiny_reference):
    run = run_with(tiny_reference, depth="standard")
    assert (run.verdict, problems(run)) == ("pass", [])
    made = {check.name for check in run.checks if check.status == "pass"}
    assert made >= {
        "agreement",
        "sampler",
        "stops",
        "limits",
        "parameters",
        "streams",
        "concurrency",
        "length",
    }
    assert "cache" not in made  # This engine has none.
    assert sum(exchange.reply.completion_tokens or 0 for exchange in run.exchanges) < 5000


def test_text_alone_is_enough(tiny_reference):
    assert run_with(tiny_reference, kind="openai:", seed=3).verdict == "pass"
    assert problems(run_with(tiny_reference, "bos", kind="openai:", seed=3)) == ["bos"]


@pytest.mark.parametrize(("kind", "is_inferred"), [("", False), ("openai:", True)])
def test_a_prompt_that_the_engine_did_not_report_is_said_to_be_inferred(tiny_reference, kind, is_inferred):
    run = run_with(tiny_reference, "chat-template", kind=kind)
    assert any(exchange.reply.prompt_ids for exchange in run.exchanges) != is_inferred
    assert ("is inferred" in " ".join(run.finding("chat-template").evidence.notes)) == is_inferred


@pytest.mark.parametrize(
    ("fault", "value"),
    [
        ("rope-base=23000", pytest.approx(23_000, rel=0.2)),
        ("rope-scale=1.7", pytest.approx(1.7, rel=0.05)),
        pytest.param("attention-window=48", pytest.approx(48, rel=0.15), marks=pytest.mark.slow),
        ("repetition-penalty=1.17", pytest.approx(1.17, abs=0.02)),
        pytest.param("wrong-position", None, marks=pytest.mark.slow),
        ("chat-template", None),
        ("constant-token", None),
        ("early-stop", None),
        ("finish-reason", None),
    ],
)
def test_a_fault_is_named_first(tiny_reference, fault, value):
    first = run_with(tiny_reference, fault).findings[0]
    assert first.id == fault.partition("=")[0]
    assert first.severity != "info"
    assert first.fix
    assert value is None or first.params["value"] == value


@pytest.mark.long
def test_several_causes_at_once(tiny_reference):
    run = run_with(tiny_reference, "bos", "repetition-penalty=1.2", "rope-base=400000")
    assert sorted(problems(run)) == ["bos", "repetition-penalty", "rope-base"]


@pytest.mark.slow
def test_what_no_candidate_explains_stays_unexplained(wordy_reference):
    assert (
        {"salad", "unexplained"}
        <= set(problems(run_with(wordy_reference, "salad")))
        <= {"salad", "broken-text", "unexplained"}
    )


@pytest.mark.long
def test_a_hidden_penalty_is_a_setting_and_its_fix_is_tried(tiny_reference):
    run = run_with(tiny_reference, "repetition-penalty=1.2")
    found = run.finding("repetition-penalty")
    assert (run.verdict, found.severity, found.blame, found.fix_trial.cured) == ("pass", "warning", "settings", True)
    assert run_with(tiny_reference, "repetition-penalty=1.2", strict=True).verdict == "fail"


@pytest.mark.parametrize(
    ("fault", "check", "params"),
    [
        ("temperature=1.1", "sampler", {"value": pytest.approx(1.1, abs=0.15)}),
        ("top-k=2", "sampler", {"value": 2}),
        ("parameter-ignored=logit_bias", "parameters", {"parameter": "logit_bias"}),
        ("parameter-ignored=repetition_penalty", "parameters", {"parameter": "repetition_penalty"}),
        ("parameter-ignored=min_p", "parameters", {"parameter": "min_p"}),
        ("parameter-ignored=seed", "parameters", {"parameter": "seed"}),
        ("prompt-truncated=300", "length", {"value": 300}),
        pytest.param("attention-window=256", "length", {"value": 256}, marks=pytest.mark.slow),
        ("stop-string", "stops", {}),
        ("cache", "cache", {}),
        ("batching", "concurrency", {}),
    ],
)
def test_a_check_finds_its_fault(tiny_reference, fault, check, params):
    found = run_with(tiny_reference, fault, only=check).finding(fault.partition("=")[0])
    assert found.severity != "info"
    assert {name: found.params[name] for name in params} == params


@pytest.mark.slow
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 256}
        | {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.0, 2.0, 2.0], "long_factor": [4.0] * 8},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_declared_scaling_that_is_not_applied(tmp_path, rope):
    first = run_with(reference_of(make_model(tmp_path, rope=rope)), "rope-scale=1").findings[0]
    assert (first.id, first.params.get("scaling")) == ("rope-scale", rope["rope_type"])


@pytest.mark.slow
def test_yarn_that_the_model_does_not_declare(tiny, tmp_path):
    scaled = make_model(tmp_path, rope={"rope_type": "yarn", "factor": 5.5, "original_max_position_embeddings": 1024})
    with built_in(reference_of(scaled)) as url:
        first = gencheck.run(url, tiny, depth="quick").findings[0]
    assert (first.id, first.params["scaling"]) == ("rope-scale", "yarn")
    assert first.params["value"] == pytest.approx(5.5, rel=0.1)


def test_the_time_budget_ends_the_search_and_says_what_is_left(tiny_reference):
    run = run_with(tiny_reference, "rope-base=10000", time_budget=0)
    assert (run.finding("unexplained").severity, run.finding("rope-base")) == ("error", None)
    assert run.checks[-1].note.count("the time ran out before") == run.checks[-1].note.count("the RoPE base") == 1


@pytest.mark.long
def test_two_engines_get_the_same_requests(tiny_reference):
    with built_in(tiny_reference) as healthy:
        run = run_with(tiny_reference, "bos", against=healthy)
    assert (run.verdict, run.against.verdict) == ("fail", "pass")
    assert [e.request.text for e in run.exchanges] == [e.request.text for e in run.against.exchanges]
    assert "bos" in [difference.what for difference in run.differences]


def test_the_own_case_comes_first_and_is_counted(tiny_reference):
    run = run_with(tiny_reference, "constant-token", prompt="Hello", repeat=3, temperature=0.7, top_k=50, max_tokens=40)
    first = run.exchanges[0].request
    assert (first.text, first.settings.given()) == ("Hello", {"max_tokens": 40, "temperature": 0.7, "top_k": 50})
    assert run.cases[0].seen == {"constant-token": 3}


def test_a_prompt_that_is_sent_rendered_is_shown_as_it_was_given(tiny_reference):
    with built_in(tiny_reference) as url, serve(mii_gateway(completions(url))) as gateway:
        run = gencheck.run(
            f"{gateway}/mii/deployment", tiny_reference.card.name, prompt="Hello", max_tokens=8, only="case"
        )
    assert (run.cases[0].prompt, run.exchanges[0].request.text != "Hello") == ("Hello", True)


def test_the_models_own_template_cures_sampled_replies_too(tiny_reference):
    options = {"prompts": ["Name a river.", "What is a tide?"], "repeat": 3, "temperature": 1.5, "max_tokens": 24}
    found = run_with(tiny_reference, "chat-template", only="case", **options).finding("chat-template")
    assert found.fix_trial.cured
