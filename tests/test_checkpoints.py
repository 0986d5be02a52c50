"""Quantised checkpoints, LoRA adapters, and a model's files in the states in which people have them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import gencheck
from gencheck.judging.loading import ScorerLoader, ScorerSource
from gencheck.model import hub
from gencheck.model.card import read_card
from gencheck.model.gguf_file import read_gguf
from gencheck.model.gguf_tokenizer import tokenizer_of
from gencheck.model.template import ChatTemplate
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.precision import precision_of_scheme
from gencheck.records.request import Request
from gencheck.reference.comparison import compare_tensors
from gencheck.reference.options import ReferenceOptions
from rig.paths import converter
from tests.families import folder_of
from tests.test_architectures import plain_top_logits, top_logits
from tests.tiny import built_in, problems, reference_of

pytestmark = pytest.mark.slow

ONE_PROMPT = {"prompt": "Hi", "only": "case", "temperature": 0, "max_tokens": 40}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
SEPARATOR = "\n__ggml_vocab_test__\n"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def rewritten(family, folder, change, quantisation=None):
    """`change` gives the tensors that take the place of one."""
    shutil.copytree(folder_of(family), folder)
    tensors = load_file(file := folder / "model.safetensors")
    save_file({new: t.contiguous() for pair in tensors.items() for new, t in change(*pair).items()}, file)
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | ({"quantization_config": quantisation} if quantisation else {})))
    return folder


def is_projection(name):
    return name.endswith("_proj.weight")


def to_fp8(name, weight, scale_name="_scale_inv"):
    if not is_projection(name):
        return {name: weight}
    blocks = weight.unflatten(1, (-1, 32)).unflatten(0, (-1, 32))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {name: (blocks / scale).reshape(weight.shape).to(torch.float8_e4m3fn), name + scale_name: scale[:, 0, :, 0]}


def to_mxfp4(name, weight):
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**exponents)[..., None] - E2M1).abs().argmin(-1).to(torch.uint8)
    return {
        f"{name}_blocks": codes[..., ::2] | codes[..., 1::2] << 4,
        f"{name}_scales": (exponents[..., 0] + 127).byte(),
    }


@pytest.mark.parametrize(
    ("family", "change", "quantisation"),
    [
        ("llama", to_fp8, FP8),
        ("llama", partial(to_fp8, scale_name="_scale"), FP8),
        ("qwen3_moe", to_fp8, FP8),
        ("gpt_oss", to_mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_quantised_checkpoint_is_dequantised(family, change, quantisation, tmp_path):
    folder = rewritten(family, tmp_path / "quantised", change, quantisation)
    comparison = compare_tensors(read_card(str(folder_of(family))), str(folder))
    assert (comparison.damages, comparison.not_compared) == ([], [])
    as_weights = top_logits(reference_of(folder_of(family), weights=str(folder)))
    np.testing.assert_allclose(top_logits(reference_of(folder)), as_weights, atol=1e-4)
    assert 1e-3 < np.median(np.abs(as_weights - plain_top_logits(folder_of(family)))) < 1


def test_scales_that_a_calibration_moved_are_no_damage(tmp_path):
    def smoothed(name, weight):
        factor = {"post_attention_layernorm": 2, "gate_proj": 0.5, "up_proj": 0.5}.get(name.split(".")[-2], 1)
        return to_fp8(name, weight * factor, "_scale")

    folder = rewritten("llama", tmp_path / "quantised", smoothed, {"quant_algo": "FP8"})
    with built_in(reference_of(folder)) as url:
        run = gencheck.run(url, folder_of("llama"), weights=folder, **ONE_PROMPT)
    assert (run.verdict, run.noise.limit_for, "quantiser may have" in run.not_checked[0]) == ("pass", "own", True)


def _groups(weights, activations=None):
    return {"config_groups": {"group_0": {"weights": weights, "input_activations": activations}}}


@pytest.mark.parametrize(
    ("scheme", "precision"),
    [
        *(("fp8", "fp8"), ("awq_marlin", "4"), ("mxfp4", "4"), ("w4afp8", "4"), ("gptq", None)),
        ("modelopt_fp4", "fp4"),
        ({"quant_method": "gptq", "bits": 8}, "8"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "4"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8"),
        (_groups({"num_bits": 4, "type": "int"}), "4"),
        (_groups({"num_bits": 8, "type": "int"}), "8"),
        (_groups({"num_bits": 8, "type": "float"}), "fp8"),
        (_groups({"num_bits": 8, "type": "int"}, {"num_bits": 8}), "fp8"),
    ],
)
def test_the_precision_of_a_scheme(scheme, precision):
    assert precision_of_scheme(scheme) == precision


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_one_by_one_are_compared(family, is_damaged, tmp_path):
    copy = rewritten(family, tmp_path / "copy", lambda n, t: {n: t * 0 if is_damaged and ".experts.3." in n else t})
    with built_in(reference_of(copy)) as url:
        run = gencheck.run(url, folder_of(family), weights=copy, **ONE_PROMPT)
    assert (run.verdict, problems(run)) == (("fail", ["weights"]) if is_damaged else ("pass", []))
    assert all(".experts.3." in name for finding in run.findings[:is_damaged] for name in finding.params["tensors"])


def test_weights_in_another_layout_are_not_used_and_the_pass_says_so(tmp_path):
    copy = rewritten("llama", tmp_path / "copy", lambda n, t: {n.replace("q_proj", "fused"): t})
    with built_in(reference_of(folder_of("llama"))) as url:
        run = gencheck.run(url, folder_of("llama"), weights=copy, **ONE_PROMPT)
    assert (run.verdict, run.noise.limit_for, "2 were not compared" in run.not_checked[0]) == ("pass", "32", True)


def adapter(folder, **settings):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **settings)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder_of("llama")), config)
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "merged")
    return folder / "adapter"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"down_proj": 3},
            "modules_to_save": ["lm_head"],
        },
    ],
)
def test_an_adapter_is_merged_as_peft_merges_it(tmp_path, settings):
    ours = top_logits(reference_of(adapter(tmp_path, **settings)))
    np.testing.assert_allclose(ours, plain_top_logits(tmp_path / "merged"), atol=2e-3)
    assert not np.allclose(ours, plain_top_logits(folder_of("llama")), atol=0.1)


def test_an_adapter_that_cannot_be_used_names_the_next_step(tmp_path):
    with pytest.raises(GencheckError, match=r"use_dora.*merge_and_unload"):
        reference_of(folder := adapter(tmp_path, use_dora=True))
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tmp_path / "gone")}))
    with pytest.raises(GencheckError, match="correct base_model_name_or_path"):
        read_card(str(folder))


def test_a_template_that_shows_only_content_parts_gets_them():
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert ChatTemplate(source, {}).render(Request.chat("Hello").messages) == "Hello"


def test_a_models_own_code_is_fetched_only_when_it_is_trusted(monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "_download", lambda _, patterns: asked.append("*.py" in patterns) or folder_of("llama"))
    for is_trusted in (False, True):
        read_card("someone/model", trust_remote_code=is_trusted)
    assert asked == [False, True]


def test_offline_a_cached_model_may_lack_a_file_that_is_not_needed(monkeypatch, tmp_path):
    repository = tmp_path / "models--someone--model"
    shutil.copytree(folder_of("llama"), repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")

    def refuse(*_, **__):
        raise OSError("there is no network")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.list_repo_tree", refuse)
    np.testing.assert_allclose(
        top_logits(reference_of("someone/model")), plain_top_logits(folder_of("llama")), atol=2e-3
    )


@pytest.mark.parametrize(
    "name", ["llama-spm", "llama-bpe", "phi-3", "qwen2", "gemma-4", "gpt-2", "starcoder", "refact"]
)
def test_a_gguf_tokenizer_splits_llama_cpps_test_strings_as_it_does(name):
    file = converter().with_name("models") / f"ggml-vocab-{name}.gguf"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = tokenizer_of(read_gguf(file))
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_special_tokens=False).ids for text in texts] == expected


@pytest.mark.slow
def test_an_fp8_checkpoint_sets_the_limit_as_weights_and_widens_it_as_the_model(tmp_path):
    folder = str(rewritten("llama", tmp_path / "quantised", to_fp8, FP8))

    def inputs(model, weights, precision):
        loader = ScorerLoader(ScorerSource(model, ReferenceOptions(weights=weights)), Listener())
        loader.start(engine := EngineInfo(precision=precision))
        return loader.inputs([], engine)

    assert inputs(str(folder_of("llama")), folder, None).reference.own_precision == "fp8"
    own_noise = [inputs(folder, None, precision).reference.own_noise([]) for precision in ("fp8", "bf16")]
    assert own_noise[0] == 0 < own_noise[1]
