"""Models whose files or layers differ from Llama's are neither accused nor passed unseen."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import gencheck
from gencheck.model.card import read_card
from gencheck.records.scores import ModelChange, Replay
from tests.test_lint import small_files
from tests.tiny import built_in, make_model, problems, reference_of

TURNS = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ m.content }}%s\n{%% endfor %%}"
OPENING = "{% if add_generation_prompt %}<|im_start|>assistant\n{% else %}{{ '<|im_end|>' }}{% endif %}"
EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
}


@pytest.mark.parametrize(
    ("closing", "ends"), [("<file_sep><|im_end|>", {"<|im_end|>"}), ("<file_sep>", {"<file_sep>", "<|im_end|>"})]
)
def test_a_turn_that_closes_with_two_tokens(command, tmp_path, closing, ends):
    folder = small_files(tmp_path, tokenizer_config={"chat_template": TURNS % closing + OPENING})
    assert set(read_card(str(folder)).end_tokens.values()) == ends
    assert (command("lint", folder)[0] == 0) == (len(ends) == 1)


@pytest.fixture(scope="module", params=EXPERTS)
def experts(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("experts"), request.param, **EXPERTS[request.param])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_experts_are_compared(experts, tmp_path, is_damaged):
    copy = shutil.copytree(experts, tmp_path / "copy")
    tensors = load_file(copy / "model.safetensors")
    save_file(
        {n: t * 0 if is_damaged and ".experts." in n else t for n, t in tensors.items()}, copy / "model.safetensors"
    )
    with built_in(reference_of(copy)) as url:
        run = gencheck.run(url, experts, weights=copy, prompt="Hi", only="case", temperature=0, max_tokens=40)
    assert (run.verdict, problems(run)) == (("fail", ["weights"]) if is_damaged else ("pass", []))


def test_tensors_that_were_not_compared_are_named(experts, tmp_path):
    copy = shutil.copytree(experts, tmp_path / "copy")
    reference = reference_of(experts)
    save_file({n: t.contiguous() for n, t in reference.model.state_dict().items()}, copy / "model.safetensors")
    with built_in(reference) as url:
        run = gencheck.run(url, experts, weights=copy, prompt="Hi", only="case", temperature=0, max_tokens=40)
    assert (run.verdict, "were not compared" in run.not_checked[0]) == ("pass", True)


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 64}),
        (
            "deepseek_v2",
            {"num_key_value_heads": 2, "first_k_dense_replace": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
            | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
        ),
    ],
)
def test_rope_that_is_one_complex_tensor_can_be_changed(tmp_path, model_type, shape):
    model, replay = Path(make_model(tmp_path / "model", model_type, **shape)), Replay(tuple(range(1000, 1020)), (5, 6))
    config = json.loads((other := shutil.copytree(model, tmp_path / "other") / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 300.0
    other.write_text(json.dumps(config))
    declared, changed = reference_of(model).score([(replay, ModelChange()), (replay, ModelChange(rope_base=300.0))])
    (expected,) = reference_of(other.parent).score([(replay, ModelChange())])
    assert changed.top_logits == pytest.approx(expected.top_logits, abs=1e-3)
    assert changed.top_logits != pytest.approx(declared.top_logits, abs=1e-3)
