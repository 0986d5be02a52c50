"""Other rotary position embeddings than the model declares."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gencheck.records.scores import ModelChange

Span = tuple[slice, ModelChange]


def _tensors(output: Any) -> tuple[Any, ...]:
    """Most models give cosines and sines; some give one complex tensor."""
    return output if isinstance(output, tuple) else (output,)


class Rotary:
    def __init__(self, model: Any, divisors: Any) -> None:
        self._divisors = divisors
        self._modules = [
            module
            for module in model.modules()
            if type(module).__name__.endswith("RotaryEmbedding")
            and getattr(getattr(module, "config", None), "rope_parameters", None)
        ]
        for module in self._modules:
            self._divide(module)

    @property
    def can_be_altered(self) -> bool:
        return bool(self._modules)

    @contextmanager
    def altered(self, spans: Sequence[Span]) -> Iterator[None]:
        """Each span of the input gets its own change, so that several candidates share a pass."""
        changed = [(span, change.rotary_part) for span, change in spans if change.rotary_part != ModelChange()]

        def substitute(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            parts = [part.clone() for part in _tensors(output)]
            hidden, *rest = args
            named = dict(kwargs)
            positions = named.pop("position_ids") if "position_ids" in named else rest.pop(0)
            for change in {change for _, change in changed}:
                scaled = positions / change.rope_scale if change.rope_scale else positions
                others = self._rebuilt(module, change).to(hidden.device)(hidden, scaled, *rest, **named)
                for span in (span for span, wanted in changed if wanted == change):
                    for part, other in zip(parts, _tensors(others), strict=True):
                        part[:, span] = other[:, span]
            return tuple(parts) if isinstance(output, tuple) else parts[0]

        hooks = [module.register_forward_hook(substitute, with_kwargs=True) for module in self._modules if changed]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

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
