"""Safetensors files, dequantised and converted as transformers converts them on loading, but a piece at a time."""

from collections import defaultdict
from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gencheck.model.quantisation import Quantisation, quantisation_in
from gencheck.records.errors import GencheckError, first_line
from gencheck.reference.architecture import Architecture, is_stack
from gencheck.reference.formats import packed_tensors
from gencheck.reference.stores import Store, in_files
from gencheck.reference.weights import EVERY_ROW, Weights

_FLOAT_BITS = {"F64": 32, "F32": 32, "F16": 16, "BF16": 16}
# FP8 keeps four bits of each weight, wherever it lies in its block.
_BITS_OF_FP8 = 5.5
_PLAINLY_ROUNDED = ("fp8", "mxfp4")
_STACKED_BY_MLX = ".switch_mlp."


@dataclass
class _Recipe:
    """How some stored tensors become one or more of the model's."""

    first_target: str
    converter: Any = None
    sources: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The stored names for each of the converter's patterns."""

    @property
    def stacks_experts(self) -> bool:
        operations = self.converter.operations if self.converter else []
        is_by_shape = any(getattr(operation, "check_dims", False) for operation in operations)
        return bool(operations) and type(operations[0]).__name__ == "MergeModulelist" and not is_by_shape


class Checkpoint(Weights):
    def __init__(self, path: Path, architecture: Architecture, store: Store | None = None) -> None:
        super().__init__(path, architecture)
        self._model, self._store = architecture.model, store or in_files(path)
        self.is_sample, self.quantisation = self._store.is_sample, quantisation_in(path)
        self._packed = packed_tensors(self._store, self.quantisation) if self.quantisation else {}
        parts = {part for packed in self._packed.values() for part in packed.parts.values()}
        self._names = {name: (name, EVERY_ROW) for name in (*(self._store.types.keys() - parts), *self._packed)}
        for name in [name for name in self._packed if _STACKED_BY_MLX in name]:
            del self._names[name]
            for expert in range(self._store.shapes[name][0]):
                self._names[name.replace(_STACKED_BY_MLX, f".experts.{expert}.")] = name, slice(expert, expert + 1)
        self._recipes = self._plan()
        stored = {self._names[each][0] for name in self._floating(architecture) for each in self.stored_names(name)}
        is_unknown = any(self._store.types[name] not in _FLOAT_BITS for name in stored - self._packed.keys())
        if quantisation := self.quantisation:
            self.is_calibrated = quantisation.method not in _PLAINLY_ROUNDED
            # Rotations are undone as the engine runs, and mlx-lm stores the tensors of recurrent layers its own way.
            is_unknown |= not self._packed or bool(quantisation.config.get("transform_config"))
            is_unknown |= quantisation.method == "mlx" and architecture.is_recurrent
        if is_unknown:
            raise (quantisation or Quantisation("an undeclared format")).refusal(str(path))

    @staticmethod
    def _floating(architecture: Architecture) -> list[str]:
        return [name for name, tensor in architecture.tensors().items() if tensor.is_floating_point()]

    def _plan(self) -> dict[str, _Recipe]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        transforms = get_model_conversion_mapping(self._model)
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        renamings = [transform for transform in transforms if transform not in converters]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        wanted, prefix, recipes = self._model.state_dict(), self._model.base_model_prefix, dict[str, _Recipe]()
        for stored in sorted(self._names, key=dot_natural_key):
            target, pattern = rename_source_key(stored, renamings, converters, prefix, wanted)
            if target not in wanted:
                target, pattern = rename_source_key(stored, [], [], prefix, wanted)
            if target in wanted:
                recipe = recipes.setdefault(target, _Recipe(target, by_pattern.get(pattern)))
                recipe.sources[pattern].append(stored)
                first, *others = recipe.converter.target_patterns if recipe.converter else [target]
                recipes |= {target.replace(first, other): recipe for other in others}
        return recipes

    @property
    def contents(self) -> Collection[str]:
        return self._names

    def stored_names(self, name: str) -> list[str]:
        sources = self._recipes[name].sources if name in self._recipes else {}
        return [stored for names in sources.values() for stored in names]

    def stored(self, stored_name: str, rows: slice = EVERY_ROW) -> torch.Tensor:
        name, expert = self._names[stored_name]
        return self._unpacked(name, rows) if expert == EVERY_ROW else self._unpacked(name, expert)[0, rows]

    def _unpacked(self, name: str, rows: slice) -> torch.Tensor:
        if not (packed := self._packed.get(name)):
            return self._store.read(name, rows).to(self.device).float()
        shapes = self._store.shapes
        count = shapes[next(iter(packed.parts.values()))][:1]
        parts = {
            ending: self._store.read(part, rows if packed.is_by_row and shapes[part][:1] == count else EVERY_ROW)
            for ending, part in packed.parts.items()
        }
        try:
            values = packed.unpack({ending: part.to(self.device) for ending, part in parts.items()})
        except (LookupError, RuntimeError, ValueError) as error:
            raise self._does_not_make_up(name, error) from None
        return values[EVERY_ROW if packed.is_by_row else rows].float().contiguous()

    def rows_at_once(self, name: str) -> int:
        recipe, shape = self._recipes[name], self.shapes[name]
        if recipe.converter:
            return 1 if recipe.stacks_experts and is_stack(shape) else shape[0]
        packed = self._packed.get(self.stored_names(name)[0])
        return shape[0] if packed and not packed.is_by_row else 1

    def _rows(self, name: str, rows: slice) -> torch.Tensor:
        recipe = self._recipes[name]
        if not recipe.converter:
            return self.stored(self.stored_names(name)[0], rows)
        converter = deepcopy(recipe.converter)
        for pattern, names in recipe.sources.items():
            for stored in names[rows]:
                converter.add_tensor(recipe.first_target, stored, pattern, partial(self.stored, stored))
        try:
            made = converter.convert(recipe.first_target, model=self._model, config=self._model.config)[name]
        except GencheckError:
            raise
        except Exception as error:
            raise self._does_not_make_up(name, error) from None
        return made[0] if isinstance(made, list) else made

    def _does_not_make_up(self, name: str, error: Exception) -> GencheckError:
        problem = f"The tensors of {self.path} do not make up {name} ({first_line(error, 100)})"
        return GencheckError(f"{problem}; download it again.")

    def bits(self, name: str) -> float:
        stored = {self._names[each][0] for each in self.stored_names(name)}
        if self.quantisation and stored & self._packed.keys():
            precision = self.quantisation.precision or "4"
            return int(precision) if precision.isdigit() else _BITS_OF_FP8
        return min(_FLOAT_BITS.get(self._store.types[each], 32) for each in stored)
