"""The reference takes the weights of the engine's GGUF file, so that their rounding hides no fault."""

from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

import gencheck
from gencheck.model.gguf_file import read_gguf
from gencheck.runner import live
from gencheck.runner.against import sides_of
from rig.ggufs import gguf_file
from rig.paths import GPT2, require
from rig.setups import in_process, llama
from tests.test_blocks import altered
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
    def run(*faults, says={}, serves=file, **options):  # noqa: B006
        def declared_precision(engine):
            vars(engine).update({"weight_file": serves, **says})
            return "4"

        monkeypatch.setattr(live.served_model, "declared_precision", declared_precision)
        with built_in(reference_of(tiny, weights=serves), *faults) as url:
            return gencheck.run(url, tiny, depth="quick", **options)

    return run


def test_a_fault_within_the_noise_is_named_and_an_audit_names_it_again(run_on, tiny, tmp_path):
    run = run_on(SMALL_FAULT, out=tmp_path / "run.json")
    assert (run.verdict, problems(run), run.noise.limit_for) == ("fail", ["rope-base"], "own")
    assert run.findings[0].params["value"] == pytest.approx(70_000, rel=0.1)
    assert [check.name for check in run.checks if check.status == "fail"] == ["agreement", "causes"]
    assert problems(gencheck.audit(tmp_path / "run.json", model=tiny)) == ["rope-base"]


def test_a_healthy_engine_passes_and_says_what_it_would_have_seen(run_on):
    run = run_on()
    assert (run.verdict, problems(run), run.noise.limit_for) == ("pass", [], "own")
    assert "a RoPE base" in run.not_checked[0]
    base = 100_000 * (1 + run.sensitivity["rope-base"])
    assert problems(run_on(f"rope-base={base}")) == ["rope-base"]


@pytest.mark.parametrize(
    "says", [{"has_adapter": True}, {"weight_file": "gone.gguf"}, {"target": "http://engine.invalid"}], ids=str
)
def test_without_the_file_a_pass_says_what_may_be_hidden(run_on, says):
    run = run_on(says=says)
    assert (run.verdict, run.noise.limit_for) == ("pass", "4")
    assert "Faults within the noise of 4-bit weights" in run.not_checked[0]


def test_a_remote_engine_gets_a_file_of_the_size_that_it_reports(run_on, file):
    says = {"target": "http://engine.invalid", "weight_bytes": read_gguf(Path(file)).weight_bytes}
    assert run_on(says=says).noise.limit_for == "own"


@pytest.mark.parametrize(("says", "side"), [({}, "only the first"), ({"weight_file": "gone.gguf"}, "not known")])
def test_another_engine_is_cleared_of_such_a_fault_only_with_its_own_weights(run_on, says, side):
    assert sides_of(run_on(SMALL_FAULT), run_on(says=says)) == {side: ["rope-base"]}


@pytest.mark.parametrize(("factor", "kind"), [(1.8, "changed"), (1.1, "scaled")])
def test_a_tensor_that_differs_is_the_files_fault(run_on, tiny, tmp_path, factor, kind):
    run = run_on(serves=four_bit_file(tiny, tmp_path / "damaged.gguf", {DOWN: factor}))
    assert (run.verdict, problems(run)) == ("fail", ["weights"])
    assert (run.findings[0].params["kind"], run.findings[0].params["tensors"]) == (kind, ["blk.1.ffn_down.weight"])


def test_a_fine_tune_within_the_rounding_of_every_tensor_does_not_pass(run_on, tiny, tmp_path):
    def tune(tensors):
        torch.manual_seed(0)
        for values in (values for name, values in tensors.items() if "_proj" in name):
            values += 0.17 * values.std() * torch.randn_like(values)

    run = run_on(serves=four_bit_file(altered(tiny, tmp_path / "tuned", tune), tmp_path / "tuned.gguf"))
    assert (run.verdict, problems(run), run.findings[0].params["tensors"]) == ("fail", ["weights"], [])


def test_a_file_that_is_not_the_engines_accuses_nobody(run_on, tiny, tmp_path):
    other = four_bit_file(tiny, tmp_path / "other.gguf", dict.fromkeys(load_file(f"{tiny}/model.safetensors"), 3))
    run = run_on(says={"weight_file": other})
    assert (run.verdict, problems(run), run.noise.limit_for) == ("pass", [], "4")


def test_the_precision_is_the_one_that_the_file_holds():
    assert [read_gguf(gguf_file(name)).precision for name in ("f16", "Q8_0")] == ["fp16", "8"]


@pytest.mark.long
@pytest.mark.parametrize(
    "setup",
    [
        in_process("Q4_0", {"rope_freq_base": 12_000}, expect="rope-base"),
        in_process("Q4_K_M", damage="attention.20.0", expect="weights"),
        llama("Q4_K_M", "--rope-freq-base", "35000", expect="rope-base"),
        llama("Q4_K_M", "--rope-freq-base", "50000", expect="rope-base"),
        llama("Q4_0"),
        llama("Q4_0", model=GPT2),
        in_process("Q4_0", model=GPT2),
    ],
)
def test_real_engines(setup):
    require(setup.needs)
    with setup.start() as target:
        run = gencheck.run(target, setup.model, **setup.options())
    causes = [finding.id for finding in run.findings if finding.is_cause or finding.id == "weights"]
    assert (causes, run.noise.limit_for) == ([setup.expect] * bool(setup.expect), "own")
