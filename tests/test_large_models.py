"""From the file that the engine serves: little is downloaded, little is held, and the run ends when it is told to."""

import shutil
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gencheck
from gencheck.cli.screen import Progress
from gencheck.model import hub, hub_ranges
from gencheck.model.card import read_card
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.scores import ModelChange
from gencheck.reference import loading
from gencheck.reference.comparison import compare_tensors, flaws_in
from gencheck.reference.options import ReferenceOptions
from gencheck.reference.placement import Placement, Size, choose_placement
from gencheck.reference.streaming import WeightLoader
from rig.ggufs import gguf_file
from rig.paths import SMOLLM, llama_cpp_program, require
from rig.servers import llama_server, ollama_server
from tests.families import folder_of, gguf_of
from tests.test_architectures import REPLAYS, assert_is_the_model, damaged, top_logits
from tests.tiny import problems, reference_of

ONE_PROMPT = {"prompt": "Hi", "only": "case", "temperature": 0, "max_tokens": 40}
OTHER_ACTIVATION = ModelChange(fields=(("hidden_act", "relu"),))
LLAMA_70B = Size(70 * 10**9, 70 * 10**9, 856 * 10**6, 0, 235 * 10**6)
DEEPSEEK = Size(671 * 10**9, 37 * 10**9, 11_507 * 10**6, 11_274 * 10**6, 117 * 10**6)


@pytest.fixture
def on_the_hub(monkeypatch, tmp_path):
    """Gives a family a hub name, with only its small files here. Counts the bytes that are fetched."""

    def publish(family):
        content, fetched = (folder_of(family) / "model.safetensors").read_bytes(), []
        small = shutil.copytree(folder_of(family), tmp_path / "small", ignore=shutil.ignore_patterns("*.safetensors"))

        def read(start, size):
            fetched.append(size)
            return np.frombuffer(content, np.uint8, size, start).copy()

        monkeypatch.setattr(hub, "_download", lambda _, patterns: small if "*.json" in patterns else pytest.fail("all"))
        monkeypatch.setattr(hub_ranges, "files_on_the_hub", lambda *_: ["model.safetensors"])
        monkeypatch.setattr(hub_ranges, "RemoteFile", lambda *_: SimpleNamespace(read=read))
        return "acme/model", lambda: sum(fetched) / len(content)

    return publish


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "phi3", "gemma3", "qwen3_moe", "granitemoe", "gpt_oss", "deepseek_v3"])
def test_a_sound_file_passes_on_a_few_rows_of_its_source(on_the_hub, family):
    name, share_fetched = on_the_hub(family)
    comparison = compare_tensors(read_card(name), str(gguf_of(family)))
    assert (comparison.damages, comparison.not_compared, comparison.is_sample) == ([], [], True)
    assert share_fetched() < 0.1


def _swap(tensors):
    first, second = tensors["blk.0.ffn_up.weight"], tensors["blk.1.ffn_up.weight"]
    first[:], second[:] = second.copy(), first.copy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "damage", "kind", "tensor"),
    [
        ("llama", lambda t: t["blk.1.ffn_down.weight"].fill(0), "zeroed", "blk.1.ffn_down.weight"),
        ("llama", lambda t: t["blk.1.attn_v.weight"][-1].fill(np.nan), "NaN", "blk.1.attn_v.weight"),
        ("llama", lambda t: t["blk.1.attn_q.weight"].__imul__(1.1), "changed", "blk.1.attn_q.weight"),
        ("llama", _swap, "swapped", "blk.0.ffn_up.weight"),
        ("qwen3_moe", lambda t: t["blk.1.ffn_up_exps.weight"][1].fill(0), "zeroed", "blk.1.ffn_up_exps.weight"),
    ],
)
def test_damage_shows_in_a_few_rows(on_the_hub, tmp_path, family, damage, kind, tensor):
    file = str(damaged(family, tmp_path, damage))
    found = compare_tensors(read_card(on_the_hub(family)[0]), file).damages[0]
    assert (found.kind, found.tensor) == (kind, tensor)
    alone = [(each.kind, each.tensor) for each in flaws_in(read_card(file))]
    assert alone == [(kind, tensor)] * (kind in ("zeroed", "NaN"))


@pytest.mark.slow
def test_lint_compares_rows_from_hugging_face_itself(monkeypatch, tmp_path, command):
    file = gguf_file("Q4_K_M")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    status, out, _ = command("lint", file, "--model", SMOLLM)
    assert (status, "only a few rows" in " ".join(out.split()), list(tmp_path.rglob("*.safetensors"))) == (0, True, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "has_source", "verdict"),
    [
        (None, False, "pass"),
        (0, False, "inconclusive"),
        (np.nan, False, "fail"),
        (None, True, "pass"),
        (0, True, "fail"),
    ],
)
def test_the_served_file_is_enough(on_the_hub, tmp_path, damage, has_source, verdict):
    require(llama_cpp_program("llama-server"))
    file = damaged("llama", tmp_path, lambda t: damage is None or t["blk.1.ffn_down.weight"].fill(damage))
    with llama_server(file) as url:
        run = gencheck.run(url, on_the_hub("llama")[0] if has_source else None, **ONE_PROMPT)
    assert run.verdict == verdict
    if damage is None:
        assert any(("a few rows" if has_source else "bad conversion") in each for each in run.not_checked)
    else:
        assert run.finding("weights").params["tensors"] == ["blk.1.ffn_down.weight"]


@pytest.mark.slow
def test_an_ollama_tag_is_its_blob():
    with ollama_server(gguf_of("llama")) as url:
        run = gencheck.run(url, "model:latest", raw=True, **ONE_PROMPT | {"prompt": "Once upon a"})
    assert ("/blobs/sha256-" in run.model, run.reference is not None) == (True, True)


@pytest.mark.slow
def test_any_part_of_a_split_file_gives_the_whole(tmp_path):
    require(split := llama_cpp_program("llama-gguf-split", 9222))
    subprocess.run(
        [split, "--split-max-tensors", "8", gguf_of("llama"), tmp_path / "m"], check=True, capture_output=True
    )
    *parts, last = sorted(tmp_path.glob("*.gguf"))
    assert_is_the_model(reference_of(last), "llama")
    parts[1].unlink()
    with pytest.raises(GencheckError, match=f"Cannot read .*{parts[1].name}"):
        read_card(str(last))


@pytest.mark.parametrize(("size", "is_allowed", "events"), [(3e9, False, 2), (3e9, True, 3), (1e9, False, 2)])
def test_a_large_download_is_said_and_asked_first(monkeypatch, tmp_path, tiny, size, is_allowed, events):
    listener, seen = Listener(), []
    listener.note, listener.confirm = seen.append, lambda *_, **__: seen.append("asked") or is_allowed
    monkeypatch.setattr(hub, "download_size", lambda *_: size)
    monkeypatch.setattr(hub, "_download", lambda *_: seen.append("fetched") or hub.Path(tiny))
    try:
        hub.weights_folder("acme/model", tmp_path, listener)
    except GencheckError as error:
        assert "was not downloaded" in str(error)
    expected = ["asked"] * (size > 2e9) + ["fetched"] * (is_allowed or size < 2e9)
    assert (f"{size / 1e9:.1f} GB" in seen[0], seen[1:], len(seen)) == (True, expected, events)


@pytest.mark.slow
@pytest.mark.parametrize("placement", [{"held_bytes": 0}, {"reads_ahead": True}])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_scores_and_slopes_do_not_depend_on_what_is_held(monkeypatch, family, placement):
    def results():
        reference, jobs = reference_of(folder_of(family), weights=str(gguf_of(family))), [(REPLAYS[0], ModelChange())]
        steps = [ModelChange(blocks=(b._replace(gain=1.01),)) for b in reference.blocks.changes if b.kind == "gain"]
        slopes = reference.slopes(jobs, [np.full((21, 1), 1500)], [np.ones((21, 1))], steps)
        return np.concatenate([top_logits(reference).ravel(), 100 * slopes.ravel()])

    in_memory, streamed = results(), Placement("cpu", torch.float32, streamed=True, **placement)
    monkeypatch.setattr(loading, "choose_placement", lambda *_: streamed)
    np.testing.assert_allclose(results(), in_memory, atol=5e-3)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_forms_of_a_sweep_share_one_read_of_the_experts(monkeypatch, family):
    fields = [("rms_norm_eps", 0.1), ("rms_norm_eps", 0.3), ("num_experts_per_tok", 1)]
    jobs = [(REPLAYS[0], ModelChange(fields=(field,))) for field in fields]
    in_memory = reference_of(folder_of(family)).score([*jobs, other := (REPLAYS[0], OTHER_ACTIVATION)])
    monkeypatch.setattr(loading, "choose_placement", lambda *_: Placement("cpu", torch.float32, True, held_bytes=0))
    reference, read, reads = reference_of(folder_of(family)), WeightLoader.read, []
    monkeypatch.setattr(WeightLoader, "read", lambda *args: reads.append(repr(args[1:])) or read(*args))
    reference.score(jobs)
    of_experts = [each for each in reads if "experts.down_proj'" in each]
    assert len(of_experts) == len(set(of_experts)) > 0
    for streamed, expected in zip(reference.score([*jobs, other]), in_memory, strict=True):
        np.testing.assert_allclose(streamed.top_logits, expected.top_logits, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gemma3"])
def test_experts_are_read_one_by_one_and_an_embedding_by_its_rows(monkeypatch, family):
    reference, read, reads = reference_of(folder_of(family), streamed=True), WeightLoader.read, []
    monkeypatch.setattr(WeightLoader, "read", lambda *args: reads.append(values := read(*args)) or values)
    with torch.no_grad():
        reference.architecture.text_model.get_decoder()(torch.tensor([[5, 6, 7]]))
    assert {len(values) for values in reads if values.ndim > 2} == ({1} if reference.architecture.experts else set())
    assert len(reads[0]) == 3


@pytest.mark.parametrize(
    ("size", "free", "expected", "most"),
    [
        (LLAMA_70B, {"cuda:0": 6e9, "cuda:1": 20e9, "cpu": 900e9}, "float32 on cuda:1, streamed from disk", 11e9),
        (LLAMA_70B, {"cuda:0": 4e9, "cpu": 6e9}, "float32 on cpu, streamed from disk", 4.8e9),
        (DEEPSEEK, {"cpu": 32e9}, "float32 on cpu, streamed from disk", 5e9),
    ],
)
def test_memory_follows_a_layer(size, free, expected, most):
    placement = choose_placement(size, free, ReferenceOptions())
    assert (str(placement), placement.bytes_needed <= most) == (expected, True)


def test_max_time_ends_a_request_that_hangs(tiny):
    run = gencheck.run(lambda prompt, max_tokens: time.sleep(600), tiny, max_time=3)
    assert (run.verdict, run.exit_status, "--max-time" in run.next_command) == ("inconclusive", 3, False)
    assert "--max-time ran out at this stage, and the rest was left out: Asking the engine" in run.reason


def test_checks_that_there_is_no_time_for_are_named_and_do_not_pass(monkeypatch, healthy, tiny):
    monkeypatch.setattr("gencheck.judging.clock._SHARE_FOR_NEW_WORK", 0)
    run = gencheck.run(healthy, tiny, only="limits", max_time=600)
    assert (run.verdict, problems(run)) == ("inconclusive", [])
    assert run.reason == "--max-time ran out, so these were left out: the search for a cause, greedy, limits."


def test_progress_counts_steps_and_never_goes_back():
    progress, lines = Progress(), []
    for share in (0.2, 0.97, 0.5, 0.8):
        progress.progress(share, 10)
        lines.append(progress._latest)
    assert [line.split("step ")[1][0] for line in lines] == ["1", "1", "2", "2"]
    assert "about 40 s left" in lines[0]
