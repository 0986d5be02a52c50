"""What a GGUF header declares, in the words of transformers' own files."""

from typing import Any

from gencheck.model.gguf_file import GgufFile
from gencheck.records.errors import GencheckError

# Architectures whose header is read here, each with its type in transformers. transformers reads the others.
_MODEL_TYPES = {
    **{
        name: name for name in ("llama", "qwen2", "qwen3", "gpt2", "phi3", "gemma2", "granite", "granitemoe", "smollm3")
    },
    "qwen3moe": "qwen3_moe",
    "gemma3": "gemma3_text",
}
# From a field of config.json to its key, where the header has it.
_OPTIONAL_FIELDS = {
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_FURTHER_FIELDS = {
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    **dict.fromkeys(("layer_norm_epsilon", "layer_norm_eps"), "attention.layer_norm_epsilon"),
}
_OF_DEEPSEEK = {"routed_scaling_factor": "expert_weights_scale", "norm_topk_prob": "expert_weights_norm"}
# llama.cpp knows Gemma 27B by its number of layers, and scales its attention by the width, not the head size.
_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
_LONGROPE = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}


def key_of(model_type: str | None, field: str) -> str | None:
    """The key under which a GGUF file holds a field of config.json, where llama.cpp is known to read it."""
    architectures = {theirs: ours for ours, theirs in _MODEL_TYPES.items()} | {"mistral": "llama", "mixtral": "llama"}
    architecture = (architectures | dict.fromkeys(("deepseek_v2", "deepseek_v3"), "deepseek2")).get(model_type or "")
    key = (_OPTIONAL_FIELDS | _FURTHER_FIELDS | (_OF_DEEPSEEK if architecture == "deepseek2" else {})).get(field)
    return architecture and key and f"{architecture}.{key}"


def is_read_here(file: GgufFile) -> bool:
    return file.architecture in _MODEL_TYPES


def require_loadable(file: GgufFile) -> None:
    """transformers' own GGUF loader drops these settings without a word, and would build another model."""
    has_factors = any(name.startswith("rope_f") for name in file.tensors)
    if file.setting("expert_count") or has_factors or _rope_of(file)["rope_type"] != "default":
        raise GencheckError(
            f"{file.path} cannot be the model, since the experts or RoPE scaling of a {file.architecture} file would "
            "be lost; give the source model as --model and this file as --weights."
        )


def config_of(file: GgufFile) -> dict[str, Any]:
    heads, width = file.setting("attention.head_count"), file.setting("embedding_length")
    common = {
        "model_type": _MODEL_TYPES.get(file.architecture, file.architecture),
        "vocab_size": len(file.metadata.get("tokenizer.ggml.tokens", [])),
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    if file.architecture == "gpt2":
        return common | {
            "n_positions": file.setting("context_length"),
            "n_embd": width,
            "n_layer": file.setting("block_count"),
            "n_head": heads,
            "layer_norm_epsilon": file.setting("attention.layer_norm_epsilon"),
        }
    config = common | {
        "max_position_embeddings": file.setting("context_length"),
        "hidden_size": width,
        "intermediate_size": file.setting("feed_forward_length"),
        "num_hidden_layers": file.setting("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.setting("attention.head_count_kv", heads),
        "head_dim": file.setting("attention.key_length", width // heads if isinstance(heads, int) and heads else None),
        "rms_norm_eps": file.setting("attention.layer_norm_rms_epsilon"),
        "sliding_window": file.setting("attention.sliding_window") or None,
        "rope_parameters": _rope_of(file),
        **{name: value for name, key in _OPTIONAL_FIELDS.items() if (value := file.setting(key))},
    }
    return config | _particulars(file, config)


def _particulars(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    """What llama.cpp has in its code for an architecture, and so the header does not say."""
    if file.architecture == "llama" and file.setting("expert_count"):
        return {"model_type": "mixtral"}
    if file.architecture == "qwen3moe":
        return {"num_experts": config.get("num_local_experts"), "norm_topk_prob": True}
    if file.architecture in ("phi3", "smollm3"):
        return {"pad_token_id": 0, "partial_rotary_factor": _rotated_share(file, config["head_dim"])}
    if file.architecture not in _LAYERS_OF_GEMMA_27B:
        return {}
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_GEMMA_27B[file.architecture]
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    sliding = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base_swa", 10_000.0)}
    by_layer = {"rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": sliding}}
    return {"query_pre_attn_scalar": scalar} | (by_layer if file.architecture == "gemma3" else {})


def _rotated_share(file: GgufFile, head_size: int | None) -> float:
    return file.setting("rope.dimension_count", head_size) / head_size if head_size else 1.0


def _rope_of(file: GgufFile) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 10_000.0)}
    kind = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear"))
    if kind in ("linear", "yarn") and factor not in (None, 0, 1):
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            trained = file.setting("rope.scaling.original_context_length", file.setting("context_length"))
            rope["original_max_position_embeddings"] = trained
    if all(name in file.tensors for name in _LONGROPE.values()):
        rope |= {key: file.values(name).tolist() for key, name in _LONGROPE.items()} | {"rope_type": "longrope"}
        rope["original_max_position_embeddings"] = file.setting("rope.scaling.original_context_length")
    return rope


def tokenizer_config_of(file: GgufFile) -> dict[str, Any]:
    tokens = file.metadata.get("tokenizer.ggml.tokens", [])
    keys = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
    ids = {name: file.metadata.get(f"tokenizer.ggml.{key}_token_id") for name, key in keys.items()}
    by_default = file.metadata.get("tokenizer.ggml.model") == "llama" or file.metadata.get("tokenizer.ggml.pre") in (
        "llama3",
        "llama-bpe",
        "tekken",
    )
    return {
        **{name: tokens[index] for name, index in ids.items() if index is not None and index < len(tokens)},
        "add_bos_token": file.metadata.get("tokenizer.ggml.add_bos_token", by_default),
        "chat_template": file.metadata.get("tokenizer.chat_template"),
    }


def end_ids_of(file: GgufFile) -> list[int]:
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
    return [file.metadata[key] for key in keys if key in file.metadata]
