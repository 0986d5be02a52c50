"""Logprobs, the rounds of probes, and causes inside the model. The engine serves a tiny model with changed files."""

import json
from pathlib import Path

import httpx2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gencheck
from gencheck.records.engine_info import declared_by
from gencheck.records.scores import Scores
from gencheck.reports import html
from gencheck.reports.terminal import as_text
from gencheck.stats.mismatch import logprob_factor, mismatch_of
from rig.loopback import proxy
from tests.engines.standins.loopback import Answer, serve
from tests.test_blocks import altered, paired_wrongly, scaled, swapped
from tests.tiny import built_in, make_model, problems, reference_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Path(make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4, initializer_range=0.15))


def run_on(served, model, kind="", **options):
    with built_in(reference_of(served)) as url:
        return gencheck.run(kind + url, str(model), depth="quick", **options)


def rewriting(url, change):
    """A gateway. `change` gets the logprobs of each token, as a mapping from text to value, and returns others."""

    def respond(method, path, body):
        if method == "GET":
            return {"data": [{"id": "m"}]} if path == "/v1/models" else None
        if change is None and body.get("logprobs"):
            return Answer('{"error": "logprobs are not supported"}', 400)
        answer = httpx2.post(url + path, json=body, trust_env=False).json()
        logprobs = answer["choices"][0].get("logprobs") or {}
        logprobs["top_logprobs"] = [change(top) for top in logprobs.get("top_logprobs", ())]
        for entry in logprobs.get("content", ()):
            top = change({rival["token"]: rival["logprob"] for rival in entry["top_logprobs"]})
            entry["top_logprobs"] = [{"token": text, "logprob": value} for text, value in top.items()]
        return answer

    return serve(respond)


def tokens_of(run):
    return sum(exchange.reply.completion_tokens for exchange in run.exchanges)


def test_a_healthy_engine_is_cleared_by_the_first_round(healthy, tiny):
    run = gencheck.run(healthy, tiny, depth="quick")
    assert (run.verdict, problems(run), run.noise.why_no_logprobs) == ("pass", [], None)
    assert tokens_of(run) <= 350
    assert run.noise.mismatch < 0.01
    assert any(line.endswith("would have been seen.") for line in run.not_checked)
    assert not any(e.request.settings.logprobs for e in run.exchanges if e.notes["closed"])


def test_a_constant_token_needs_three_prompts_and_no_search(tiny_reference, tiny):
    with built_in(tiny_reference, "constant-token") as url:
        run = gencheck.run(url, tiny, depth="quick")
    assert (problems(run), len(run.exchanges)) == (["constant-token"], 3)
    assert "none is looked for" in run.checks[-1].note


def shuffled_below_the_first(top):
    texts = sorted(top, key=lambda text: -top[text])
    return dict(zip([texts[0], *texts[:0:-1]], (top[text] for text in texts), strict=True))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (None, "have none"),
        (lambda top: dict.fromkeys(top, -9999.0) | {max(top, key=top.get): 0.0}, "have none"),
        (lambda top: {text: -value for text, value in top.items()}, "often chooses other tokens"),
        (shuffled_below_the_first, "much further from the model than its tokens"),
    ],
    ids=["refused", "after the sampler", "of other tokens", "wrong below the first"],
)
def test_logprobs_that_are_not_honest_accuse_nobody(healthy, tiny, change, why):
    with rewriting(healthy, change) as url:
        run = gencheck.run(url, tiny, depth="quick", precision="32")
    assert (run.verdict, problems(run), run.coverage.judged) == ("pass", [], len(run.exchanges))
    assert why in run.noise.why_no_logprobs
    assert "Logprobs were not used" in " ".join(as_text(run, verbose=True).split())
    assert tokens_of(run) > 900


def dropping_the_connection(url):
    def change(body):
        if body.get("logprobs"):
            raise ConnectionAbortedError

    return proxy(url, change, hides_the_engine=True)


@pytest.mark.parametrize("front", [dropping_the_connection, lambda url: rewriting(url, lambda top: [*top.items()])])
def test_an_engine_whose_logprobs_cannot_be_read_is_judged_without_them(healthy, tiny, front):
    with front(healthy) as url:
        run = gencheck.run(url, tiny, depth="quick", precision="32")
    assert (run.verdict, problems(run), run.coverage.judged) == ("pass", [], len(run.exchanges))
    assert run.noise.mismatch is None


def test_logprobs_after_a_temperature_are_only_a_warning(healthy, tiny):
    with rewriting(healthy, lambda top: {text: value / 0.5 for text, value in top.items()}) as url:
        run = gencheck.run(url, tiny, depth="quick", precision="32")
    assert (run.verdict, problems(run)) == ("pass", ["logprobs"])
    assert run.findings[0].params["value"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (scaled("2.mlp.down_proj", 0), {"layer": 2, "part": "mlp", "kind": "missing", "value": 0}),
        (scaled("1.self_attn.o_proj", 1.3), {"layer": 1, "part": "attention", "value": pytest.approx(1.3, abs=0.03)}),
        (paired_wrongly(3), {"layer": 3, "part": "attention", "kind": "pairing"}),
        (swapped(1, 3), {"layer": 1, "other_layer": 3, "kind": "swapped"}),
    ],
    ids=["missing", "scaled", "paired", "swapped"],
)
def test_a_damaged_block_is_named(model, tmp_path, edit, expected):
    run = run_on(altered(model, tmp_path / "served", edit), model)
    assert (run.verdict, problems(run)) == ("fail", ["layer"])
    assert {name: run.findings[0].params[name] for name in expected} == expected
    assert "Evidence by layer" in html.render(run)
    shown = [measure.value for measure in run.findings[0].evidence.measures[:2]]
    assert shown == pytest.approx([run.noise.measured, run.noise.under_causes])


def test_wrong_pairing_everywhere_is_not_laid_on_one_layer(model, tmp_path):
    assert problems(run_on(altered(model, tmp_path / "served", paired_wrongly(0, 1, 2, 3)), model)) == ["rope-pairing"]


@pytest.mark.parametrize("field", [{"hidden_act": "relu"}, {"rms_norm_eps": 0.004}])
def test_a_config_field_is_named_with_its_value(model, tmp_path, field):
    run = run_on(altered(model, tmp_path / "served", **field), model)
    found = run.findings[0]
    assert (problems(run), {found.params["field"]: found.params["value"]}) == (["config-field"], field)
    assert json.dumps(found.params["declared"]) in found.fix


@pytest.mark.long
def test_a_block_a_field_and_a_penalty_at_once(model, tmp_path):
    served = altered(model, tmp_path / "served", scaled("2.mlp.down_proj", 0), rms_norm_eps=0.004)
    with built_in(reference_of(served), "repetition-penalty=1.15") as url:
        run = gencheck.run(url, str(model), depth="quick")
    assert sorted(problems(run)) == ["config-field", "layer", "repetition-penalty"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "config", "expected"),
    [(scaled("2.mlp.down_proj", 0), {}, "layer"), (len, {"hidden_act": "relu"}, "config-field")],
)
def test_a_large_fault_is_named_from_text_alone(model, tmp_path, edit, config, expected):
    served = reference_of(altered(model, tmp_path / "served", edit, **config))
    with built_in(served) as url, rewriting(url, None) as front:
        run = gencheck.run(front, str(model), depth="quick", precision="32")
    assert (problems(run), run.noise.mismatch) == ([expected], None)


def test_damage_that_is_no_candidate_gets_no_guess(model, tmp_path):
    def everywhere(tensors):
        for name in (name for name in tensors if "up_proj" in name):
            tensors[name] += 0.3 * tensors[name].flip(0)

    run = run_on(altered(model, tmp_path / "served", everywhere), model)
    assert (problems(run), run.findings[0].params["position"]) == (["unexplained"], 0)


def test_an_audit_uses_the_logprobs_of_sampled_replies(model, tmp_path):
    with built_in(reference_of(altered(model, tmp_path / "served", scaled("1.mlp.down_proj", 1.4)))) as url:
        bodies = [
            {"prompt": f"Day {day} began", "temperature": 0.8, "max_tokens": 20, "logprobs": 20, "seed": day}
            for day in range(8)
        ]
        lines = [
            {"request": b, "response": httpx2.post(f"{url}/v1/completions", json=b, trust_env=False).json()}
            for b in bodies
        ]
    (file := tmp_path / "traffic.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run = gencheck.audit(file, model=str(model), precision="32")
    assert (problems(run), run.findings[0].params["layer"]) == (["layer"], 1)


@pytest.mark.long
def test_a_baseline_sees_in_logprobs_what_the_tokens_hardly_show(command, model, tmp_path):
    command("record", "--model", model, "--out", file := tmp_path / "baseline.json")
    runs = []
    for served in (model, altered(model, tmp_path / "served", scaled("3.mlp.down_proj", 1.05))):
        with built_in(reference_of(served)) as url:
            runs.append(gencheck.run(url, baseline=str(file), precision="32"))
    assert [(run.verdict, bool(run.noise.mismatch)) for run in runs] == [("pass", True), ("fail", True)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"-ctk": "q4_0", "--cache-type-v": "f16"}, {"keys": "q4_0"}),
        ({"type_v": 2}, {"values": "q4_0"}),
        ({"kv_cache_dtype": "fp8_e4m3"}, {"keys": "fp8", "values": "fp8"}),
        ({"cache_dtype": "auto", "n_threads": 2}, {}),
        *(({"cache_dtype": name}, {}) for name in ("bfloat16", "float32", "f16", "bf16", "fp32")),
        *(({"cache_dtype": n}, {"keys": n, "values": n}) for n in ("nvfp4", "turboquant_k8v4", "ultraquant_4bit")),
    ],
)
def test_a_declared_kv_cache_is_read(options, expected):
    assert declared_by(options).get("kv_cache", {}) == expected


@given(st.floats(0.02, 0.3), st.floats(0.8, 1.25), st.integers(0, 1000))
def test_the_mismatch_is_the_noise_whatever_the_offset_and_slope(noise, slope, seed):
    random, ids = np.random.default_rng(seed), np.tile(np.arange(32), (300, 1))
    logits = -np.sort(-random.normal(0, 4, ids.shape))
    logprobs = slope * logits[:, :20] + random.normal(0, noise, (300, 20)) + random.normal(0, 9, (300, 1))
    rows = logits[:, 0]
    scores = Scores(
        (1,), ids[:, 0], rows, ids, logits, rows, rows - 9, rows == rows, logprob_ids=ids[:, :20], logprobs=logprobs
    )
    assert mismatch_of([scores]).size == pytest.approx(noise, rel=0.08)
    assert logprob_factor([scores]) == pytest.approx(1 / slope, rel=0.04)
