"""The reference under another value in its config, with no table of architectures.

A model without weights is built from each config. Whatever differs between the two is set on the reference for a pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedConfig

from gencheck.records.scores import DeclaredField, FieldValue
from gencheck.reference.architecture import Architecture

Fields = tuple[tuple[str, FieldValue], ...]
_Patch = tuple[dict[str, Any], str, Any]

_ROPE = "rope_parameters"
_WITH_THEIR_OWN_CANDIDATES = ("rope_theta", "rope_type", "type", "factor", "sliding_window")


class ConfigFields:
    def __init__(self, architecture: Architecture) -> None:
        self._architecture, self._config = architecture, architecture.config
        self._patches: dict[Fields, list[_Patch]] = {(): []}

    @cached_property
    def declared(self) -> list[DeclaredField]:
        own = _flat(self._config.to_dict())
        try:
            defaults = _flat(type(self._config)().to_dict())
        except (TypeError, ValueError):  # Some have no defaults.
            defaults = {}
        others = {*PreTrainedConfig().to_dict(), *_WITH_THEIR_OWN_CANDIDATES}
        return [
            DeclaredField(name, value, defaults.get(name, value))
            for name, value in own.items()
            if value is not None and name not in others
        ]

    @contextmanager
    def altered(self, fields: Fields) -> Iterator[None]:
        if fields not in self._patches:
            self._patches[fields] = list(self._differences(fields))
        with ExitStack() as undo:
            for holder, name, value in self._patches[fields]:
                undo.enter_context(patch.dict(holder, {name: value}))
            yield

    def _differences(self, fields: Fields) -> Iterator[_Patch]:
        config = deepcopy(self._config)
        for name, value in fields:
            if name in (getattr(config, _ROPE, None) or ()):
                config.rope_parameters[name] = value
            setattr(config, name, value)
        yield from _changed(vars(self._config), vars(config), self._config, FieldValue | dict)
        before, after = self._as_declared, self._built(config)
        if _shapes(before[""]) != _shapes(after[""]):
            raise ValueError("the weights would not fit")
        for path, module in (real := dict(self._architecture.text_model.named_modules())).items():
            if path not in before or path not in after:
                continue
            if type(after[path]) is not type(before[path]):  # Such as another activation.
                parent, _, name = path.rpartition(".")
                yield real[parent]._modules, name, after[path]
            else:
                yield from _changed(vars(before[path]), vars(after[path]), module, FieldValue)
        for module in self._architecture.rotary_embeddings:
            declared, other = (type(module)(each)._buffers for each in (self._config, config))
            yield from ((module._buffers, n, b) for n, b in other.items() if not torch.equal(b, declared[n]))

    def _built(self, config: Any) -> dict[str, nn.Module]:
        with torch.device("meta"):
            return dict(type(self._architecture.text_model)(config).eval().named_modules())

    @cached_property
    def _as_declared(self) -> dict[str, nn.Module]:
        return self._built(deepcopy(self._config))


def _flat(config: dict[str, Any]) -> dict[str, FieldValue]:
    values = config | (config.get(_ROPE) or {})
    return {name: value for name, value in values.items() if isinstance(value, FieldValue)}


def _changed(before: dict[str, Any], after: dict[str, Any], holder: object, kinds: Any) -> Iterator[_Patch]:
    return (
        (vars(holder), n, value) for n, value in after.items() if isinstance(value, kinds) and value != before.get(n)
    )


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}
