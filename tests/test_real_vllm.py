"""vLLM's CPU build: healthy under its flags, and with faults that its flags and overrides make."""

import json
import subprocess
from pathlib import Path

import pytest

import gencheck
from gencheck.miniatures.released import config_for
from rig import paths
from rig.paths import GRANITE, SMOLLM
from rig.python_servers import vllm_server
from tests.tiny import problems

pytestmark = pytest.mark.long

_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
HEALTHY = {
    "bfloat16": (),
    "float32": ("--dtype", "float32"),
    "no cache, no chunks": ("--no-enable-prefix-caching", "--no-enable-chunked-prefill"),
    "small chunks": ("--enable-chunked-prefill", "--max-num-batched-tokens", "256"),
    "n-gram drafts": ("--speculative-config", json.dumps(_NGRAM)),
}


def overriding(**config):
    return "--hf-overrides", json.dumps(config)


def rope(**parameters):
    return overriding(rope_parameters={"rope_type": "default", "rope_theta": 1e5} | parameters)


FAULTY = {
    "RoPE base": (rope(rope_theta=8e4), "rope-base", 8e4),
    "linear RoPE": (rope(rope_type="linear", factor=1.5), "rope-scale", 1.5),
    "YaRN": (rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=8192), "rope-scale", 4),
    "epsilon": (overriding(rms_norm_eps=1e-3), "config-field", 1e-3),
    "template": (("--chat-template", "{% for m in messages %}{{ m.content }}\n{% endfor %}"), "chat-template", None),
    "penalty": (("--override-generation-config", '{"repetition_penalty": 1.2}'), "repetition-penalty", 1.2),
    "window": (overriding(architectures=["MistralForCausalLM"], sliding_window=16), "attention-window", 16),
}


_CRASHES = pytest.mark.xfail(strict=True, reason="With drafts on, top_k without top_p ends this build of vLLM.")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[_CRASHES] * ("drafts" in name)) for name in HEALTHY])
def test_a_healthy_vllm_passes_with_no_warning(name):
    with vllm_server(SMOLLM, *HEALTHY[name]) as url:
        run = gencheck.run(url)
    made = {check.name for check in run.checks if check.status == "pass"}
    assert (run.verdict, problems(run)) == ("pass", [])
    assert ({"prefill", "concurrency"} <= made, "cache" in made) == (True, "no cache" not in name)


def test_drafts_pass_the_checks_that_this_build_can_stand():
    """Under `concurrency`, it now and then writes tokens that are 30 logits behind the best."""
    with vllm_server(SMOLLM, *HEALTHY["n-gram drafts"]) as url:
        run = gencheck.run(url, only=["agreement", "streams", "structured", "cache", "length"])
    assert (run.verdict, problems(run)) == ("pass", [])


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named(name):
    flags, cause, value = FAULTY[name]
    with vllm_server(SMOLLM, *flags) as url:
        run = gencheck.run(url, depth="quick")
    assert problems(run) == [cause]
    assert not value or run.findings[0].params["value"] == pytest.approx(value, rel=0.1)


def test_a_wrong_tool_parser_is_named():
    with vllm_server(
        GRANITE, "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--max-model-len", "4096"
    ) as url:
        run = gencheck.run(url, only=["tools"])
    assert problems(run)[0] == "tool-call"


RENDERED_IN_CODE = {
    "gpt_oss": (
        {"vocab_size": 201_088, "eos_token_id": 200_002, "layer_types": ["sliding_attention", "full_attention"] * 2},
        "openai-gpt-oss-120b.jinja",
        (),
    ),
    # Its template has a default system prompt, which mistral-common leaves out.
    "mistral": (
        {"vocab_size": 131_072},
        "mistralai-Ministral-3-14B-Reasoning-2512.jinja",
        ("--tokenizer-mode", "mistral"),
    ),
}


@pytest.mark.parametrize("kind", RENDERED_IN_CODE)
def test_a_miniature_whose_chats_are_rendered_in_code_is_not_accused(kind, command, tmp_path):
    changes, template, flags = RENDERED_IN_CODE[kind]
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(config_for(kind) | changes | {"num_hidden_layers": 4}))
    paths.require(python := paths.python_of("vllm"))
    script, templates = Path(paths.__file__).with_name("own_tokenizers.py"), paths.converter().with_name("models")
    subprocess.run([python, "-P", script, kind, source, templates / "templates" / template], check=True)
    assert command("miniature", source, "--out", tmp_path / "mini")[0] == 0
    with vllm_server(tmp_path / "mini", "--max-model-len", "8192", *flags) as url:
        run = gencheck.run(url, out=tmp_path / "run.json")
    assert (run.verdict != "fail", problems(run)) == (True, [])
    assert any(exchange.request.messages and exchange.answered for exchange in run.exchanges)
