"""The usual samplers, in transformers' order: bias, penalties, temperature, top-k, top-p, min-p."""

from collections.abc import Sequence

import numpy as np

from gencheck.records.request import Settings

# Nats below the best token. Sorting the rest of a large vocabulary would be most of the work.
_NEVER_DRAWN = 25


def pick_token(
    logits: np.ndarray, settings: Settings, prompt: Sequence[int], output: Sequence[int], random: np.random.Generator
) -> int:
    logits = logits.astype(np.float64)
    for token, bias in (settings.logit_bias or {}).items():
        logits[token] += bias
    if penalty := settings.repetition_penalty:
        seen = np.unique([*prompt, *output])
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    written, counts = np.unique(np.array(output, dtype=int), return_counts=True)
    logits[written] -= (settings.presence_penalty or 0) + (settings.frequency_penalty or 0) * counts
    if settings.greedy:
        return int(logits.argmax())
    possible = np.flatnonzero(logits > logits.max() - _NEVER_DRAWN * (settings.temperature or 1.0))
    order = possible[np.argsort(-logits[possible])][: settings.top_k if settings.top_k and settings.top_k > 0 else None]
    weights = np.exp((logits[order] - logits[order[0]]) / (settings.temperature or 1.0))
    if settings.top_p is not None and settings.top_p < 1:
        weights = weights[: np.searchsorted(np.cumsum(weights), settings.top_p * weights.sum()) + 1]
    weights = weights[weights >= (settings.min_p or 0)]
    return int(order[random.choice(len(weights), p=weights / weights.sum())])
