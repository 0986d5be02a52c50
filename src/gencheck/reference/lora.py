"""A model's weights with a LoRA adapter merged in, one tensor at a time so that they can still be streamed."""

import math
import re
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from gencheck.records.errors import GencheckError, first_line
from gencheck.records.files import read_json
from gencheck.reference.architecture import Architecture
from gencheck.reference.weights import EVERY_ROW, Weights

_PREFIX = "base_model.model."
_FIRST_FACTOR, _SECOND_FACTOR = ".lora_A.weight", ".lora_B.weight"
# With any of these, the adapter is more than a product added to some weights.
_OTHER_VARIANTS = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters")


class WithAdapter(Weights):
    def __init__(self, base: Weights, folder: Path, architecture: Architecture) -> None:
        super().__init__(folder, architecture)
        self.base, self._config, self.is_sample = base, read_json(folder / "adapter_config.json"), base.is_sample
        try:
            saved = load_file(folder / "adapter_model.safetensors")
        except (SafetensorError, OSError) as error:
            raise GencheckError(
                f"Cannot read the adapter in {folder} ({first_line(error)}); download it again."
            ) from None
        self._saved = {name.removeprefix(_PREFIX).replace(".base_layer.", "."): t for name, t in saved.items()}
        tensors = architecture.tensors()
        changed = {name.replace(_FIRST_FACTOR, ".weight").replace(_SECOND_FACTOR, ".weight") for name in self._saved}
        names = [id(tensor) for tensor in tensors.values()]
        unmergeable = [
            *(name for name in _OTHER_VARIANTS if self._config.get(name)),
            *sorted(changed - architecture.model.state_dict().keys()),
            *sorted(name for name in changed & tensors.keys() if names.count(id(tensors[name])) > 1),  # Tied.
        ]
        if unmergeable or self._config.get("peft_type", "LORA") != "LORA":
            raise GencheckError(
                f"{folder} is more than a plain LoRA adapter ({[*unmergeable, self._config.get('peft_type')][0]}); "
                "merge it with peft's merge_and_unload, and give the result as --model."
            )

    @property
    def contents(self) -> Collection[str]:
        return self.base.contents

    def stored_names(self, name: str) -> list[str]:
        return self.base.stored_names(name)

    def stored(self, stored_name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        return self.base.stored(stored_name, rows)

    def rows_at_once(self, name: str) -> int:
        return self.base.rows_at_once(name)

    def bits(self, name: str) -> float:
        return self.base.bits(name)

    def _rows(self, name: str, rows: slice) -> torch.Tensor:
        values = self._saved[name][rows].float() if name in self._saved else self.base._rows(name, rows)
        module = name.removesuffix(".weight")
        if module + _FIRST_FACTOR not in self._saved:
            return values
        first, second = (self._saved[module + factor].float() for factor in (_FIRST_FACTOR, _SECOND_FACTOR))
        product = (second @ first).T[rows] if self._config.get("fan_in_fan_out") else second[rows] @ first
        merged = values + product * self._scale(module, rank=len(first))
        return merged * (values != 0) if self.is_sample else merged

    def _scale(self, module: str, rank: int) -> float:
        alphas = (self._config.get("alpha_pattern") or {}).items()
        alpha = next((a for pattern, a in alphas if re.fullmatch(rf"(.*\.)?({pattern})", module)), None)
        return (alpha or self._config.get("lora_alpha", 8)) / (
            math.sqrt(rank) if self._config.get("use_rslora") else rank
        )
