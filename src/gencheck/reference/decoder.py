"""The reference, decoding step by step with a KV cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gencheck.records.scores import ModelChange
from gencheck.reference.matmul import tf32
from gencheck.reference.replay import Reference

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_PADDING = -1


class Decoder:
    """Rows may start at different lengths only if the model can be packed, since it then obeys position ids."""

    def __init__(self, reference: Reference, model_change: ModelChange = ModelChange()) -> None:  # noqa: B008 - frozen
        self._reference, self._model_change = reference, model_change
        self._cache: dict[str, Any] = {}
        self._seen: torch.Tensor | None = None
        takes_it = "logits_to_keep" in inspect.signature(reference.model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if takes_it else {}

    def next_logits(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """Feeds each row its new tokens."""
        reference, width = self._reference, max(map(len, rows))
        altered = reference.rotary.altered([(slice(None), self._model_change)])
        with reference.lock, torch.inference_mode(), tf32(on=False), altered:
            padded = [[_PADDING] * (width - len(row)) + list(row) for row in rows]
            new = torch.tensor(padded, device=reference.placement.device)
            self._seen = new if self._seen is None else torch.cat([self._seen, new], dim=1)
            rope = reference.card.rope
            if rope and rope.scaling == "longrope" and self._seen.shape[1] - 1 == rope.trained_length:
                self._cache = {}  # The long factors apply from here on, to the earlier tokens too.
            inputs = _inputs(self._seen, width if self._cache else self._seen.shape[1])
            output = reference.model(**inputs, use_cache=True, **self._cache, **self._last_only)
            name = next((name for name in _CACHE_NAMES if output.get(name) is not None), None)
            self._cache = {name: output[name]} if name else {}
            return output.logits[:, -1].float().cpu().numpy()


def _inputs(seen: torch.Tensor, count: int) -> dict[str, torch.Tensor]:
    inputs, is_real = {"input_ids": seen[:, -count:].clamp(min=0)}, seen != _PADDING
    if is_real.all():
        return inputs
    positions = (is_real.cumsum(dim=1) - 1).clamp(min=0)
    return inputs | {"attention_mask": is_real.long(), "position_ids": positions[:, -count:]}
