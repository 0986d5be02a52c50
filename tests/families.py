"""A miniature of each architecture in docs/models.md, with few layers and a short vocabulary, and its GGUF file."""

import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

from gencheck.miniatures.tokenizers import words_of
from gencheck.model.card import read_card
from rig.paths import CONVERT_TINY, HOME, converter
from tests import tiny

_SHAPE = tiny.SHAPE | {"hidden_size": 64, "head_dim": 32}
_WORDS = 400  # So few that a reply repeats some, and a penalty shows.
_ROPE = {"rope_type": "default", "rope_theta": 50_000.0}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 16, "head_dim": 16}
_DEEPSEEK = _LATENT | {"qk_nope_head_dim": 32, "v_head_dim": 32, "first_k_dense_replace": 1, "n_shared_experts": 1}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1, "topk_group": 1}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_GEMMA = {"query_pre_attn_scalar": 32, "sliding_window": 24, "tie_word_embeddings": True}
GEMMA3 = _GEMMA | {
    "num_hidden_layers": 6,
    "rope_parameters": {
        "full_attention": _ROPE | {"rope_type": "linear", "factor": 8.0},
        "sliding_attention": _ROPE | {"rope_theta": 10_000.0},
    },
}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_LONGROPE = _ROPE | {
    "rope_type": "longrope",
    "short_factor": [1.0 + n / 8 for n in range(16)],
    "long_factor": [4.0] * 16,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

# For each: its type in transformers, and its settings.
FAMILIES = {
    "llama": ("llama", {}),
    "llama3": (
        "llama",
        {
            "rope_parameters": _ROPE
            | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            | {"original_max_position_embeddings": 128}
        },
    ),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", _EXPERTS),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "gemma": ("gemma", {"tie_word_embeddings": True, "rope_parameters": _ROPE | {"rope_theta": 10_000.0}}),
    "gemma2": ("gemma2", _GEMMA | {"rope_parameters": _ROPE | {"rope_theta": 10_000.0}}),
    "gemma3": ("gemma3_text", GEMMA3),
    "phi3": (
        "phi3",
        {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 1024, "max_position_embeddings": 4096},
    ),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | _EXPERTS),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "olmo": ("olmo", {}),
    "olmo2": ("olmo2", {}),
    "gpt_oss": (
        "gpt_oss",
        _EXPERTS | {"sliding_window": 24, "rope_parameters": _YARN, "max_position_embeddings": 131072},
    ),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | _ROUTED),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | _ROUTED | {"scoring_func": "sigmoid", "num_nextn_predict_layers": 0}),
    "llama4": (
        "llama4_text",
        {"num_local_experts": 16, "num_experts_per_tok": 1, "intermediate_size_mlp": 64, "num_hidden_layers": 4}
        | {"interleave_moe_layer_step": 2},  # As in Maverick. With experts in every layer, rounding flips many ties.
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        _GRANITE
        | _EXPERTS
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32, "position_embedding_type": "nope"}
        | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 16},
    ),
    "lfm2": (
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False, "tie_word_embeddings": True},
    ),
    "lfm2_moe": (
        "lfm2_moe",
        {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "tie_word_embeddings": True}
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "mamba": (
        "mamba",
        {"rope_parameters": None, "state_size": 16, "intermediate_size": 128, "tie_word_embeddings": True},
    ),
    "gemma3_vision": ("gemma3", {"text": ("gemma3_text", GEMMA3), "vision_config": _VISION, "mm_tokens_per_image": 4}),
    "mistral3": (
        "mistral3",
        {"text": ("mistral", {"sliding_window": None}), "vision_config": _VISION | {"head_dim": 16}},
    ),
    "idefics3": ("idefics3", {"text": ("llama", {"architectures": ["VLlama3ForCausalLM"]}), "vision_config": _VISION}),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        {
            "text": ("qwen2_5_vl_text", {"rope_parameters": _ROPE | {"mrope_section": [4, 6, 6]}}),
            "vision_config": {
                "depth": 1,
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_heads": 2,
                "out_hidden_size": 64,
            },
        },
    ),
}


def _settings(model_type, changes):
    if "text" not in changes:
        return {"model_type": model_type, **_SHAPE, "rope_parameters": dict(_ROPE), **changes}
    text, others = _settings(*changes["text"]), {name: value for name, value in changes.items() if name != "text"}
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"], **others}


def make_family(folder, model_type, changes):
    """It has no marker, so that a run makes all its checks."""
    from gencheck.reference.loading import model_without_weights
    from gencheck.reference.miniature.narrowing import config_of
    from gencheck.reference.miniature.writing import write_weights

    config = config_of(_settings(model_type, changes))
    config.architectures = [type(model_without_weights(config).model).__name__]
    # transformers renames the published checkpoints' kinds of layer, which the converter needs.
    settings = json.loads(config.to_json_string()) | {name: changes[name] for name in changes.keys() & {"layer_types"}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    tiny.save_tokenizer(folder, config.get_text_config().vocab_size)
    write_weights(settings, words_of(read_card(str(folder)).vocabulary)[-_WORDS:], 0, folder)
    return folder


@cache
def _home():
    import transformers

    from gencheck.reference.miniature import scaling

    recipe = b"".join(Path(file).read_bytes() for file in (__file__, tiny.__file__, scaling.__file__, CONVERT_TINY))
    home = HOME / "families" / hashlib.sha256(recipe + transformers.__version__.encode()).hexdigest()[:12]
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "converter.lock"):
        if not (done := home / "done").exists():
            folders = [make_family(home / name, *family) for name, family in FAMILIES.items()]
            ran = subprocess.run([sys.executable, CONVERT_TINY, converter(), *folders], capture_output=True, text=True)
            assert ran.returncode == 0, ran.stderr[-3000:]
            done.touch()
    return home


def folder_of(family):
    return _home() / family


def gguf_of(family):
    return _home() / f"{family}.gguf"
