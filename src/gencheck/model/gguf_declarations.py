"""What a GGUF header declares, in the words of transformers' own files."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from gencheck.model.gguf_file import GgufFile
from gencheck.records.errors import GencheckError, first_line

# Architectures whose header is read here. transformers reads the others, more slowly.
OWN_ARCHITECTURES = ("llama", "qwen2", "qwen3", "gpt2")

_CONTROL, _USER_DEFINED = 3, 4
_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")


def config_of(file: GgufFile) -> dict[str, Any]:
    heads, width = file.setting("attention.head_count"), file.setting("embedding_length")
    common = {
        "model_type": file.architecture,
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
    return common | {
        "max_position_embeddings": file.setting("context_length"),
        "hidden_size": width,
        "intermediate_size": file.setting("feed_forward_length"),
        "num_hidden_layers": file.setting("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.setting("attention.head_count_kv", heads),
        "head_dim": file.setting("attention.key_length", width // heads if isinstance(heads, int) and heads else None),
        "rms_norm_eps": file.setting("attention.layer_norm_rms_epsilon"),
        "sliding_window": file.setting("attention.sliding_window"),
        "rope_parameters": _rope_of(file),
    }


def _rope_of(file: GgufFile) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": file.setting("rope.freq_base", 10_000.0)}
    kind = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear"))
    if kind in ("linear", "yarn") and factor not in (None, 0, 1):
        rope |= {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            trained = file.setting("rope.scaling.original_context_length", file.setting("context_length"))
            rope["original_max_position_embeddings"] = trained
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


def tokenizer_of(file: GgufFile) -> Tokenizer:
    metadata = file.metadata
    splitter = metadata.get("tokenizer.ggml.pre", "gpt-2")
    try:
        if metadata["tokenizer.ggml.model"] != "gpt2" or splitter not in ("gpt-2", *_DIGITS_FIRST):
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(file.path.parent, gguf_file=file.path.name).backend_tokenizer
        tokens, kinds = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
        merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    except Exception as error:
        raise GencheckError(
            f"Cannot build the tokenizer of {file.path} ({first_line(error)}); "
            "give the source model as --model and this file as --weights."
        ) from None
    digits = [pre_tokenizers.Digits(individual_digits=True)] if splitter in _DIGITS_FIRST else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == _CONTROL, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_CONTROL, _USER_DEFINED)
        ]
    )
    return tokenizer
