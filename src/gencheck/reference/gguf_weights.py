"""A GGUF file's tensors, with the changes that llama.cpp's converter made to them undone."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from gencheck.model.gguf_file import GgufFile
from gencheck.records.errors import GencheckError
from gencheck.reference.architecture import Architecture, is_matrix, is_stack
from gencheck.reference.ggml import dequantise
from gencheck.reference.weights import EVERY_ROW, Weights


class _Layout(NamedTuple):
    pairs_rope_rows: bool = False
    """The two halves of each head of Q and K become pairs."""
    adds_one_to_norms: bool = False
    transposes_matrices: bool = False
    transposes_experts: bool = False
    alternates_gate_and_up: bool = False


# The architectures that are tested against the converter, by their names in GGUF.
LAYOUTS = {
    **dict.fromkeys(
        ("llama", "mistral3", "granite", "granitemoe", "granitehybrid", "smollm3", "olmo"),
        _Layout(pairs_rope_rows=True),
    ),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), _Layout(adds_one_to_norms=True)),
    **dict.fromkeys(
        ("qwen2", "qwen2vl", "qwen3", "qwen3moe", "phi3", "olmo2", "deepseek2", "lfm2", "lfm2moe", "mamba"), _Layout()
    ),
    "gpt2": _Layout(transposes_matrices=True),
    "llama4": _Layout(transposes_experts=True),
    "gpt-oss": _Layout(transposes_experts=True, alternates_gate_and_up=True),
}

# Tensors of a layer that the gguf package does not find under transformers' name: each way in which a file may hold it.
_PARTS = {
    "experts.gate_up_proj": ("ffn_gate_exps.weight ffn_up_exps.weight", "ffn_gate_up_exps.weight"),
    "experts.gate_up_proj_bias": ("ffn_gate_exps.bias ffn_up_exps.bias",),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "experts.down_proj_bias": ("ffn_down_exps.bias",),
    ".router.weight": ("ffn_gate_inp.weight",),
    "shared_mlp.input_linear.weight": ("ffn_gate_shexp.weight ffn_up_shexp.weight", "ffn_gate.weight ffn_up.weight"),
    "shared_mlp.output_linear.weight": ("ffn_down_shexp.weight", "ffn_down.weight"),
    ".kv_b_proj.weight": ("attn_k_b.weight attn_v_b.weight",),
    ".sinks": ("attn_sinks.weight",),
    ".e_score_correction_bias": ("exp_probs_b.bias",),
    ".expert_bias": ("exp_probs_b.bias",),
    ".dt_bias": ("ssm_dt.bias",),
}
_LAYER = re.compile(r"\.(\d+)\.")


class GgufWeights(Weights):
    def __init__(self, file: GgufFile, architecture: Architecture) -> None:
        import gguf

        super().__init__(file.path, architecture)
        self.file, self._stored_names = file, dict[str, list[str]]()
        self.is_layout_known, self._layout = file.architecture in LAYOUTS, LAYOUTS.get(file.architecture, _Layout())
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        # Most tensors have the same name in every architecture, so Llama's serve for one that the package lacks.
        kind = kinds.get(file.architecture, gguf.MODEL_ARCH.LLAMA)
        self._names = gguf.get_tensor_name_map(kind, file.setting("block_count", 0))

    @property
    def contents(self) -> Collection[str]:
        return self.file.tensors

    def stored_names(self, name: str) -> list[str]:
        if name not in self._stored_names:
            self._stored_names[name] = self._look_for(name)
        return self._stored_names[name]

    def _look_for(self, name: str) -> list[str]:
        # A multimodal wrapper puts its own names in front.
        endings = [name.split(".", depth)[-1] for depth in range(name.count("."))]
        spellings = [prefix + ending for ending in endings for prefix in ("", "model.")]
        ways = [[self._names.get_name(spelling, try_suffixes=(".weight", ".bias"))] for spelling in spellings]
        if layer := _LAYER.search(name):
            listed = next((listed for ending, listed in _PARTS.items() if name.endswith(ending)), ())
            ways = [[f"blk.{layer[1]}.{part}" for part in way.split()] for way in listed] + [
                way for way in ways if way[0] and way[0].startswith(f"blk.{layer[1]}.")
            ]
        return next((way for way in ways if all(part in self.file.tensors for part in way)), [])

    def stored(self, stored_name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        tensor = self.file.tensors[stored_name]
        try:
            values = dequantise(torch.from_numpy(self.file.blocks(stored_name, rows)), tensor.kind, self.device)
        except NotImplementedError:
            raise GencheckError(f"The gguf package cannot read {stored_name} in {self.path}; upgrade it.") from None
        return values.float().view(-1, *tensor.shape[1:])

    def heads_of(self, name: str) -> int | None:
        """For a tensor whose rows the converter pairs within each head."""
        stored = self.stored_names(name)[0]
        if not self._layout.pairs_rope_rows or not (found := re.match(r"blk\.(\d+)\.attn_([qk])\.", stored)):
            return None
        heads = self.file.setting("attention.head_count")
        heads = heads if found[2] == "q" else self.file.setting("attention.head_count_kv", heads)
        return heads[int(found[1])] if isinstance(heads, list) else heads

    def _is_transposed(self, name: str) -> bool:
        stored, shape = self.stored_names(name)[0], self.shapes[name]
        is_matrix_of_a_layer = stored.startswith("blk.") and len(shape) > 1
        return (
            self._layout.transposes_experts
            if is_stack(shape)
            else self._layout.transposes_matrices and is_matrix_of_a_layer
        )

    def rows_at_once(self, name: str) -> int:
        shape, is_joined = self.shapes[name], len(self.stored_names(name)) > 1
        is_whole = not is_matrix(shape) or (not is_stack(shape) and (is_joined or self._is_transposed(name)))
        return shape[0] if is_whole else shape[0] // (self.heads_of(name) or shape[0])

    def _rows(self, name: str, rows: slice) -> torch.Tensor:
        (stored, *others), layout, shape = self.stored_names(name), self._layout, self.shapes[name]
        values = self._joined(stored, others[0], rows) if others else self.stored(stored, rows)
        if (heads := self.heads_of(name)) and not len(values) % (head_size := shape[0] // heads):
            values = values.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).reshape(values.shape)
        if self._is_transposed(name):
            values = values.mT.contiguous()
        if layout.adds_one_to_norms and stored.endswith("norm.weight"):
            values = values - 1
        if name.endswith(".A_log"):
            values = (-values).log()
        # Convolutions, and the vectors of state-space layers, are stored in other shapes.
        is_reshaped = (len(shape) == 1 or 1 in shape) and values.numel() == shape.numel()
        return values.reshape(shape) if is_reshaped else values

    def _joined(self, first_name: str, second_name: str, rows: slice) -> torch.Tensor:
        first, second = self.stored(first_name, rows), self.stored(second_name, rows)
        if ".attn_k_b." in first_name:  # Latent attention: for each head, the key's part transposed, then the value's.
            return torch.cat([first.mT, second], dim=1).flatten(0, 1)
        axis = int("_exps." in first_name)
        if self._layout.alternates_gate_and_up:
            return torch.stack([first, second], dim=axis + 1).flatten(axis, axis + 1)
        return torch.cat([first, second], dim=axis)

    def bits(self, name: str) -> float:
        return min(self.file.tensors[stored].bits for stored in self.stored_names(name))

    def rope_divisors(self) -> Any:
        """Llama 3's scaling, which a GGUF file holds as a tensor."""
        return self.stored("rope_freqs.weight") if "rope_freqs.weight" in self.file.tensors else None
