"""The one test for a cause: the causes that ship, faults in some replies, and what it costs. The engines are tiny."""

import json
from contextlib import ExitStack
from pathlib import Path

import httpx2
import pytest

import gencheck
from gencheck.causes.search import Search
from gencheck.reference.streaming import WeightLoader
from rig.loopback import gateway, proxy
from tests.families import GEMMA3
from tests.test_blocks import _streaming, altered, family, scaled, without_routers_bias
from tests.tiny import built_in, make_model, problems, reference_of

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 512}
SLIDING = GEMMA3["rope_parameters"] | {"sliding_attention": {"rope_type": "default", "rope_theta": 50_000.0}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Path(make_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=4, initializer_range=0.15))


def run_on(served, model, *faults, **options):
    with built_in(reference_of(served), *faults) as url:
        return gencheck.run(url, str(model), depth="quick", **options)


def assert_is_named(run, name, **params):
    assert [finding.id for finding in run.findings if finding.is_cause or finding.id == "unexplained"] == [name]
    assert {key: run.finding(name).params.get(key) for key in params} == params


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit", "config", "expected"),
    [
        ("gemma3", len, {"rope_parameters": SLIDING}, {"name": "rope-base", "layer_type": "sliding_attention"}),
        (
            "gemma3",
            len,
            {"layer_types": ["sliding_attention", "full_attention"] * 3},
            {"name": "config-field", "field": "layer_types"},
        ),
        ("lfm2", scaled("0.conv.out_proj", 1.3), {}, {"name": "layer", "layer": 0, "part": "convolution"}),
        ("granitemoehybrid", scaled("0.mamba.out_proj", 1.3), {}, {"name": "layer", "layer": 0, "part": "recurrent"}),
        ("qwen3_moe", scaled("1.mlp.gate", 2), {}, {"name": "layer", "layer": 1, "part": "router"}),
        ("deepseek_v3", without_routers_bias, {}, {"name": "layer", "part": "router", "kind": "no-bias"}),
    ],
    ids=["RoPE by layer type", "the pattern of layer types", "convolution", "recurrent", "router", "router's bias"],
)
def test_a_fault_of_a_port_is_named(tmp_path, name, edit, config, expected):
    model = family(name, tmp_path)
    assert_is_named(run_on(altered(model, tmp_path / "served", edit, **config), model), **expected)


@pytest.mark.parametrize("field", [{"attention_factor": 1.0}, {"beta_fast": 8.0}, {"truncate": False}], ids=str)
def test_yarn_that_is_done_otherwise_is_named(tmp_path, field):
    model = Path(make_model(tmp_path / "model", rope=YARN))
    ((name, value),) = field.items()
    run = run_on(altered(model, tmp_path / "served", rope_parameters=YARN | field), model)
    assert_is_named(run, "config-field", field=name, value=value)


def test_a_wrong_pre_tokenizer_is_named_behind_a_gateway(model, tmp_path):
    served = altered(model, tmp_path / "served")
    tokenizer = json.loads((served / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"] = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": False,
    }
    (served / "tokenizer.json").write_text(json.dumps(tokenizer))
    with built_in(reference_of(served)) as url, gateway(url) as front:
        assert_is_named(gencheck.run(front, str(model), depth="quick"), "tokenizer")


def test_two_faults_are_both_named_with_their_values(model, tmp_path):
    run = run_on(altered(model, tmp_path / "served", scaled("2.mlp.down_proj", 1.2)), model, "rope-base=60000")
    assert sorted(problems(run)) == ["layer", "rope-base"]
    values = run.finding("layer").params["value"], run.finding("rope-base").params["value"]
    assert values == pytest.approx((1.2, 60_000), rel=0.03)


@pytest.mark.parametrize(("fault", "cause"), [("rope-scale=2", "rope-scale"), (None, None)])
def test_one_bad_replica_in_ten_is_intermittent(model, tmp_path, fault, cause):
    def mixed_up(tensors):
        for name in (name for name in tensors if "up_proj" in name):
            tensors[name] += 0.5 * tensors[name].flip(0)

    bad = [reference_of(model), fault] if fault else [reference_of(altered(model, tmp_path / "bad", mixed_up))]
    with ExitStack() as stack:
        urls = [stack.enter_context(built_in(reference_of(model)))] * 9 + [stack.enter_context(built_in(*bad))]
        url = stack.enter_context(proxy(dict(zip("abcdefghij", urls, strict=True)), hides_the_engine=True))
        run = gencheck.run(url, str(model), depth="quick", precision="32")
    assert (run.verdict, run.findings[0].id, run.findings[0].params.get("cause")) == ("fail", "intermittent", cause)
    assert set(problems(run)) <= {"intermittent", "loop"}
    assert run.findings[0].params["value"] == pytest.approx(0.1, abs=0.06)


def log_of(path, urls, change=len, **settings):
    bodies = [{"prompt": f"Day {day} began", "max_tokens": 24, "seed": day, **settings} for day in range(len(urls))]
    answers = (
        httpx2.post(f"{url}/v1/completions", json=b, trust_env=False) for url, b in zip(urls, bodies, strict=True)
    )
    lines = [{"request": body, "response": answer.json()} for body, answer in zip(bodies, answers, strict=True)]
    for line in lines:
        change(line["response"]["choices"][0].get("logprobs") or {})
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_fault_in_every_third_reply_of_a_log_is_not_blamed_on_the_temperature(model, tmp_path, temperature):
    with built_in(reference_of(model)) as sound, built_in(reference_of(model), "rope-scale=2") as bad:
        file = log_of(tmp_path / "log.jsonl", [sound, sound, bad] * 12, temperature=temperature)
    run = gencheck.audit(file, model=str(model), precision="32")
    assert (problems(run), run.findings[0].params["cause"]) == (["intermittent"], "rope-scale")
    assert run.findings[0].params["value"] == pytest.approx(1 / 3, abs=0.06)


@pytest.mark.parametrize(("gain", "expected", "most_reads"), [(1, [], 4), (1.1, ["layer"], 12), (0, ["layer"], 12)])
def test_a_streamed_model_is_read_a_few_times(model, tmp_path, monkeypatch, gain, expected, most_reads):
    served, reads, read = altered(model, tmp_path / "served", scaled("2.mlp.down_proj", gain)), [], WeightLoader.read

    def counted(loader, name, *rows):
        reads.append(name)
        return read(loader, name, *rows)

    with built_in(reference_of(served)) as url:
        monkeypatch.setattr("gencheck.reference.loading.choose_placement", _streaming)
        monkeypatch.setattr(WeightLoader, "read", counted)
        run = gencheck.run(url, str(altered(model, tmp_path / "source")), depth="quick")
    assert problems(run) == expected
    assert 2 <= max(reads.count(name) for name in reads if ".layers." in name) <= most_reads


def chosen_alone(logprobs):
    del logprobs["top_logprobs"]


def shifted_by_one(logprobs):
    chosen_alone(logprobs)
    logprobs["token_logprobs"].append(logprobs["token_logprobs"].pop(0))


@pytest.mark.parametrize(
    ("gain", "change", "expected"),
    [(1.05, chosen_alone, ["layer"]), (1.05, dict.clear, []), (1, chosen_alone, []), (1, shifted_by_one, ["logprobs"])],
)
def test_the_logprob_of_the_chosen_token_shows_what_the_tokens_do_not(model, tmp_path, gain, change, expected):
    with built_in(reference_of(altered(model, tmp_path / "served", scaled("1.mlp.down_proj", gain)))) as url:
        file = log_of(tmp_path / "log.jsonl", [url] * 16, change, temperature=1, logprobs=1)
    run = gencheck.audit(file, model=str(model), precision="32")
    assert problems(run) == expected
    assert [(f.params["layer"], f.params["value"]) for f in run.findings if f.is_cause] == [(1, gain)] * (
        "layer" in expected
    )


def test_two_fields_with_one_effect_are_one_finding_in_every_round_of_probes(tmp_path, monkeypatch):
    model, rounds = family("granite", tmp_path), []
    declared = json.loads((model / "config.json").read_text())["residual_multiplier"]
    plain = Search.run

    def asking_for_more(search):
        rounds.append(plain(search))
        search.wants_more_prompts = True
        return search

    monkeypatch.setattr(Search, "run", asking_for_more)
    run = run_on(altered(model, tmp_path / "served", residual_multiplier=1.09 * declared), model)
    assert_is_named(run, "config-field")
    assert len(rounds) > 1
    assert all(name in run.findings[0].summary for name in ("embedding_multiplier", "residual_multiplier"))
    assert not {"embedding_multiplier", "residual_multiplier"} & {dial.name for dial in rounds[-1].latest_sift.dials}


def test_yarn_that_is_taken_for_linear_scaling_is_named(tmp_path):
    model, linear = (
        Path(make_model(tmp_path / "model", rope=YARN)),
        {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
    )
    run = run_on(altered(model, tmp_path / "served", rope_parameters=linear), model)
    assert (problems(run), run.findings[0].params["scaling"]) == (["rope-scale"], "linear")
