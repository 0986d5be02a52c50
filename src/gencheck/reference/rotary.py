"""Other rotary position embeddings than the model declares."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch

from gencheck.records.scores import ModelChange
from gencheck.reference.architecture import Architecture

Span = tuple[slice, ModelChange]


def _tensors(output: Any) -> tuple[Any, ...]:
    """Most models give cosines and sines; some give one complex tensor."""
    return output if isinstance(output, tuple) else (output,)


class Rotary:
    def __init__(self, architecture: Architecture, divisors: Any) -> None:
        self._divisors, self._modules = divisors, architecture.rotary_embeddings
        self._calls: list[tuple[Any, ...]] = []
        for module in self._modules:
            self._divide(module)

    def noting_calls(self) -> AbstractContextManager[None]:
        """For one pass. `can` then tries changes on these calls, without a pass over the weights."""
        return self._hooked(lambda *call: self._calls.append(call))

    def can(self, change: ModelChange) -> bool:
        try:
            with torch.inference_mode():
                return bool([self._substitute([(slice(None), change)], *call) for call in self._calls])
        except Exception:  # This architecture's rotary embedding does not take such a setting.
            return False

    @contextmanager
    def _hooked(self, hook: Callable[..., Any] | None) -> Iterator[None]:
        handles = [module.register_forward_hook(hook, with_kwargs=True) for module in self._modules if hook]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def altered(self, spans: Sequence[Span]) -> AbstractContextManager[None]:
        """Each span of the input gets its own change, so that several candidates share a pass."""
        changed = [(span, change.rotary_part) for span, change in spans if change.rotary_part != ModelChange()]
        return self._hooked(partial(self._substitute, changed) if changed else None)

    def _substitute(self, spans: Sequence[Span], module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        parts = [part.clone() for part in _tensors(output)]
        hidden, *rest = args
        named = dict(kwargs)
        positions = named.pop("position_ids") if "position_ids" in named else rest.pop(0)
        for change in {change for _, change in spans}:
            scaled = positions / change.rope_scale if change.rope_scale else positions
            others = self._rebuilt(module, change).to(hidden.device)(hidden, scaled, *rest, **named)
            for span in (span for span, wanted in spans if wanted == change):
                for part, other in zip(parts, _tensors(others), strict=True):
                    part[..., span, :] = other[..., span, :]
        return tuple(parts) if isinstance(output, tuple) else parts[0]

    def _rebuilt(self, module: Any, change: ModelChange) -> Any:
        config = copy.deepcopy(module.config)
        parameters = config.rope_parameters.get("full_attention") or config.rope_parameters
        if change.rope_base:
            parameters["rope_theta"] = change.rope_base
        if change.yarn_factor:
            trained = {"original_max_position_embeddings": config.max_position_embeddings}
            parameters.update(trained, rope_type="yarn", factor=max(1.0, change.yarn_factor))
        if change.rope_scaling == "none":
            parameters["rope_type"] = "default"
            return type(module)(config)
        if change.rope_scaling == "long":
            parameters["short_factor"] = parameters["long_factor"]
        return self._divide(type(module)(config))

    def _divide(self, module: Any) -> Any:
        if self._divisors is not None:
            module.inv_freq = torch.div(module.inv_freq, self._divisors.to(module.inv_freq.device))
        return module
