"""The reference under a changed block or config, against a model whose files were changed; and the slopes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from gencheck.records.scores import BlockChange, CacheFormat, ModelChange, Replay, RopeChange
from tests.families import FAMILIES, make_family
from tests.tiny import reference_of

REPLAYS = [Replay((1000, 1400, 1800), tuple(range(1001, 1013))), Replay((1000, 1500), tuple(range(1021, 1030)))]
FURTHER = {
    "stablelm": ("stablelm", {"rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.5}}),
    "ernie4_5_moe": ("ernie4_5_moe", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32}),
    "minimax_m2": ("minimax_m2", {"num_local_experts": 4, "num_experts_per_tok": 2}),
}


def family(name, folder):
    return make_family(folder / name, *(FAMILIES | FURTHER)[name])


def altered(model, copy, edit=lambda tensors: None, **config):
    shutil.copytree(model, copy)
    edit(tensors := {name: tensor.float() for name, tensor in load_file(copy / "model.safetensors").items()})
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, copy / "model.safetensors")
    (file := copy / "config.json").write_text(json.dumps(json.loads(file.read_text()) | config))
    return copy


def scaled(name, factor):
    return lambda tensors: tensors[f"model.layers.{name}.weight"].mul_(factor)


def sharpened(layer, factor):
    return lambda tensors: [
        tensors[f"model.layers.{layer}.self_attn.q_proj.{n}"].mul_(factor) for n in ("weight", "bias")
    ]


def without_routers_bias(tensors):
    next(tensor for name, tensor in tensors.items() if ".1." in name and "e_score_correction" in name).zero_()


def paired_over_the_whole_head(tensors):
    """Half of each head is rotated: its second and third quarters change places."""
    for name in (f"model.layers.1.self_attn.{part}_proj.weight" for part in "qk"):
        tensors[name] = tensors[name].unflatten(0, (-1, 4, 8))[:, [0, 2, 1, 3]].flatten(0, 2)


def paired_wrongly(*layers):
    def edit(tensors):
        for name in (f"model.layers.{layer}.self_attn.{part}_proj.weight" for layer in layers for part in "qk"):
            size = len(tensors[name.replace("q_proj", "k_proj")])
            tensors[name] = tensors[name].unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)

    return edit


def swapped(first, second):
    def edit(tensors):
        for name in [name for name in tensors if f".layers.{first}." in name]:
            other = name.replace(f".layers.{first}.", f".layers.{second}.")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    return edit


def logits(reference, change=ModelChange()):  # noqa: B008 - frozen
    """Beside unchanged replays, since candidates share a pass."""
    jobs = [(replay, each) for each in (ModelChange(), change) for replay in REPLAYS]
    return np.concatenate([scores.top_logits for scores in reference.score(jobs)[2:]])


@pytest.mark.parametrize(
    ("name", "change", "edit", "config"),
    [
        ("llama", {"blocks": (BlockChange(1, "mlp", gain=1.5),)}, scaled("1.mlp.down_proj", 1.5), {}),
        ("mixtral", {"blocks": (BlockChange(0, "attention", gain=0),)}, scaled("0.self_attn.o_proj", 0), {}),
        ("llama", {"blocks": (BlockChange(1, "attention", "pairing"),)}, paired_wrongly(1), {}),
        ("qwen2", {"blocks": (BlockChange(1, "attention", "sharpness", 1.5),)}, sharpened(1, 1.5), {}),
        ("lfm2", {"blocks": (BlockChange(0, "convolution", gain=0.5),)}, scaled("0.conv.out_proj", 0.5), {}),
        ("granitemoehybrid", {"blocks": (BlockChange(0, "recurrent", gain=2),)}, scaled("0.mamba.out_proj", 2), {}),
        ("qwen3_moe", {"blocks": (BlockChange(1, "router", gain=2),)}, scaled("1.mlp.gate", 2), {}),
        ("deepseek_v3", {"blocks": (BlockChange(1, "router", "no bias"),)}, without_routers_bias, {}),
        ("ernie4_5_moe", {"blocks": (BlockChange(1, "router", "no bias"),)}, without_routers_bias, {}),
        ("minimax_m2", {"blocks": (BlockChange(1, "router", "no bias"),)}, without_routers_bias, {}),
        ("stablelm", {"blocks": (BlockChange(1, "attention", "whole head pairing"),)}, paired_over_the_whole_head, {}),
        ("gemma3", {}, None, {"layer_types": ("sliding_attention", "full_attention") * 3}),
        ("llama", {"swapped": (0, 1)}, swapped(0, 1), {}),
        ("smollm3", {"blocks": (BlockChange(3, "attention", "rope"),)}, None, {"no_rope_layers": [1, 1, 1, 1]}),
        ("smollm3", {"blocks": (BlockChange(1, "attention", "no rope"),)}, None, {"no_rope_layers": [1, 0, 1, 0]}),
        ("granitemoe", {}, None, {"num_experts_per_tok": 3}),
        ("granitemoe", {}, None, {"residual_multiplier": 1.0, "logits_scaling": 5.0}),
        ("qwen3_moe", {}, None, {"norm_topk_prob": False}),
        ("gemma2", {}, None, {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8}),
        ("llama", {}, None, {"hidden_act": "gelu", "rms_norm_eps": 0.01}),
    ],
)
def test_a_change_gives_the_logits_of_changed_files(tmp_path, name, change, edit, config):
    model, change = family(name, tmp_path), ModelChange(**change or {"fields": tuple(config.items())})
    reference, expected = (
        reference_of(model),
        logits(reference_of(altered(model, tmp_path / "b", *[edit] * bool(edit), **config))),
    )
    before = logits(reference)
    assert reference.can(change)
    assert logits(reference, change) == pytest.approx(expected, abs=2e-3)
    assert np.abs(before - expected).max() > 0.02
    assert (logits(reference) == before).all()


@pytest.mark.parametrize(
    ("name", "function", "other"),
    [
        ("mixtral", "torch.nn.functional.softmax", lambda scores, **_: scores.sigmoid()),
        ("deepseek_v3", "torch.Tensor.sigmoid", lambda scores: scores.softmax(-1)),
    ],
)
def test_a_router_takes_the_other_scoring_function(tmp_path, monkeypatch, name, function, other):
    reference = reference_of(model := family(name, tmp_path))
    change = ModelChange(blocks=tuple(each for each in reference.blocks.changes if each.kind == "scoring"))
    before, changed = logits(reference), logits(reference, change)
    monkeypatch.setattr(function, other)
    assert changed == pytest.approx(logits(reference_of(model)), abs=2e-3)
    assert np.abs(before - changed).max() > 0.02


def test_two_changes_of_a_router_hold_together(tmp_path, monkeypatch):
    reference = reference_of(model := family("minimax_m2", tmp_path))
    both = tuple(each for each in reference.blocks.changes if each.kind in ("scoring", "biased weights"))
    changed = logits(reference, ModelChange(blocks=both))

    def route(router, hidden, bias):
        scores = hidden.reshape(-1, router.hidden_dim) @ router.weight.T
        weights, experts = (scores.softmax(-1) + bias).topk(router.top_k)
        return scores, weights / weights.sum(-1, keepdim=True), experts

    monkeypatch.setattr(type(reference.blocks.modules[0, "router"]), "forward", route)
    assert changed == pytest.approx(logits(reference_of(model)), abs=2e-3)


@pytest.mark.parametrize("field", [("hidden_size", 32), ("initializer_range", 1.0), ("num_experts_per_tok", 9)])
def test_a_field_that_cannot_change_the_logits_is_no_candidate(tmp_path, field):
    reference, change = reference_of(family("mixtral", tmp_path)), ModelChange(fields=(field,))
    assert not reference.can(change) or reference.try_to_score([(REPLAYS[0], change)]) == [None]


@pytest.mark.parametrize(
    ("name", "streamed"),
    [("llama", True), ("granitemoe", False), ("granitemoe", True), ("phi3", False), ("lfm2", False)],
)
def test_a_slope_is_what_a_small_step_gives(tmp_path, monkeypatch, name, streamed):
    if streamed:
        monkeypatch.setattr("gencheck.reference.loading.choose_placement", _streaming)
    reference = reference_of(family(name, tmp_path))
    gains = [change for change in reference.blocks.changes if change.kind in ("gain", "sharpness")]
    base, fields = (
        reference.card.rope.base,
        [f for f in reference.fields.declared if isinstance(f.value, float) and f.value],
    )

    def steps_of(factor):
        rope = [RopeChange("rope_theta", base * factor), RopeChange("scale", factor), RopeChange("magnitude", factor)]
        values = [
            (f.name, f.value * factor) for f in fields if f.value > 1e-3 and reference.fields.can(f.name, 2 * f.value)
        ]
        blocks = [ModelChange(blocks=(change._replace(gain=factor),)) for change in gains]
        return [*blocks, *(ModelChange((each,)) for each in rope), *(ModelChange(fields=(each,)) for each in values)]

    def totals(change):
        return np.array([scores.chosen[:-1].sum() for scores in reference.score([(r, change) for r in REPLAYS])])

    ids = [np.array([*replay.output, 0])[:, None] for replay in REPLAYS]
    jobs, weights = [(replay, ModelChange()) for replay in REPLAYS], [(each != 0).astype(float) for each in ids]
    slopes = reference.slopes(jobs, ids, weights, steps_of(1.001)) / 0.001
    seen = [(totals(up) - totals(down)) / 0.002 for up, down in zip(steps_of(1.001), steps_of(0.999), strict=True)]
    assert (reference.placement.streamed, len(gains) >= 3) == (streamed, True)
    assert pytest.approx(np.array(seen), rel=0.05, abs=0.08) == slopes.T


def test_slopes_are_taken_again_only_along_a_new_direction(tmp_path):
    reference, passes = reference_of(family("llama", tmp_path)), []
    jobs, ids = [(REPLAYS[0], ModelChange())], [np.array([*REPLAYS[0].output, 0])[:, None]]
    steps, ones = [ModelChange(blocks=(BlockChange(1, "mlp", gain=1.01),))], np.ones(ids[0].shape)
    ramp = ones.cumsum(axis=0)
    with reference.architecture.layers[0].register_forward_pre_hook(lambda *_: passes.append(1)):
        first, before = reference.slopes(jobs, ids, [ones], steps), len(passes)
        assert (reference.slopes(jobs, ids, [3 * ones], steps), len(passes)) == (pytest.approx(3 * first), before)
    along_the_ramp = reference.slopes(jobs, ids, [ramp], steps)
    reference.forget()
    assert along_the_ramp == pytest.approx(reference.slopes(jobs, ids, [ramp], steps))


def test_a_change_to_a_late_layer_starts_there(tmp_path):
    reference, rows = reference_of(family("smollm3", tmp_path)), []
    changes = [ModelChange(blocks=(BlockChange(3, "mlp", gain=gain),)) for gain in (0.5, 2)]
    jobs = [(replay, change) for change in (*changes, ModelChange(swapped=(2, 3))) for replay in REPLAYS]
    alone = [reference.score([job])[0].top_logits for job in jobs]
    reference.score([(replay, ModelChange()) for replay in REPLAYS])
    with reference.architecture.layers[1].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1])):
        together = [scores.top_logits for scores in reference.score(jobs)]
    assert rows == []
    assert np.concatenate(together) == pytest.approx(np.concatenate(alone), abs=2e-3)


def _streaming(*_):
    import torch

    from gencheck.reference.placement import Placement

    return Placement("cpu", torch.float32, streamed=True)


def test_a_coarser_cache_moves_the_logits_further(tmp_path):
    reference = reference_of(family("llama", tmp_path))
    moved = [
        np.abs(
            logits(reference, ModelChange(keys=CacheFormat(name), values=CacheFormat(name))) - logits(reference)
        ).mean()
        for name in ("q8_0", "q5_0", "q4_0")
    ]
    assert 0 < 4 * moved[0] < moved[1] < moved[2]
