"""The `SamplingParams` and `RequestOutput` of vLLM, whose shapes TensorRT-LLM has too."""

from __future__ import annotations

import math
from typing import Any


def sampling_params(kind: type, arguments: dict[str, Any]) -> Any:
    try:
        return kind(**arguments)
    except ValueError as error:  # Their servers answer this with HTTP 400.
        raise NotImplementedError(str(error)) from error


def reply_of(result: Any) -> dict[str, Any]:
    first, *others = result.outputs
    prompt, ids = list(result.prompt_token_ids), list(first.token_ids)
    return {
        "text": first.text,
        "token_ids": ids,
        "finish_reason": first.finish_reason,
        "prompt_ids": prompt,
        "prompt_tokens": len(prompt),
        "cached_tokens": getattr(result, "num_cached_tokens", getattr(result, "cached_tokens", None)),
        "completion_tokens": len(ids),
        "logprobs": [_logprob(step, token) for token, step in zip(ids, first.logprobs or [])] or None,
        "other_texts": [other.text for other in others] or None,
    }


def _logprob(step: dict[int, Any], token: int) -> dict[str, Any]:
    texts = {rival: getattr(entry, "decoded_token", None) or "" for rival, entry in step.items()}
    values = {rival: entry.logprob for rival, entry in step.items() if math.isfinite(entry.logprob)}
    best = [(texts[rival], values[rival]) for rival in sorted(values, key=lambda rival: -values[rival])]
    return {"text": texts[token], "logprob": values.get(token), "best": best}
