"""Large Q4_K_M files with random weights and SmolLM2's vocabulary. The blocks are drawn, not quantised."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from rig.ggufs import gguf_file
from rig.paths import HOME

_KINDS, _BLOCK, _HEAD_SIZE = gguf.GGMLQuantizationType, 256, 128
_ATTENTION_LOGITS, _LOGITS, _OF_OTHER_TOKENS = 2, 3, 0.3


class Shape(NamedTuple):
    name: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    inner: int
    experts: int = 0
    rope_base: float = 5e5


DENSE_8B = Shape("dense-8B", 35, 4096, 32, 8, 14336)
MIXTURE_20B = Shape("mixture-20B", 32, 2048, 32, 4, 768, experts=128)
"""The layers of Llama 3 8B, and of Qwen3-30B-A3B."""


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: gguf.GGMLQuantizationType
    gain: float | np.ndarray = 1.0
    """Over a deviation of 1/√fan-in. It may be given for each row."""


def path_of(shape: Shape) -> Path:
    return HOME / "gguf" / f"random-{shape.name}-Q4_K_M.gguf"


def random_gguf(shape: Shape) -> Path:
    if not (path := path_of(shape)).exists():
        _write(draft := path.with_suffix(".draft"), shape)
        draft.rename(path)
    return path


def _tensors(shape: Shape, tokens: list[str]) -> Iterator[_Tensor]:
    width, queries, keys = shape.width, shape.heads * _HEAD_SIZE, shape.kv_heads * _HEAD_SIZE
    sharp, late = math.sqrt(_ATTENTION_LOGITS), 1.5 / math.sqrt(shape.layers)
    stack, ending = ((shape.experts,), "_exps.weight") if shape.experts else ((), ".weight")
    words = np.array(
        [
            1 if token.startswith("Ġ") and token[1:].isalpha() and token[1:].isascii() else _OF_OTHER_TOKENS
            for token in tokens
        ]
    )
    yield _Tensor("token_embd.weight", (len(tokens), width), _KINDS.Q4_K, math.sqrt(width))
    yield _Tensor("output_norm.weight", (width,), _KINDS.F32, _LOGITS)
    yield _Tensor("output.weight", (len(tokens), width), _KINDS.Q6_K, words)
    for layer in (f"blk.{number}." for number in range(shape.layers)):
        finer = _KINDS.Q6_K if int(layer.split(".")[1]) % 2 else _KINDS.Q4_K
        yield from (_Tensor(f"{layer}{name}_norm.weight", (width,), _KINDS.F32) for name in ("attn", "ffn"))
        yield _Tensor(layer + "attn_q.weight", (queries, width), _KINDS.Q4_K, sharp)
        yield _Tensor(layer + "attn_k.weight", (keys, width), _KINDS.Q4_K, sharp)
        yield _Tensor(layer + "attn_v.weight", (keys, width), finer)
        yield _Tensor(layer + "attn_output.weight", (width, queries), _KINDS.Q4_K, late)
        yield from (
            _Tensor(f"{layer}ffn_{name}{ending}", (*stack, shape.inner, width), _KINDS.Q4_K) for name in ("gate", "up")
        )
        yield _Tensor(f"{layer}ffn_down{ending}", (*stack, width, shape.inner), finer, late)
        if shape.experts:
            yield _Tensor(layer + "ffn_gate_inp.weight", (shape.experts, width), _KINDS.F32)
            yield from (_Tensor(f"{layer}attn_{name}_norm.weight", (_HEAD_SIZE,), _KINDS.F32, sharp) for name in "qk")


def _drawn(tensor: _Tensor, random: np.random.Generator) -> np.ndarray:
    deviation = np.reshape(tensor.gain, (-1, 1)) / math.sqrt(tensor.shape[-1])
    if tensor.kind == _KINDS.F32:
        normal = random.normal(size=tensor.shape)
        return (deviation * normal if normal.ndim > 1 else tensor.gain * (1 + 0.2 * normal)).astype(np.float32)
    shape = math.prod(tensor.shape[:-1]), tensor.shape[-1] // _BLOCK, gguf.GGML_QUANT_SIZES[tensor.kind][1]
    blocks = np.frombuffer(bytearray(random.bytes(math.prod(shape))), np.uint8).reshape(shape)
    halves = blocks.view(np.float16)
    if tensor.kind == _KINDS.Q4_K:  # Each minimum is the middle of its codes.
        blocks[..., 4:16] = 0xFF
        halves[..., 0] = deviation / 63 / np.arange(16).std()
        halves[..., 1] = halves[..., 0] * 7.5
    else:
        blocks[..., 192:208] = blocks[..., 192:208] & 0x80 | 0x40  # 64 or -64.
        halves[..., -1] = deviation / 64 / np.arange(64).std()
    return blocks


def _write(path: Path, shape: Shape) -> None:
    writer, source = gguf.GGUFWriter(path, "qwen3moe" if shape.experts else "llama"), gguf.GGUFReader(gguf_file())
    for name, field in source.fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), *field.types)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(shape.rope_base)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(shape.inner)
    tensors, random = list(_tensors(shape, source.fields["tokenizer.ggml.tokens"].contents())), np.random.default_rng(0)
    for tensor in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_drawn(tensor, random))
    writer.close()
