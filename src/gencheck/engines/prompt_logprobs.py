"""The logprobs of the last tokens of a prompt, from the servers that give them."""

from collections.abc import Sequence
from typing import Any

from gencheck.readers.openai_reply import token_logprob
from gencheck.records.exchange import TokenLogprob, numbered

LONGEST = 2048
"""In tokens. vLLM reserves no memory for prompt logprobs, and dies if they do not fit. So they go one at a time."""

Row = tuple[float, dict[int, float]]
"""The logprob of the token at a position, and those of the best tokens there."""


def vllm_request(model: str | None, ids: Sequence[int], rivals: int) -> tuple[str, dict[str, Any]]:
    body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": rivals}
    return "/v1/completions", body


def vllm_rows(answer: Any, last: Sequence[int]) -> list[Row]:
    entries = answer["choices"][0]["prompt_logprobs"][-len(last) :]
    tops = [{int(token): value["logprob"] for token, value in entry.items()} for entry in entries]
    return [(top[token], top) for token, top in zip(last, tops, strict=True)]


def sglang_request(ids: Sequence[int], count: int, rivals: int) -> tuple[str, dict[str, Any]]:
    body: dict[str, Any] = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
    body |= {"return_logprob": True, "logprob_start_len": max(0, len(ids) - count - 1), "top_logprobs_num": rivals}
    return "/generate", body


def sglang_rows(answer: Any, last: Sequence[int]) -> list[Row]:
    own, tops = (answer["meta_info"][name][-len(last) :] for name in ("input_token_logprobs", "input_top_logprobs"))
    rows = zip(own, tops, last, strict=True)
    return [(entry[0], {each[1]: each[0] for each in top} | {token: entry[0]}) for entry, top, token in rows]


def as_logprobs(rows: Sequence[Row], last: Sequence[int]) -> list[TokenLogprob]:
    return [
        token_logprob(numbered(token), own, {numbered(each): value for each, value in top.items()})
        for token, (own, top) in zip(last, rows, strict=True)
    ]
