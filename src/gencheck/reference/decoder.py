"""The reference, decoding step by step with a KV cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gencheck.records.scores import Alteration
from gencheck.reference.replay import Reference

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Decoder:
    """Rows of equal length, so there is no padding."""

    def __init__(self, reference: Reference, alteration: Alteration = Alteration()) -> None:  # noqa: B008 - frozen
        self._reference, self._alteration = reference, alteration
        self._cache: dict[str, Any] = {}
        self._seen: torch.Tensor | None = None

    def next_logits(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """Feeds each row its new tokens."""
        reference = self._reference
        with reference.lock, torch.inference_mode(), reference.rotary.altered([(slice(None), self._alteration)]):
            new = torch.tensor(rows, device=reference.placement.device)
            self._seen = new if self._seen is None else torch.cat([self._seen, new], dim=1)
            rope = reference.card.rope
            if rope and rope.scaling == "longrope" and self._seen.shape[1] - 1 == rope.trained_length:
                self._cache = {}  # The long factors apply from here on, to the earlier tokens too.
            output = reference.model(input_ids=new if self._cache else self._seen, use_cache=True, **self._cache)
            name = next((name for name in _CACHE_NAMES if output.get(name) is not None), None)
            self._cache = {name: output[name]} if name else {}
            return output.logits[:, -1].float().cpu().numpy()
