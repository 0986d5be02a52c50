"""Faults that released engines have in their ports, on miniatures. Each has a control: a sound release, or setting."""

import json
import shutil
from collections import Counter
from functools import partial

import pytest
from transformers import AutoConfig

import gencheck
from gencheck.miniatures.released import config_for
from rig.paths import SMOLLM, model_folder
from rig.port_engines import llama_server, ollama

pytestmark = pytest.mark.long

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}
QWEN3 = "qwen3", YARN | {"max_position_embeddings": 131072}
GEMMA3 = "gemma3_text", {}
ALTERNATING = "gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 17}
DEEPSEEK = (
    "deepseek_v3",
    {"num_hidden_layers": 4, "q_lora_rank": 1536, "n_routed_experts": 16, "n_group": 4, "topk_group": 2},
)
FALCON = "falcon_h1", {"num_hidden_layers": 4, "mamba_n_groups": 2}
PHI3 = "phi3", {"num_hidden_layers": 8, "sliding_window": 32}
GPT_OSS = "gpt_oss", {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
QWEN3_MOE = "qwen3_moe", {"num_hidden_layers": 6, "norm_topk_prob": False}
TRUNCATED = {"rope_scaling": config_for("gpt_oss")["rope_scaling"] | {"truncate": True}}


def changed(model, **changes):
    return model[0], model[1] | changes


def field(name):
    return "config-field", {"field": name}


def scale_of(layer_type):
    return "rope-scale", {"layer_type": layer_type}


FAULTS = {
    "lost factor": (GEMMA3, partial(ollama, "0.13.0"), *scale_of("full_attention")),
    "sliding layers scaled": (GEMMA3, partial(ollama, "0.12.0"), *scale_of("sliding_attention")),
    "YaRN's magnitude": (QWEN3, ollama, *field("attention_factor")),
    "expert groups": (DEEPSEEK, partial(llama_server, 6441), *field("n_group")),
    "recurrent groups": (FALCON, partial(llama_server, 6191), "layer", {"part": "recurrent"}),
    "window": (PHI3, llama_server, "attention-window", {"declared": 32}),
    "layer types": (ALTERNATING, llama_server, *field("layer_types")),
    "truncate": (GPT_OSS, llama_server, *field("truncate")),
    "norm_topk_prob": (QWEN3_MOE, llama_server, *field("norm_topk_prob")),
}
CONTROLS = {
    "Gemma 3 on Ollama": (GEMMA3, partial(ollama, "0.13.5")),
    "YaRN's magnitude": (QWEN3, partial(ollama, "0.12.5")),
    "expert groups": (DEEPSEEK, partial(llama_server, 6999)),
    "recurrent groups": (FALCON, partial(llama_server, 6402)),
    "window": (changed(PHI3, sliding_window=None), llama_server),
    "layer types": (GEMMA3, llama_server),
    "truncate": (changed(GPT_OSS, **TRUNCATED), llama_server),
    "norm_topk_prob": (changed(QWEN3_MOE, norm_topk_prob=True), llama_server),
}


def conformed(model, engine, folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "source").mkdir()
    (folder / "source" / "config.json").write_text(json.dumps(config_for(model[0]) | model[1]))
    return gencheck.conform("./source", out="run.json", launch_log="engine.log", **engine())


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_one_finding_that_names_it(name, tmp_path, monkeypatch):
    model, engine, cause, params = FAULTS[name]
    run = conformed(model, engine, tmp_path, monkeypatch)
    assert len(run.findings) == 1, (run.trials, run.findings)
    assert run.findings[0].id == cause, run.findings
    assert params.items() <= run.findings[0].params.items(), run.findings


@pytest.mark.parametrize("name", CONTROLS)
def test_its_control_agrees(name, tmp_path, monkeypatch):
    run = conformed(*CONTROLS[name], tmp_path, monkeypatch)
    assert run.verdict == "pass", (run.trials, run.findings)


@pytest.mark.parametrize("has_the_newer_layout", [True, False])
def test_ollama_imports_the_real_smollm2_without_its_rope_base(has_the_newer_layout, tmp_path):
    source = shutil.copytree(model_folder(SMOLLM), tmp_path / "source")
    if has_the_newer_layout:
        AutoConfig.from_pretrained(source).save_pretrained(source)
    launch = ollama(imports_safetensors=True)["launch"].replace("{model}", str(source))
    run = gencheck.run(None, SMOLLM, launch=launch, depth="quick", launch_log=str(tmp_path / "engine.log"))
    found = Counter(finding.id for finding in run.findings)
    assert (found["rope-base"], found["tokenizer"], found["unexplained"]) == (has_the_newer_layout, 1, 0), run.findings
    assert not has_the_newer_layout or run.finding("rope-base").params["value"] == pytest.approx(10_000, rel=0.05)
