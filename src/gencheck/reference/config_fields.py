"""The reference under another value in its config, with no table of architectures.

A model without weights is built from each config. Whatever differs between the two is set on the reference for a pass.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedConfig

from gencheck.records.scores import DeclaredField, FieldValue
from gencheck.reference.architecture import Architecture

Fields = tuple[tuple[str, FieldValue], ...]

_ROPE = "rope_parameters"
_SCALARS = bool | int | float | str | None
_OF_YARN = ("factor", "attention_factor", "beta_fast", "beta_slow", "truncate")
_WITH_THEIR_OWN_FAMILY = ("rope_theta", "rope_type", "type", "sliding_window", *_OF_YARN)


class _Patch(NamedTuple):
    module: nn.Module | None
    """None for the config."""
    holder: dict[str, Any]
    name: str
    value: Any


class ConfigFields:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._config = architecture, architecture.config
        self._patches: dict[Fields, list[_Patch]] = {(): []}
        self._layer_of = {module: n for n, layer in enumerate(architecture.layers) for module in layer.modules()}
        self._read_in_a_pass: set[str] = set()

    @contextmanager
    def noting_reads(self) -> Iterator[None]:
        """For one pass. Most fields are read only when the model is built."""
        plain: Any = type(self._config).__getattribute__

        def read(config: Any, name: str) -> Any:
            self._read_in_a_pass.add(name)
            return plain(config, name)

        with patch.object(type(self._config), "__getattribute__", read):
            yield

    @cached_property
    def declared(self) -> list[DeclaredField]:
        own = _flat(self._config.to_dict())
        try:
            defaults = _flat(type(self._config)().to_dict())
        except (TypeError, ValueError):  # Some have no defaults.
            defaults = {}
        others = {*PreTrainedConfig().to_dict(), *_WITH_THEIR_OWN_FAMILY}
        return [
            DeclaredField(name, value, defaults.get(name, value))
            for name, value in own.items()
            if value is not None and name not in others and not name.endswith("_token_id")
        ]

    def can(self, name: str, value: FieldValue) -> bool:
        """Whether the weights still fit, and a pass reads what the field sets."""
        try:
            patches = self._patches_for(((name, value),))
        except Exception:  # The model cannot be built so.
            return False
        return any(each.module or each.name in self._read_in_a_pass for each in patches)

    @contextmanager
    def altered(self, fields: Fields, layers: Sequence[int] = ()) -> Iterator[None]:
        """In these layers, and outside all layers."""
        with ExitStack() as undo:
            for module, holder, name, value in self._patches_for(fields):
                if module not in self._layer_of or self._layer_of[module] in layers:
                    undo.enter_context(patch.dict(holder, {name: value}))
            yield

    def leave_alone(self, fields: Fields, part: nn.Module) -> bool:
        own, patches = set(part.modules()), self._patches_for(fields)
        return not any(each.module in own if each.module else each.name in self._read_in_a_pass for each in patches)

    def readers(self, fields: Fields, layer: int) -> list[nn.Module]:
        """The fewest modules of this layer that hold all that the fields change in it."""
        patches, whole = self._patches_for(fields), self._architecture.layers[layer]
        if not any(each.module for each in patches):
            return [whole]
        own = {each.module for each in patches if each.module and self._layer_of.get(each.module) == layer}
        return [m for m in own if not any(m is not other and m in other.modules() for other in own)]

    def parts_left_alone(self, fields: Fields, reader: nn.Module) -> list[nn.Module]:
        """Those of a reader's own parts that the fields do not change."""
        changed = {each.module for each in self._patches_for(fields) if each.module}
        return [part for part in reader.children() if changed and changed.isdisjoint(part.modules())]

    def _patches_for(self, fields: Fields) -> list[_Patch]:
        if fields not in self._patches:
            self._patches[fields] = list(self._differences(fields))
        return self._patches[fields]

    def _differences(self, fields: Fields) -> Iterator[_Patch]:
        config = deepcopy(self._config)
        for name, value in fields:
            if name in (getattr(config, _ROPE, None) or ()):
                config.rope_parameters[name] = value
            setattr(config, name, list(value) if isinstance(value, tuple) else value)
        for name, value in _changed(vars(self._config), vars(config), _SCALARS | dict | list):
            yield _Patch(None, vars(self._config), name, value)
        before, after = self._as_declared, self._built(config)
        if _shapes(before[""]) != _shapes(after[""]):
            raise ValueError("the weights would not fit")
        for path, module in (real := dict(self._architecture.text_model.named_modules())).items():
            if path not in before or path not in after:
                continue
            if type(after[path]) is not type(before[path]):  # Such as another activation.
                parent, _, name = path.rpartition(".")
                yield _Patch(real[parent], real[parent]._modules, name, after[path])
            else:
                changed = _changed(vars(before[path]), vars(after[path]), _SCALARS)
                yield from (_Patch(module, vars(module), name, value) for name, value in changed)
        for module in self._architecture.rotary_embeddings:
            declared, other = (type(module)(each)._buffers for each in (self._config, config))
            for name in (name for name in other if not torch.equal(other[name], declared[name])):
                yield _Patch(module, module._buffers, name, other[name])

    def _built(self, config: Any) -> dict[str, nn.Module]:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # Such as of a size of 0.
            return dict(type(self._architecture.text_model)(config).eval().named_modules())

    @cached_property
    def _as_declared(self) -> dict[str, nn.Module]:
        return self._built(deepcopy(self._config))


def _flat(config: dict[str, Any]) -> dict[str, FieldValue]:
    values = {
        name: value for name, value in (config | (config.get(_ROPE) or {})).items() if isinstance(value, _SCALARS)
    }
    return values | ({"layer_types": tuple(kinds)} if (kinds := config.get("layer_types")) else {})


def _changed(before: dict[str, Any], after: dict[str, Any], kinds: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in after.items() if isinstance(value, kinds) and value != before.get(name)]


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}
