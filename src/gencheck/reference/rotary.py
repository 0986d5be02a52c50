"""Other rotary position embeddings than the model declares."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from gencheck.records.scores import ModelChange, RopeChange
from gencheck.reference.architecture import Architecture

Span = tuple[slice, ModelChange]
_Changes = tuple[RopeChange, ...]


def tensors_of(embeddings: Any) -> tuple[Any, ...]:
    """Most models give cosines and sines; some give one complex tensor."""
    return embeddings if isinstance(embeddings, tuple) else (embeddings,)


def _by_layer_type(config: Any) -> dict[str | None, dict[str, Any]]:
    nested = {name: each for name, each in config.rope_parameters.items() if isinstance(each, dict)}
    return nested or {None: config.rope_parameters}


def _layer_type(args: Any, named: dict[str, Any]) -> str | None:
    return next((value for value in (*args, *named.values()) if isinstance(value, str)), None)


class Rotary:
    def __init__(self, architecture: Architecture, divisors: Any) -> None:
        self._divisors, self._modules = divisors, architecture.rotary_embeddings
        self._calls: dict[object, tuple[Any, ...]] = {}
        for module in self._modules:
            self._divide(module)

    @property
    def declared(self) -> dict[str | None, dict[str, Any]]:
        """For each type of layer that has parameters of its own, or else for None."""
        if not self._modules:
            return {}
        module, declared = self._modules[0], {}
        for kind, parameters in _by_layer_type(module.config).items():
            if kind in (None, *(getattr(module.config, "layer_types", None) or ())) and parameters.get("rope_theta"):
                magnitude = getattr(module, f"{kind}_attention_scaling" if kind else "attention_scaling", 1.0)
                scaling = parameters.get("rope_type", "default") if self._divisors is None else "llama3"
                declared[kind] = parameters | {"attention_factor": float(magnitude), "rope_type": scaling}
        return declared

    def noting_calls(self) -> AbstractContextManager[None]:
        """For one pass. `can` then tries changes on these calls, without a pass over the weights."""
        return self._hooked(lambda *call: self._calls.update({(call[0], _layer_type(*call[1:3])): call}))

    def can(self, changes: _Changes) -> bool:
        try:
            with torch.no_grad():
                return bool([self._substitute([(slice(None), changes)], *call) for call in self._calls.values()])
        except Exception:  # This architecture's rotary embedding does not take such a setting.
            return False

    @contextmanager
    def _hooked(self, hook: Callable[..., Any] | None) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._modules if hook else ():
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def altered(self, spans: Sequence[Span], further: _Changes = ()) -> AbstractContextManager[None]:
        """Each span of the input gets its own change, so that several candidates share a pack."""
        changed = [(span, change.rope + further) for span, change in spans if change.rope + further]
        return self._hooked(partial(self._substitute, changed) if changed else None)

    def _substitute(
        self, spans: Sequence[tuple[slice, _Changes]], module: Any, args: Any, kwargs: dict[str, Any], output: Any
    ) -> Any:
        parts = [part.clone() for part in tensors_of(output)]
        hidden, *rest = args
        named = dict(kwargs)
        positions = named.pop("position_ids") if "position_ids" in named else rest.pop(0)
        layer_type = _layer_type(args, kwargs)
        for changes in {changes for _, changes in spans}:
            values: dict[str, Any] = {c.name: c.value for c in changes if c.layer_type in (None, layer_type)}
            scale, magnitude = values.pop("scale", None), values.pop("magnitude", 1)
            rebuilt = self._rebuilt(module, layer_type, values).to(hidden.device)
            others = tensors_of(rebuilt(hidden, positions / scale if scale else positions, *rest, **named))
            for span in (span for span, wanted in spans if wanted == changes):
                for part, other in zip(parts, others, strict=True):
                    part[..., span, :] = magnitude * other[..., span, :]
        return tuple(parts) if isinstance(output, tuple) else parts[0]

    def _rebuilt(self, module: Any, layer_type: str | None, values: dict[str, Any]) -> Any:
        config = copy.deepcopy(module.config)
        by_type = _by_layer_type(config)
        parameters = by_type.get(layer_type) or by_type[None]
        if factor := values.pop("yarn", None):
            trained = {"original_max_position_embeddings": config.max_position_embeddings}
            parameters.update(trained, rope_type="yarn", factor=max(1.0, factor))
        if values.pop("long", None):
            parameters["short_factor"] = parameters["long_factor"]
        parameters.update(values)
        return type(module)(config) if "rope_type" in values else self._divide(type(module)(config))

    def _divide(self, module: Any) -> Any:
        if self._divisors is not None:
            module.inv_freq = torch.div(module.inv_freq, self._divisors.to(module.inv_freq.device))
        return module
