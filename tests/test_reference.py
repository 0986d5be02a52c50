"""The fast replay against the plain forward pass, and the decoder against transformers' own."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import gencheck
from gencheck.model.card import read_card
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import Request
from gencheck.records.scores import ModelChange, Replay
from gencheck.reference import eager_attention
from gencheck.reference.comparison import compare_tensors
from gencheck.reference.decoder import Decoder
from gencheck.reference.foresight import foresee
from gencheck.reference.loading import placed
from gencheck.reference.matmul import tf32
from gencheck.reference.on_disk import OnDisk
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.placement import Size, choose_placement, free_memory, room_in_container
from gencheck.scorers.local import LocalScorer
from gencheck.server.generator import Generator
from rig.ggufs import gguf_file
from rig.paths import GPT2, SMOLLM
from tests.tiny import SHAPE, make_model, problems, reference_of, save_model, with_rope
from tests.tiny_decoder import TinyDecoder

SHARED = (5, 1200, 1300, 1400)
REPLAYS = [
    Replay((*SHARED, 77), tuple(range(2000, 2030))),
    Replay(SHARED, tuple(range(2500, 2511)), whole_distribution=True),
    Replay((9,), ()),
]
SPARSE_ATTENTION = {"index_topk": 16, "index_head_dim": 16, "index_n_heads": 8, "num_key_value_heads": 2, "head_dim": 8}
SPARSE_ATTENTION |= {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 16,
}
ARCHITECTURES = {
    "llama": ({}, True),
    "mistral": ({"sliding_window": 12}, True),
    "qwen3": ({}, True),
    "granite": ({"logits_scaling": 4.0}, True),
    "mixtral": ({"num_local_experts": 4}, True),
    "gemma2": ({"sliding_window": 12, "query_pre_attn_scalar": 16}, False),
    "gpt_oss": ({"sliding_window": 12, "num_local_experts": 4}, False),
    "llama4_text": (
        {"floor_scale": 20, "no_rope_layers": [1, 0], "num_local_experts": 2, "intermediate_size_mlp": 64},
        True,
    ),
    "deepseek_v32": (SPARSE_ATTENTION, False),
    "bloom": ({"n_layer": 2, "n_head": 2}, False),
}


def assert_like_the_plain_pass(reference, model, model_change=ModelChange()):  # noqa: B008
    for replay, scores in zip(REPLAYS, reference.score([(replay, model_change) for replay in REPLAYS]), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([replay.prompt + replay.output])).logits[0, len(replay.prompt) - 1 :]
        np.testing.assert_allclose(scores.top_logits, logits.topk(scores.top_logits.shape[1]).values, atol=2e-3)
        np.testing.assert_allclose(scores.log_total, logits.logsumexp(1), atol=2e-3)
        np.testing.assert_allclose(scores.chosen[:-1], logits[range(len(replay.output)), replay.output], atol=2e-3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_replay_equals_the_plain_pass(tmp_path, architecture, monkeypatch):
    if architecture not in CONFIG_MAPPING:
        pytest.skip("this release of transformers lacks it")
    monkeypatch.setattr(eager_attention, "_QUERIES_AT_ONCE", 7)
    changes, packs = ARCHITECTURES[architecture]
    reference = reference_of(make_model(tmp_path, architecture, **changes))
    assert reference.can_pack == packs
    assert_like_the_plain_pass(reference, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_streamed_weights_give_the_same_scores(name):
    reference = reference_of(name, max_memory=1_300_000_000)
    assert reference.placement.streamed
    assert sum(each.nbytes for each in reference.model.parameters() if not isinstance(each, OnDisk)) < 600_000
    assert_like_the_plain_pass(reference, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


def test_alterations_share_a_pass_and_equal_an_altered_model(tiny_reference, tmp_path):
    other = AutoModelForCausalLM.from_pretrained(make_model(tmp_path, rope={"rope_theta": 500.0}))
    assert_like_the_plain_pass(tiny_reference, other, with_rope(rope_theta=500))
    jobs = [(REPLAYS[0], change) for change in (ModelChange(), with_rope(scale=3), ModelChange(window=4))]
    passes = []
    tiny_reference.score(jobs[:1])  # The first plain replays get a pack of their own, which is kept.
    with tiny_reference.architecture.layers[0].register_forward_pre_hook(lambda *_: passes.append(1)):
        scores = tiny_reference.score(jobs)
    assert len(passes) == 1
    for job, together in zip(jobs, scores, strict=True):
        np.testing.assert_allclose(together.chosen, tiny_reference.score([job])[0].chosen, atol=2e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", [SMOLLM, GPT2])
def test_a_gguf_file_on_its_own_is_the_same_model(name):
    file, source = reference_of(gguf_file("f16", model=name), max_memory=1_300_000_000), reference_of(name)
    text = "Steps:\n\n1. Mix 250 g, 世界"
    assert file.card.vocabulary.encode(text) == source.card.vocabulary.encode(text)
    assert file.card.end_tokens == source.card.end_tokens
    ours, theirs = (reference.score([(REPLAYS[0], ModelChange())])[0] for reference in (file, source))
    np.testing.assert_allclose(ours.margins, theirs.margins, atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "kind", "tensor"),
    [
        pytest.param("unpermuted", "not permuted", "blk.0.attn_q.weight", marks=pytest.mark.long),
        ("swapped", "swapped", "blk.9.ffn_up.weight"),
        pytest.param("zeroed", "zeroed", "blk.7.ffn_down.weight", marks=pytest.mark.long),
        ("nan", "NaN", "blk.1.attn_norm.weight"),
    ],
)
def test_damaged_tensors_are_named(damage, kind, tensor):
    found = compare_tensors(read_card(SMOLLM), str(gguf_file("f16", damage))).damages
    assert {each.kind for each in found} == {kind}
    assert tensor in [each.tensor for each in found]


def test_weights_that_cannot_be_compared_do_not_pass(tiny, tmp_path):
    make_model(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(GencheckError, match="cannot be compared"):
        compare_tensors(read_card(str(tmp_path)), tiny)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "bloom"])
def test_paths_decoded_together_equal_those_decoded_alone(tmp_path, architecture):
    reference = reference_of(make_model(tmp_path, architecture, **ARCHITECTURES[architecture][0]))
    scorer = LocalScorer(reference, Listener())
    requests = [Request.raw("Once"), Request.chat("Tell me about the sea, and about ships.")]
    assert scorer.greedy_paths(requests, 20, 4) == [scorer.greedy_paths([each], 20, 4)[0] for each in requests]


@pytest.mark.parametrize("change", [ModelChange(), with_rope(rope_theta=500.0, scale=1.5)])
def test_the_tests_own_decoder_equals_the_real_one(tiny_reference, change):
    quick, real = TinyDecoder(tiny_reference, change), Decoder(tiny_reference, change)
    for rows in ([SHARED], [[2000]], [[2001]]):
        np.testing.assert_allclose(quick.next_logits(rows), real.next_logits(rows), atol=1e-3)


def test_greedy_output_equals_transformers(smollm):
    request = Request.chat("Repeat this sentence: The old ferry leaves at dawn.", temperature=0, max_tokens=30)
    generator = Generator(smollm)
    prompt = generator.prompt_ids(request)
    steps = list(generator.steps(prompt, request.settings))
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=30)[0, len(prompt) :].tolist()
    assert [step.token for step in steps] == expected
    assert steps[-1].finish_reason == "stop"


@pytest.mark.parametrize(
    ("free", "expected"),
    [
        ({"cuda:0": 80e9, "cpu": 16e9}, "float32 on cuda:0"),
        ({"cuda:0": 24e9, "cpu": 16e9}, "bfloat16 on cuda:0"),
        ({"cuda:0": 2e9, "cpu": 64e9}, "float32 on cpu"),
        ({"cuda:0": 2e9, "cpu": 8e9}, "float32 on cpu, streamed from disk"),
    ],
)
def test_a_7b_model_goes_where_there_is_room(free, expected):
    assert str(choose_placement(Size(7 * 10**9, 0, 2 * 10**8, 0, 45 * 10**6), free, ReferenceOptions())) == expected


def test_a_model_too_large_even_to_stream_is_refused_with_the_command_for_its_miniature(tiny):
    with pytest.raises(GencheckError, match=f"too large for memory.*gencheck miniature {tiny} --out"):
        placed(Size(10**12, 0, 10**10, 0, 2 * 10**9), ReferenceOptions(max_memory=10**9), Neighbour(), read_card(tiny))


def test_what_the_engine_holds_in_a_container_is_not_free(tmp_path):
    (tmp_path / "memory.max").write_text("16000\n")
    (tmp_path / "memory.stat").write_text("anon 7000\nfile 6000\nshmem 1000\n")
    assert room_in_container(tmp_path) == 8000
    (tmp_path / "memory.max").write_text("max\n")
    assert room_in_container(tmp_path) == float("inf")


@pytest.mark.parametrize(
    ("neighbour", "cpu", "gpu"),
    [
        (Neighbour(False, 8 * 10**9), 32e9, 20e9),
        (Neighbour(True, 8 * 10**9), 22e9, 10e9),
        (Neighbour(True), 32e9, 12e9),
        (Neighbour(True, loads_for_each_request=True), 22e9, 10e9),
    ],
)
def test_an_engine_on_this_machine_keeps_its_memory(monkeypatch, neighbour, cpu, gpu):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=32e9))
    monkeypatch.setattr("gencheck.reference.placement.room_in_container", lambda: float("inf"))
    with_gpus(monkeypatch, 1)
    assert free_memory(neighbour, 4 * 10**9) == {"cuda:0": gpu, "cpu": cpu}


def with_gpus(monkeypatch, count, has_nvml=True):
    """A stand-in. Gives the list of the cards on which a context was opened."""
    opened = []
    calls = {
        "is_available": lambda: True,
        "device_count": lambda: count,
        "get_device_properties": lambda _: SimpleNamespace(total_memory=80e9),
        "device_memory_used": lambda _: 60e9 if has_nvml else __import__("no_nvml"),
        "mem_get_info": lambda index: opened.append(index) or (20e9, 80e9),
    }
    for name, call in calls.items():
        assert hasattr(torch.cuda, name)
        monkeypatch.setattr(torch.cuda, name, call)
    return opened


@pytest.mark.parametrize(
    ("device", "has_nvml", "cards", "expected"),
    [
        (None, True, 4, []),
        ("cuda:2", True, 4, []),
        ("cpu", True, 0, []),
        (None, False, 0, []),
        ("cuda:2", False, 1, [2]),
    ],
)
def test_choosing_a_device_opens_no_context_on_another(monkeypatch, device, has_nvml, cards, expected):
    opened = with_gpus(monkeypatch, 4, has_nvml)
    free = free_memory(Neighbour(), 0, device)
    assert (sum(name.startswith("cuda") for name in free), opened) == (cards, expected)


def test_progress_is_reported_layer_by_layer(tiny_reference):
    shares, listener = [], Listener()
    listener.progress = lambda share, _: shares.append(share)
    tiny_reference.forget()
    tiny_reference.score([(replay, ModelChange()) for replay in REPLAYS], listener)
    assert shares == [0.5, 1.0]


def test_a_long_wait_is_announced_with_its_memory(tmp_path):
    from transformers import AutoConfig

    AutoConfig.for_model("llama").save_pretrained(tmp_path)  # Llama 2 7B's shape, with no weights.
    notes, listener = [], Listener()
    listener.note = notes.append
    foresee(read_card(str(tmp_path)), ReferenceOptions(max_memory=6 * 10**9), listener, Neighbour(), is_brief=True)
    assert re.search(r"6.7B parameters .*streamed.* about [23].\d GB of memory.* about \d+ (min|s)", notes[0])


def test_tf32_is_off_during_a_pass_and_put_back(tiny_reference):
    def is_on():
        matmul = torch.backends.cuda.matmul
        return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32

    seen = []
    layer = tiny_reference.architecture.layers[0]
    with layer.register_forward_pre_hook(lambda *_: seen.append(is_on())), tf32(on=True):
        tiny_reference.score([(REPLAYS[0], ModelChange())])
        assert (seen, is_on()) == ([False], True)


def test_a_library_below_its_floor_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("gencheck.records.installed.version", {"torch": "2.13.0+cpu", "transformers": "5.19.0"}.get)
    with pytest.raises(GencheckError, match=r"transformers>=.* 5\.19\.0.* environment of its own"):
        reference_of(tiny)


def test_layers_that_share_keys_and_values_are_replayed_as_they_generate(tmp_path):
    """Early releases of transformers 5 computed them afresh whenever the cache was off."""
    from transformers import AutoConfig

    shape = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    inputs = {"vocab_size_per_layer_input": 4096, "hidden_size_per_layer_input": 8, "global_head_dim": 16}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_text", **SHAPE | shape | inputs)).eval()
    (scores,) = reference_of(save_model(model, tmp_path)).score([(REPLAYS[0], ModelChange())])
    with torch.no_grad():
        logits = model(torch.tensor([[*REPLAYS[0].prompt, *REPLAYS[0].output]]), use_cache=True).logits[0]
    assert scores.top_logits[:, 0] == pytest.approx(logits[-len(scores.tokens) :].max(1).values.numpy(), abs=1e-3)


def test_a_healthy_engine_passes_with_a_bfloat16_reference(tiny, healthy):
    run = gencheck.run(healthy, tiny, depth="quick", dtype="bfloat16", precision="32")
    exact = gencheck.run(healthy, tiny, depth="quick", precision="32")
    assert (run.verdict, problems(run)) == ("pass", [])
    assert exact.noise.measured < run.noise.measured < run.noise.limit
    assert run.noise.expected["bf16"] == pytest.approx(exact.noise.expected["bf16"], rel=0.3)


def test_a_prompt_whose_masks_would_not_fit_in_memory_is_not_judged(tmp_path):
    model = make_model(tmp_path, "gemma2", max_position_embeddings=32768)
    scorer = LocalScorer(reference_of(model, max_memory=2 * 10**9), Listener())

    def why_not_scored(length):
        request, reply = Request(prompt_ids=[1200] * length), Reply(text=" a", token_ids=[253])
        return scorer.why_not_scored(Exchange(id="case-1", check="case", request=request, reply=reply))

    assert (why_not_scored(4000), why_not_scored(20_000)) == (None, "too-long")
