"""A folder of safetensors files, converted as transformers converts it on loading, but one tensor at a time."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from gencheck.model.quantisation import Quantisation, quantisation_in
from gencheck.records.errors import GencheckError, first_line
from gencheck.reference.architecture import Architecture
from gencheck.reference.weights import EVERY_ROW, Weights

_FLOAT_BITS = {"F64": 32, "F32": 32, "F16": 16, "BF16": 16}
_PACKED_TYPES = ("F8", "F4", "U8", "I8", "I32")
# FP8 keeps four bits of each weight, wherever it lies in its block.
_BITS_OF_FP8 = 5.5


@dataclass
class _Recipe:
    """How some stored tensors become one or more of the model's."""

    first_target: str
    converter: Any = None
    sources: dict[str, str | None] = field(default_factory=dict)
    """From a stored name to the converter's pattern for it."""


class Checkpoint(Weights):
    def __init__(self, path: Path, architecture: Architecture) -> None:
        self.path, self._model = path, architecture.model
        self._files: dict[str, Path] = {}
        self._types: dict[str, str] = {}
        for file in [path] if path.is_file() else sorted(path.glob("*.safetensors")):
            try:
                with safe_open(file, "pt") as opened:
                    self._types |= {name: opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118
                    self._files |= dict.fromkeys(opened.keys(), file)
            except (SafetensorError, OSError) as error:
                raise GencheckError(f"Cannot read {file} ({first_line(error)}); download it again.") from None
        self.quantisation = quantisation_in(path)
        self._recipes = self._plan(None)
        if self.quantisation:
            self._add_dequantising(self.quantisation)
        for name, parameter in architecture.tensors().items():
            stored = self.stored_names(name)
            if (
                parameter.is_floating_point()
                and any(map(self._is_packed, stored))
                and not any("scale" in s for s in stored)
            ):
                raise (self.quantisation or Quantisation("an undeclared format")).refusal(str(path))

    def _add_dequantising(self, quantisation: Quantisation) -> None:
        from transformers.quantizers import AutoHfQuantizer

        try:
            quantiser = AutoHfQuantizer.from_config(deepcopy(dict(quantisation.config)), pre_quantized=True)
            quantiser.quantization_config.dequantize = True
            quantiser.get_load_operations()["dequantize"]
            quantiser.validate_environment()
            plan = self._plan(quantiser)
        except Exception:  # transformers does not know the format, or only runs it with its own kernels.
            raise quantisation.refusal(str(self.path)) from None
        self._recipes |= {name: recipe for name, recipe in plan.items() if any(map(self._is_packed, recipe.sources))}

    def _is_packed(self, stored_name: str) -> bool:
        return self._types[stored_name].startswith(_PACKED_TYPES)

    def _plan(self, quantiser: Any) -> dict[str, _Recipe]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        transforms = get_model_conversion_mapping(self._model, hf_quantizer=quantiser)
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        renamings = [transform for transform in transforms if transform not in converters]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        wanted, prefix, recipes = self._model.state_dict(), self._model.base_model_prefix, dict[str, _Recipe]()
        for stored in sorted(self._files, key=dot_natural_key):
            target, pattern = rename_source_key(stored, renamings, converters, prefix, wanted)
            if target not in wanted:
                target, pattern = rename_source_key(stored, [], [], prefix, wanted)
            if target in wanted:
                recipe = recipes.setdefault(target, _Recipe(target, by_pattern.get(pattern)))
                recipe.sources[stored] = pattern
                first, *others = recipe.converter.target_patterns if recipe.converter else [target]
                recipes |= {target.replace(first, other): recipe for other in others}
        return recipes

    @property
    def contents(self) -> Collection[str]:
        return self._files

    def stored_names(self, name: str) -> list[str]:
        return list(self._recipes[name].sources) if name in self._recipes else []

    def stored(self, stored_name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        with safe_open(self._files[stored_name], "pt") as opened:  # Opened anew, so that read pages are let go.
            values = opened.get_tensor(stored_name) if rows == EVERY_ROW else opened.get_slice(stored_name)[rows]
            return values.to(values.dtype if self._is_packed(stored_name) else torch.float32, copy=True)

    def tensor(self, name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        recipe = self._recipes[name]
        if not recipe.converter:
            return self.stored(next(iter(recipe.sources)), rows).float()
        converter = deepcopy(recipe.converter)
        for stored, pattern in recipe.sources.items():
            converter.add_tensor(recipe.first_target, stored, pattern, partial(self.stored, stored))
        try:
            made = converter.convert(recipe.first_target, model=self._model, config=self._model.config)[name]
        except Exception as error:
            raise GencheckError(
                f"The tensors of {self.path} do not make up {name} ({first_line(error, 100)}); download it again."
            ) from None
        return (made[0] if isinstance(made, list) else made)[rows].float()

    def bits(self, name: str) -> float:
        stored = self.stored_names(name)
        if self.quantisation and any(map(self._is_packed, stored)):
            precision = self.quantisation.precision or "4"
            return int(precision) if precision.isdigit() else _BITS_OF_FP8
        return min(_FLOAT_BITS.get(self._types[each], 32) for each in stored)
