"""The vision tower. Its output is kept, so that another prompt or reply with the same images costs only the text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cached_property
from typing import Any

import torch

from gencheck.model.card import ModelCard
from gencheck.records.events import Listener
from gencheck.records.image import ProcessorInput
from gencheck.reference.loading import Loaded, source_weights
from gencheck.reference.rounding import Rounding

_KEPT_OUTPUTS = 128
_METHOD = "get_image_features"


class Tower:
    def __init__(self, card: ModelCard, loaded: Loaded) -> None:
        self._card, self._loaded, self._architecture = card, loaded, loaded.architecture
        self._outputs: dict[object, Any] = {}
        self.passes = 0

    @contextmanager
    def showing(self, images: ProcessorInput, tokens: list[int]) -> Iterator[dict[str, Any]]:
        """Yields the further arguments for a forward pass over these tokens."""
        assert self._card.processor, "the prompt's tokens came from it"
        inputs, placement = dict(self._card.processor.inputs(images)), self._loaded.placement
        ids = inputs.pop("input_ids")[0].tolist()
        # Such as token types. A token that the processor did not see counts as its last one, which is text.
        first = {token: place for place, token in reversed(list(enumerate(ids)))}
        rows = [p if ids[p : p + 1] == [token] else first.get(token, -1) for p, token in enumerate(tokens)]
        for name, values in inputs.items():
            if isinstance(values, torch.Tensor):
                is_by_token = values.shape[:2] == (1, len(ids)) and "pixel" not in name
                dtype = placement.dtype if values.is_floating_point() else values.dtype
                inputs[name] = (values[:, rows] if is_by_token else values).to(placement.device, dtype)
        rounding = Rounding(images.change.rounding) if images.change.rounding else None
        with (
            self._remembering((images.urls, images.change)),
            rounding.applied_to(self._modules) if rounding else nullcontext(),
        ):
            yield inputs

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        """Where the text side is streamed or comes from --weights, their weights are read only now."""
        architecture, placement = self._architecture, self._loaded.placement
        named = {n: m for n, m in architecture.model.named_modules() if n not in architecture.text_modules}
        if self._loaded.is_text_only:
            weights = source_weights(self._card, architecture, Listener())
            for prefix, module in named.items():
                for own in (module._parameters, module._buffers):
                    for name in [name for name in own if weights.stored_names(f"{prefix}.{name}")]:
                        own[name] = weights.tensor(f"{prefix}.{name}").to(placement.device, own[name].dtype)
        return list(named.values())

    @contextmanager
    def _remembering(self, key: object) -> Iterator[None]:
        """An outer module's method only calls the inner one's, which is the one that the forward pass uses."""
        owners = [module for module in self._modules if hasattr(module, _METHOD)][-1:]
        for owner in owners:
            setattr(owner, _METHOD, self._once(key, getattr(owner, _METHOD)))
        try:
            yield
        finally:
            for owner in owners:
                delattr(owner, _METHOD)

    def _once(self, key: object, compute: Callable[..., Any]) -> Callable[..., Any]:
        def features(*arguments: Any, **keywords: Any) -> Any:
            if (output := self._outputs.pop(key, None)) is None:
                output, self.passes = compute(*arguments, **keywords), self.passes + 1
                if hasattr(output, "pooler_output") and output.pooler_output is not None:
                    output.last_hidden_state = output.last_hidden_state[:0].clone()  # It is large, and is not read.
            self._outputs = dict(list(self._outputs.items())[-_KEPT_OUTPUTS:]) | {key: output}
            return copy(output)

        return features
