"""Writes GGUF files of the test models, sound or damaged, and quantises them with llama-quantize."""

import json
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.torch import load_file

from rig.paths import HOME, SMOLLM, llama_cpp_program, model_folder

_USUAL_LAYERS = {"nan": [1], "zeroed": [7], "swapped": [4, 9]}


def gguf_file(quantisation: str = "Q8_0", damage: str = "", model: str = SMOLLM) -> Path:
    """The path of the file, which is built on first use.

    `damage` is no-stop, unpermuted, nan, zeroed or swapped. The last three may name their layers, as in swapped.2.11.
    """
    kind, layers = _read_damage(damage)
    path = HOME / "models" / f"{model.split('/')[-1]}{'-' + damage if damage else ''}-{quantisation}.gguf"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    if quantisation == "f16":
        write_gguf(model_folder(model), draft, damage)
    elif kind == "nan":
        # llama-quantize refuses NaN, so it goes in afterwards.
        draft.write_bytes(gguf_file(quantisation, model=model).read_bytes())
        tensors = gguf.GGUFReader(draft, "r+").tensors
        next(tensor for tensor in tensors if tensor.name == f"blk.{layers[0]}.attn_norm.weight").data[3] = np.nan
    else:
        command = [llama_cpp_program("llama-quantize"), gguf_file("f16", damage, model), draft, quantisation]
        subprocess.run(command, check=True, capture_output=True)
    return draft.rename(path)


def write_gguf(folder: Path, path: Path, damage: str = "") -> None:
    config = json.loads((folder / "config.json").read_text())
    is_llama = config["model_type"] == "llama"
    writer = gguf.GGUFWriter(path, config["model_type"])
    (_describe_llama if is_llama else _describe_gpt2)(writer, config)
    _describe_vocabulary(writer, folder, config, damage)
    tensors = _converted_tensors(folder, config, permute=is_llama and damage != "unpermuted")
    _damage(tensors, damage)
    for name, values in tensors.items():
        keep_wide = values.ndim == 1 or name.startswith("position_embd")
        writer.add_tensor(name, np.ascontiguousarray(values, dtype=np.float32 if keep_wide else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_llama(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_theta") or config["rope_parameters"]["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _describe_gpt2(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_block_count(config["n_layer"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _describe_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any], damage: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    template = json.loads((folder / "tokenizer_config.json").read_text()).get("chat_template")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    end = config["eos_token_id"]
    if damage == "no-stop":
        # llama.cpp also knows end tokens by name, so another id alone would not do.
        template = template.replace(tokens[end], "<|im_fin|>")
        tokens[end], end = "<|im_fin|>", 0
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if config["model_type"] == "llama" else "gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if index in special else 1 for index in range(len(tokens))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(end)
    writer.add_add_bos_token(False)
    if template:
        writer.add_chat_template(template)


def _converted_tensors(folder: Path, config: dict[str, Any], permute: bool) -> dict[str, np.ndarray]:
    is_llama = config["model_type"] == "llama"
    architecture = gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.GPT2
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers" if is_llama else "n_layer"])
    tensors = {}
    for source, tensor in load_file(folder / "model.safetensors").items():
        if source.endswith(".attn.bias"):
            continue
        name, values = names.get_name(source, try_suffixes=(".weight", ".bias")), tensor.float().numpy()
        if permute and name.endswith(("attn_q.weight", "attn_k.weight")):
            heads = config["num_attention_heads" if "attn_q" in name else "num_key_value_heads"]
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if not is_llama and values.ndim == 2 and name.startswith("blk."):
            values = values.T
        tensors[name] = values
    return tensors


def _read_damage(damage: str) -> tuple[str, list[int]]:
    kind, *layers = damage.split(".")
    return kind, list(map(int, layers)) or _USUAL_LAYERS.get(kind, [])


def _damage(tensors: dict[str, np.ndarray], damage: str) -> None:
    kind, layers = _read_damage(damage)
    if kind == "nan":
        tensors[f"blk.{layers[0]}.attn_norm.weight"][3] = np.nan
    elif kind == "zeroed":
        tensors[f"blk.{layers[0]}.ffn_down.weight"][:] = 0
    elif kind == "swapped":
        first, second = (f"blk.{layer}." for layer in layers)
        for name in [name for name in tensors if name.startswith(first)]:
            other = name.replace(first, second)
            tensors[name], tensors[other] = tensors[other], tensors[name]
