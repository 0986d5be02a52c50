"""One contract for every architecture: it loads, streams, rounds, matches its GGUF file, and judges llama-server."""

import json
import shutil
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import gencheck
from gencheck.lint.conversion import differences
from gencheck.model.card import read_card
from gencheck.model.gguf_declarations import is_read_here
from gencheck.model.gguf_file import read_gguf
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.scores import UNROUNDED, ModelChange, Replay
from gencheck.reference import gguf_weights, loading
from gencheck.reference.architecture import is_matrix
from gencheck.reference.on_disk import OnDisk
from gencheck.reference.placement import Placement
from gencheck.runner.linting import lint_model
from rig.paths import llama_cpp_program, require
from rig.servers import llama_server
from tests.families import FAMILIES, folder_of, gguf_of, make_family
from tests.tiny import problems, reference_of, with_rope

REPLAYS = [Replay(tuple(range(1000, 1020)), tuple(range(2000, 2020))), Replay((1000, 1001, 7), (8, 9))]
WITH_EXPERTS = [
    "mixtral",
    "qwen3_moe",
    "granitemoe",
    "gpt_oss",
    "deepseek_v2",
    "deepseek_v3",
    "llama4",
    "granitemoehybrid",
    "lfm2_moe",
]
WITHOUT_ROPE = ("granitemoehybrid", "mamba")

pytestmark = pytest.mark.slow
every_family = pytest.mark.parametrize("family", FAMILIES)


def top_logits(reference, change=ModelChange()):  # noqa: B008
    return np.concatenate([s.top_logits[:, :4] for s in reference.score([(replay, change) for replay in REPLAYS])])


@cache
def plain_top_logits(folder):
    is_wrapper = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        rows = [model(input_ids=torch.tensor([r.prompt + r.output])).logits[0, len(r.prompt) - 1 :] for r in REPLAYS]
    return torch.cat(rows).topk(4).values.numpy()


def assert_is_the_model(reference, family):
    np.testing.assert_allclose(top_logits(reference), plain_top_logits(folder_of(family)), atol=3e-3)


def lint(file, family):
    return lint_model(str(file), Options(model=str(folder_of(family))), Listener())


def damaged(family, tmp_path, damage):
    reader = gguf.GGUFReader(copy := shutil.copyfile(gguf_of(family), tmp_path / "damaged.gguf"), "r+")
    damage({tensor.name: tensor.data for tensor in reader.tensors})
    reader.data.flush()
    return copy


@pytest.fixture
def streamed(monkeypatch):
    monkeypatch.setattr(loading, "choose_placement", lambda *_: Placement("cpu", torch.float32, streamed=True))


@every_family
def test_in_memory_and_under_rounding(family):
    reference = reference_of(folder_of(family))
    errors = [
        np.abs(top_logits(reference, ModelChange(rounding=p)) - top_logits(reference)).mean()
        for p in (UNROUNDED, "8", "4")
    ]
    assert errors[0] < 1e-4 < errors[1] < errors[2] / 2
    assert_is_the_model(reference, family)
    assert bool(reference.architecture.experts) == (family in WITH_EXPERTS)


@every_family
def test_streamed(streamed, family):
    reference = reference_of(folder_of(family))
    assert all(isinstance(p, OnDisk) == is_matrix(p.shape) for p in reference.architecture.layers[1].parameters())
    assert 0 < np.abs(top_logits(reference, ModelChange(rounding="8")) - top_logits(reference)).mean() < 0.3
    assert_is_the_model(reference, family)


@every_family
def test_a_bfloat16_reference_can_compute_in_float32(family):
    reference, exact = reference_of(folder_of(family), dtype="bfloat16"), plain_top_logits(folder_of(family))
    unrounded = top_logits(reference, ModelChange(rounding=UNROUNDED))
    assert np.median(np.abs(unrounded - exact)) < 0.1
    assert not np.allclose(unrounded, top_logits(reference), atol=1e-4)


@every_family
def test_a_rope_base_can_be_changed(family, tmp_path):
    reference, change = (
        reference_of(folder_of(family)),
        with_rope("full_attention" if "gemma3" in family else None, rope_theta=300.0),
    )
    assert reference.can(change) == (family not in WITHOUT_ROPE)
    if family not in WITHOUT_ROPE:
        other = shutil.copytree(folder_of(family), tmp_path / "other")
        config = (other / "config.json").read_text()
        (other / "config.json").write_text(
            config.replace(f'"rope_theta": {reference.card.rope.base}', '"rope_theta": 300.0')
        )
        np.testing.assert_allclose(top_logits(reference, change), plain_top_logits(other), atol=3e-3)
        assert not np.allclose(plain_top_logits(other), plain_top_logits(folder_of(family)), atol=3e-3)
    for other_change in filter(reference.can, (with_rope(yarn=4), with_rope(scale=2), ModelChange(window=4))):
        assert np.isfinite(top_logits(reference, other_change)).all()


@every_family
def test_lint_passes_the_converters_file(family):
    run = lint(gguf_of(family), family)
    assert (run.verdict, problems(run), run.not_checked) == ("pass", [], [])


@every_family
def test_the_file_as_weights_is_the_model(family):
    assert_is_the_model(reference_of(folder_of(family), weights=str(gguf_of(family))), family)


@every_family
def test_the_file_on_its_own_is_the_model_or_is_refused(family):
    if is_read_here(read_gguf(gguf_of(family))):
        assert_is_the_model(reference_of(gguf_of(family)), family)
    elif family in WITH_EXPERTS:
        with pytest.raises(GencheckError, match="give the source model as --model"):
            reference_of(gguf_of(family))


def test_every_known_layout_is_tested():
    assert set(gguf_weights.LAYOUTS) - {read_gguf(gguf_of(family)).architecture for family in FAMILIES} == {"gpt2"}


@pytest.mark.parametrize(("part", "experts"), [("down", slice(None)), ("up", slice(None)), ("gate", 2)])
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_a_zeroed_expert_tensor_is_named(family, part, experts, tmp_path):
    name = f"blk.1.ffn_{part}_exps.weight"
    run = lint(damaged(family, tmp_path, lambda tensors: tensors[name][experts].fill(0)), family)
    assert (run.verdict, run.findings[0].params["tensors"], run.findings[0].params["kind"]) == (
        "fail",
        [name],
        "zeroed",
    )
    assert ("(expert 2)" in run.findings[0].summary) == (experts == 2)


def test_an_unknown_layout_is_not_accused_but_its_nan_is_found(monkeypatch, tmp_path):
    monkeypatch.delitem(gguf_weights.LAYOUTS, "granite")
    run = lint(gguf_of("granite"), "granite")
    assert (run.verdict, "4 were not compared" in run.not_checked[0]) == ("pass", True)
    broken = damaged("granite", tmp_path, lambda tensors: tensors["blk.0.attn_q.weight"].fill(np.nan))
    assert lint(broken, "granite").findings[0].params["kind"] == "NaN"


def test_saved_buffers_are_loaded(streamed, tmp_path):
    shape = {"layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0}
    make_family(tmp_path, "gemma4_text", shape | {"rope_parameters": None, "global_head_dim": 32})
    reference = reference_of(tmp_path)
    np.testing.assert_allclose(top_logits(reference), plain_top_logits(tmp_path), atol=3e-3)
    for change in filter(reference.can, (with_rope(yarn=4), with_rope(rope_theta=300))):
        assert np.isfinite(top_logits(reference, change)).all()


def test_a_draft_layer_is_not_counted():
    card = read_card(str(gguf_of("llama")))
    card.gguf.metadata.update({"llama.block_count": 3, "llama.nextn_predict_layers": 1})
    assert list(differences(card, read_card(str(folder_of("llama"))))) == []


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name == "granitemoe" else pytest.mark.long) for name in FAMILIES],
)
def test_llama_server_agrees(family):
    require(llama_cpp_program("llama-server"))
    with llama_server(gguf_of(family), "-c", "1024", "-np", "1") as url:
        run = gencheck.run(url, folder_of(family), depth="quick", precision="bf16")
    assert (run.verdict, problems(run)) == ("pass", [])
