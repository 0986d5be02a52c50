"""Faults within the noise of 4-bit weights, when the engine's GGUF file is at hand."""

from pathlib import Path
from weakref import ref

import gguf
import pytest
import torch
from safetensors.torch import load_file

import gencheck
from gencheck.checks.table import selected
from gencheck.judging import loading
from gencheck.reports.text import noise_line
from gencheck.runner import live
from gencheck.runner.against import sides_of
from rig.paths import GPT2, require
from rig.setups import in_process, llama
from tests.tiny import SHAPE, built_in, make_model, problems, reference_of

DOWN = "model.layers.1.mlp.down_proj.weight"
SMALL_FAULT = "rope-base=70000"


def four_bit_file(model, path, factors={}):  # noqa: B006
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, layers := SHAPE["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_block_count(layers)
    for name, tensor in load_file(Path(model) / "model.safetensors").items():
        kind = gguf.GGMLQuantizationType["Q4_0" if "_proj" in name else "F32"]
        values = gguf.quantize((tensor * factors.get(name, 1)).numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Its attention is soft enough for a wrong RoPE base to add less noise than 4 bits do."""
    return make_model(tmp_path_factory.mktemp("soft"), initializer_range=0.1)


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return four_bit_file(tiny, tmp_path_factory.mktemp("gguf") / "model.gguf")


@pytest.fixture
def run_on(tiny, file, monkeypatch):
    def run(*faults, says={}, **options):  # noqa: B006
        def declared_precision(engine):
            vars(engine).update({"weight_file": file, **says})
            return "4"

        monkeypatch.setattr(live.served_model, "declared_precision", declared_precision)
        monkeypatch.setattr(live, "selected", lambda _, only: selected("quick", only))
        with built_in(reference_of(tiny, weights=file), *faults) as url:
            return gencheck.run(url, tiny, **options)

    return run


def test_only_the_quantisation_is_taken_from_the_file(tiny, tmp_path):
    damaged = four_bit_file(tiny, tmp_path / "damaged.gguf", {DOWN: 1.8})
    source, own, like = (
        reference_of(tiny, **options).model.state_dict()
        for options in ({}, {"weights": damaged}, {"quantised_like": damaged})
    )
    assert [name for name in like if not torch.equal(like[name], own[name])] == [DOWN]
    assert torch.equal(like[DOWN], source[DOWN])


def test_a_fault_within_the_noise_is_named_and_an_audit_names_it_again(run_on, tiny, tmp_path):
    run = run_on(SMALL_FAULT, out=tmp_path / "run.json")
    assert (run.verdict, problems(run), run.noise.limit_for) == ("fail", ["rope-base"], "own")
    assert run.findings[0].params["value"] == pytest.approx(70_000, rel=0.1)
    assert [check.name for check in run.checks if check.status == "fail"] == ["agreement", "causes"]
    assert problems(gencheck.audit(tmp_path / "run.json", model=tiny)) == ["rope-base"]


def test_a_healthy_engine_passes_and_claims_only_what_noise_alone_would_fail(run_on):
    run = run_on()
    first, second = run.noise, run.noise.second_replay
    assert (run.verdict, problems(run), first.limit_for) == ("pass", [], "4")
    assert second.measured < second.limit < first.measured
    assert f"A fault that adds less than {first.smallest_fault:.2g} logits" in " ".join(run.not_checked)
    assert f"{second.measured:.3f} (limit {second.limit:.3f})" in noise_line(run)


@pytest.mark.parametrize(
    "options",
    [
        {"depth": "quick"},
        {"says": {"has_adapter": True}},
        {"says": {"weight_file": "gone.gguf"}},
        {"says": {"target": "http://engine.invalid"}},
    ],
    ids=str,
)
def test_without_it_a_pass_says_what_may_be_hidden(run_on, options):
    run = run_on(SMALL_FAULT, **options)
    assert (run.verdict, run.noise.second_replay) == ("pass", None)
    assert "Faults within the noise of 4-bit weights" in run.not_checked[0]


@pytest.mark.parametrize(("says", "side"), [({}, "only the first"), ({"weight_file": "gone.gguf"}, "not known")])
def test_another_engine_is_cleared_of_such_a_fault_only_by_its_own_second_replay(run_on, says, side):
    assert sides_of(run_on(SMALL_FAULT), run_on(says=says)) == {side: ["rope-base"]}


def test_a_file_that_is_not_the_engines_accuses_nobody(run_on, tiny, tmp_path):
    other = four_bit_file(tiny, tmp_path / "other.gguf", dict.fromkeys(load_file(f"{tiny}/model.safetensors"), 3))
    run = run_on(says={"weight_file": other})
    assert (run.verdict, problems(run)) == ("pass", [])
    assert run.not_checked[0].endswith(f"gencheck lint {other} --model {tiny}")


def test_the_first_reference_is_freed_before_the_second_loads(run_on, monkeypatch):
    loaded, were_alive, load = [], [], loading.load_reference

    def load_reference(*arguments):
        were_alive.append([bool(earlier()) for earlier in loaded])
        loaded.append(ref(reference := load(*arguments)))
        return reference

    monkeypatch.setattr(loading, "_kept", {})
    monkeypatch.setattr(loading, "load_reference", load_reference)
    run_on()
    assert were_alive == [[], [False]]


@pytest.mark.long
@pytest.mark.parametrize(
    "setup",
    [
        in_process("Q4_0", {"rope_freq_base": 12_000}, expect="rope-base"),
        in_process("Q4_K_M", damage="attention.20.0", expect="layer"),
        llama("Q4_K_M", "--rope-freq-base", "35000", expect="rope-base"),
        pytest.param(
            llama("Q4_K_M", "--rope-freq-base", "50000", expect="rope-base"),
            marks=pytest.mark.xfail(raises=AssertionError, strict=True, reason="4-bit noise hides a halved base"),
        ),
        llama("Q4_0"),
        llama("Q4_0", model=GPT2),
        in_process("Q4_0", model=GPT2),
    ],
)
def test_real_engines(setup):
    require(setup.needs)
    with setup.start() as target:
        run = gencheck.run(target, setup.model, **setup.options())
    causes = [finding.id for finding in run.findings if finding.is_cause]
    assert causes == [setup.expect] * bool(setup.expect)
    assert setup.expect or run.noise.second_replay
