"""The vision tower. Its output is kept, so that another prompt or reply with the same images costs only the text."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from gencheck.model.card import ModelCard
from gencheck.records.image import ProcessorInput
from gencheck.reference.loading import Loaded, source_weights
from gencheck.reference.rounding import Rounding

_KEPT_BYTES = 2**29
_METHOD = "get_image_features"


class _Kept(NamedTuple):
    output: Any
    size: int
    """Of its input, in pixel values."""
    bytes: int


class Tower:
    def __init__(self, card: ModelCard, loaded: Loaded) -> None:
        self._card, self._loaded, self._architecture = card, loaded, loaded.architecture
        self._kept: dict[tuple[object, ...], _Kept] = {}
        self.passes, self.has_been_shown = 0, False

    @contextmanager
    def showing(self, images: ProcessorInput | None, tokens: list[int]) -> Iterator[dict[str, Any]]:
        """Yields the further arguments for a forward pass over these tokens."""
        if not images:
            yield {}
            return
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
        keys = tuple(self._card.processor.image_key(url, images.change) for url in images.urls)
        rounding = Rounding(images.change.rounding) if images.change.rounding else None
        with (
            self._remembering(keys, self._card.processor.size_of(images)),
            rounding.applied_to(self._modules) if rounding else nullcontext(),
        ):
            yield inputs

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        """Where the text side is streamed or comes from --weights, their weights are read only now."""
        architecture, placement = self._architecture, self._loaded.placement
        named = {n: m for n, m in architecture.model.named_modules() if n not in architecture.text_modules}
        if self._loaded.is_text_only:
            weights = source_weights(self._card, architecture)
            for prefix, module in named.items():
                for own in (module._parameters, module._buffers):
                    for name in [name for name in own if weights.stored_names(f"{prefix}.{name}")]:
                        own[name] = weights.tensor(f"{prefix}.{name}").to(placement.device, own[name].dtype)
        return list(named.values())

    @contextmanager
    def _remembering(self, images: tuple[object, ...], size: int) -> Iterator[None]:
        """An outer module's method only calls the inner one's, which is the one that the forward pass uses."""
        owners = [module for module in self._modules if hasattr(module, _METHOD)][-1:]
        for owner in owners:
            setattr(owner, _METHOD, self._once(images, size, getattr(owner, _METHOD)))
        try:
            yield
        finally:
            for owner in owners:
                delattr(owner, _METHOD)

    def _once(self, images: tuple[object, ...], size: int, compute: Callable[..., Any]) -> Callable[..., Any]:
        def features(*arguments: Any, **keywords: Any) -> Any:
            if (kept := self._kept.pop(images, None) or self._joined(images, size)) is None:
                output, self.passes = compute(*arguments, **keywords), self.passes + 1
                if getattr(output, "pooler_output", None) is not None and output.last_hidden_state is not None:
                    output.last_hidden_state = output.last_hidden_state[:0].clone()  # It is large, and is not read.
                kept = _Kept(output, size, sum(leaf.nbytes for leaf in tree_leaves(output) if torch.is_tensor(leaf)))
            while self._kept and sum(each.bytes for each in self._kept.values()) > _KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            self._kept[images] = kept
            return copy(kept.output)

        return features

    def _joined(self, images: tuple[object, ...], size: int) -> _Kept | None:
        """From each image's own output, unless the processor treats them otherwise when there are several."""
        parts = [kept for image in images if (kept := self._kept.get((image,)))]
        if len(parts) < len(images) or sum(part.size for part in parts) != size:
            return None
        output = copy(parts[0].output)
        if not isinstance(output, Mapping) or set(output) - {"last_hidden_state"} != {"pooler_output"}:
            return None
        each = [part.output.pooler_output for part in parts]
        output.pooler_output = torch.cat(each) if torch.is_tensor(each[0]) else [row for rows in each for row in rows]  # type: ignore[attr-defined]
        return _Kept(output, size, sum(part.bytes for part in parts))
