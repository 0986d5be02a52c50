"""Miniatures: what they keep, what a run does with one, and conform."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import gencheck
from gencheck.miniatures.making import make_miniature
from gencheck.miniatures.released import config_for, released
from gencheck.model.card import read_card
from gencheck.model.gguf_declarations import key_of
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.miniature import Recipe
from gencheck.records.run import Run, Trial
from gencheck.reference.loading import model_without_weights
from gencheck.reference.miniature.narrowing import config_of, narrowed
from gencheck.reports.changes import is_worse
from gencheck.stats.thresholds import TOLERANCE_FLOOR
from gencheck.sweep import conformance
from rig.loopback import gateway
from rig.port_engines import llama_server
from tests.test_blocks import altered
from tests.tiny import built_in, problems, reference_of, save_tokenizer

LARGE = {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 3,
    "num_attention_heads": 256,
    "num_key_value_heads": 8,
    "vocab_size": 4096,
    "max_position_embeddings": 2048,
    "sliding_window": 700,
    "rope_theta": 500000.0,
    "quantization_config": {"quant_method": "fp8"},
}


def source_of(folder, config=LARGE):
    """It has no weights."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return save_tokenizer(folder, 4096)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return source_of(tmp_path_factory.mktemp("large") / "source")


@pytest.fixture(scope="module")
def miniature(source, tmp_path_factory):
    make_miniature(Recipe(source=source), folder := tmp_path_factory.mktemp("miniature"), Listener())
    return folder


def test_it_keeps_all_but_the_widths(source, miniature):
    config = json.loads((miniature / "config.json").read_text())
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    assert config == {name: value for name, value in (LARGE | narrow).items() if name != "quantization_config"}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (miniature / name).read_bytes() == Path(source, name).read_bytes()


def test_both_16_bit_types_hold_its_weights(miniature):
    for values in load_file(miniature / "model.safetensors").values():
        assert values.dtype == torch.bfloat16
        assert torch.equal(values.half().bfloat16(), values)


def test_the_command_makes_the_same_again_and_says_how_to_serve_it(command, source, miniature, tmp_path):
    status, out, _ = command("miniature", source, "--out", again := tmp_path / "a b")
    assert (status, f"gencheck run http://127.0.0.1:8000 --model '{again}'" in out) == (0, True)
    assert (again / "model.safetensors").read_bytes() == (miniature / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("model_type", "changes", "width", "expected"),
    [
        ("llama", {}, 1024, {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}),
        ("qwen2", {}, 256, {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256}),
        ("deepseek_v3", {}, 64, {"num_key_value_heads": 2, "kv_lora_rank": 512, "n_routed_experts": 64}),
        ("falcon_h1", {"mamba_n_groups": 2}, 64, {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_ssm": 256}),
        ("gpt_bigcode", {}, 64, {"n_embd": 256, "n_inner": 1024}),
        ("gpt2", {}, 64, {"n_embd": 128, "n_head": 2, "n_layer": 12}),
    ],
)
def test_heads_keep_their_size_and_their_groups(model_type, changes, width, expected):
    assert expected.items() <= narrowed(config_for(model_type) | changes, width).items()


def test_a_model_whose_experts_exceed_any_memory_is_narrowed():
    config = config_for("deepseek_v3") | {"num_hidden_layers": 4, "moe_intermediate_size": 2**24, "hidden_size": 7168}
    assert narrowed(config, 64)["hidden_size"] == 64


def test_a_list_of_bare_matrices_holds_no_layers():
    assert len(model_without_weights(config_of(config_for("gemma3n_text"))).layers) == 35


def test_gemma_4_is_made_with_its_two_head_sizes_and_its_inputs_for_each_layer(tmp_path):
    shape = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    small = {"vocab_size": 4096, "vocab_size_per_layer_input": 4096, "hidden_size": 512, "intermediate_size": 512}
    source = source_of(tmp_path / "source", shape | small | {"model_type": "gemma4_text", "sliding_window": 40})
    make_miniature(Recipe(source=source), made := tmp_path / "made", Listener())
    assert run_on(made, made).verdict == "pass"


def test_a_model_type_has_the_layout_of_released_models():
    config = config_for("gemma3_text")
    assert ("rope_parameters" in config, config["rope_scaling"]["factor"]) == (False, 8)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["--width", "100"], "multiple of 64"), (["--out", "."], "not empty"), (["--tokenizer", "./none"], "not a model")],
)
def test_bad_arguments_write_nothing(command, source, tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    status, _, err = command("miniature", source, "--out", "made", *arguments)
    assert (status, said in err, [file.name for file in tmp_path.iterdir()]) == (2, True, ["notes.txt"])


def run_on(served, miniature):
    with built_in(reference_of(served)) as url:
        return gencheck.run(url, str(miniature), depth="quick")


def test_a_base_that_no_port_would_invent_is_blamed_on_a_setting(miniature):
    with built_in(reference_of(miniature), "rope-base=80000") as url:
        found = gencheck.run(url, str(miniature), depth="quick").findings[0]
    assert (found.id, found.blame) == ("rope-base", "settings")


def test_a_run_passes_its_window_and_says_what_it_left_out(miniature):
    run = run_on(miniature, miniature)
    checks = {check.name: check for check in run.checks}
    assert (run.verdict, problems(run), checks["length"].status) == ("pass", [], "pass")
    assert "trained model" in checks["text"].note
    lengths = [exchange.reply.prompt_tokens for exchange in run.exchanges if exchange.notes.get("mark") == 700]
    assert 690 < lengths[0] < 700 < 750 < lengths[1]


def test_a_window_that_is_not_applied_is_named_with_its_commands(source, miniature, tmp_path):
    run = run_on(altered(miniature, tmp_path / "served", sliding_window=None), miniature)
    assert (problems(run), run.findings[0].params["declared"]) == (["attention-window"], 700)
    assert run.findings[0].commands == [f"gencheck miniature {source} --out {miniature}", run.command_line]


@pytest.mark.parametrize("size", [699, 701])
def test_a_window_that_is_a_token_off_is_named(miniature, tmp_path, size):
    with built_in(reference_of(altered(miniature, tmp_path / "served", sliding_window=size))) as url:
        run = gencheck.run(url, str(miniature), depth="quick", precision="32")
    assert (problems(run), run.findings[0].params["value"]) == (["attention-window"], size)


def test_a_window_that_is_not_applied_is_named_though_the_step_is_small(miniature, tmp_path):
    """As with StarCoder2 on llama-server, where few of the tokens lie beyond it."""

    def weaken_attention(tensors):
        for name in (name for name in tensors if "o_proj" in name):
            tensors[name].mul_(0.125)

    model = altered(miniature, tmp_path / "model", weaken_attention)
    with built_in(reference_of(altered(model, tmp_path / "served", sliding_window=None))) as url:
        run = gencheck.run(url, str(model), depth="quick", precision="32")
    assert problems(run) == ["attention-window"]
    assert run.findings[0].evidence.measures[0].limit < TOLERANCE_FLOOR


@pytest.mark.slow
def test_an_engine_that_reads_a_borrowed_tokenizer_otherwise_is_not_accused(tmp_path):
    """As mlx-lm with `qwen2`, whose tokenizer transformers makes byte-level, whatever the files say."""
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(LARGE))
    make_miniature(Recipe(source=str(source)), miniature := tmp_path / "miniature", Listener())
    layout = json.loads((file := altered(miniature, tmp_path / "served") / "tokenizer.json").read_text())
    layout["model"]["merges"] = layout["model"]["merges"][:1000]
    file.write_text(json.dumps(layout))
    with built_in(reference_of(file.parent)) as engine, gateway(engine) as url:  # It reports no prompt's tokens.
        run = gencheck.run(url, str(miniature), depth="quick", time_budget=0)
    assert (run.verdict, problems(run)) == ("inconclusive", [])
    assert "borrowed tokenizer" in run.reason


def test_a_fix_names_only_a_key_that_llama_cpp_reads():
    assert key_of("deepseek_v3", "norm_topk_prob") == "deepseek2.expert_weights_norm"
    assert key_of("qwen3_moe", "norm_topk_prob") is key_of("falcon_h1", "rms_norm_eps") is None


def conformed(**outcomes):
    trials = [Trial(values={}, model=name, outcome=each.partition(" ")[0]) for name, each in outcomes.items()]
    findings = [
        Finding(id="config-field", summary="", params={"miniature": name, "field": field})
        for name, each in outcomes.items()
        for field in each.split()[1:]
    ]
    return Run(command="conform", verdict="fail" if findings else "pass", trials=trials, findings=findings)


@pytest.mark.parametrize(
    ("changes", "is_new"),
    [
        ({}, False),
        ({"b": "pass", "c": "pass", "d": "did-not-start"}, False),
        ({"a": "fail truncate"}, True),
        ({"b": "fail truncate beta_fast"}, True),
        ({"a": "did-not-start"}, True),
        ({"b": "inconclusive"}, True),
    ],
)
def test_only_what_is_new_is_worse(changes, is_new):
    before = {"a": "pass", "b": "fail truncate", "c": "did-not-start"}
    assert is_worse(conformed(**before), conformed(**before | changes)) == is_new


def test_a_model_that_is_not_loaded_is_no_fault_and_no_pass_and_conform_resumes(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    models, made = [source_of(tmp_path / name) for name in "abc"], []

    def make(recipe, *_):
        made.append(recipe.source)
        if len(made) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(conformance, "make_miniature", make)
    options = {"launch": "false {file}", "prepare": "false {model} {file}"}
    assert gencheck.conform(*models, **options).was_cancelled
    run = gencheck.conform(*models, **options)
    assert (made[3:], [trial.outcome for trial in run.trials]) == (models[1:], ["did-not-start"] * 3)
    assert (run.verdict, run.findings, list(tmp_path.glob(".*"))) == ("inconclusive", [], [])


LOADS_ON_DEMAND = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.answer(200 if self.path == "/v1/models" else 404, b'{"data": [{"id": "miniature"}]}')

    def do_POST(self):
        self.answer(500, b'{"error": "a tensor has the wrong shape"}')

HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_an_engine_that_answers_nothing_has_not_loaded_the_model(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "engine.py").write_text(LOADS_ON_DEMAND)
    run = gencheck.conform(source, launch=f"{sys.executable} engine.py {{port}} {{model}}", launch_log="engine.log")
    assert (run.verdict, run.findings, run.trials[0].outcome) == ("inconclusive", [], "did-not-start")
    assert "wrong shape" in run.trials[0].note


SLEEPS = "import os, sys, time; open(f'{sys.argv[1]}/{os.getpid()}.pid', 'w'); time.sleep(300)"


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_servers_run_at_once_and_end_with_conform(ending, tmp_path):
    models = [str(source_of(tmp_path / name)) for name in "ab"]
    launch = shlex.join([sys.executable, "-c", SLEEPS, str(tmp_path), "{model}", "{port}"])
    command = [sys.executable, "-m", "gencheck", "conform", *models, "--launch", launch, "--jobs", "2"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True) as conform:
        while len(servers := list(tmp_path.glob("*.pid"))) < 2 and conform.poll() is None:
            time.sleep(0.1)
        os.killpg(conform.pid, ending)
        assert "Traceback" not in conform.communicate()[1]
    assert [psutil.pid_exists(int(each.stem)) for each in servers] == [False, False]


@pytest.mark.slow
def test_llama_server_agrees_or_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    outputs = {"junit": "run.xml", "html": "run.html", "markdown": "run.md"}
    run = gencheck.conform("llama", "olmo", "gpt2", "olmoe", "phi3", jobs=2, **llama_server(), **outputs)
    assert [trial.outcome for trial in run.trials] == ["pass"] * 4 + ["fail"]
    assert [(each.params["miniature"], each.id) for each in run.findings] == [("phi3", "attention-window")]
    assert all("gencheck miniature phi3" in Path(f"run.{kind}").read_text() for kind in ("xml", "html", "md"))
    assert len(list(tmp_path.glob("gencheck-*.log"))) == 1  # Only that of the difference is kept.


@pytest.mark.long
@pytest.mark.parametrize("model_type", released())
def test_each_of_the_default_list_is_made(model_type, tmp_path):
    made = make_miniature(Recipe(source=model_type), tmp_path, Listener())
    assert read_card(str(tmp_path)).miniature == made
    assert "rope-base" not in made.unseen
