"""Token ids with the engine's logprob of each, as verl, TRL, slime and NeMo Gym save them."""

from collections.abc import Iterator
from itertools import compress, groupby
from typing import Any

from gencheck.readers.base import Unreadable
from gencheck.readers.openai_reply import token_logprob
from gencheck.readers.parts import Parts, is_list_of
from gencheck.records.exchange import TokenLogprob, numbered

_BY_ROW = ("prompt_ids", "token_ids", "logprobs", "mask", "prompt_mask", "attention_mask", "finish_reason")


def rollouts_in(parts: Parts) -> list[Parts] | None:
    """One for each turn of the model. None if the record has neither logprobs nor a mask, and is no batch of ids."""
    prompt = parts.get("prompt_ids", parts.get("prompt"))
    names = [name for name in ("token_ids", "text", "tokens") if _holds_ids(parts.get(name))]
    if not names or not (parts.keys() & {"logprobs", "mask"} or is_list_of(list, parts[names[0]])):
        return None
    ids, rest = (
        parts[names[0]],
        {name: value for name, value in parts.items() if name not in ("text", "tokens", "messages")},
    )
    if is_list_of(list, ids):
        columns = {name: each for name in _BY_ROW if isinstance(each := parts.get(name), list)} | {"token_ids": ids}
        columns |= {"prompt_ids": prompt} if is_list_of(list, prompt) else {}
        if len({len(column) for column in columns.values()}) > 1:
            raise Unreadable("its lists of prompts, replies and logprobs differ in length")
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return [turn for row in rows for turn in rollouts_in(rest | {"logprobs": None, "prompt": None} | row) or ()]
    if names == ["tokens"] and isinstance(length := parts.get("response_length"), int):  # They start with the prompt.
        prompt, ids = ids[: len(ids) - length], ids[len(ids) - length :]
    if not is_list_of(int, prompt):
        return [parts | {"token_ids": ids}] if all(parts.get("mask") or [1]) else _refuse_without_a_prompt()
    is_seen = parts.get("prompt_mask") or parts.get("attention_mask") or [1] * len(prompt)
    return list(_turns(rest | {"prompt": None}, list(compress(prompt, is_seen)), ids))


def _refuse_without_a_prompt() -> list[Parts]:
    raise Unreadable("it has a mask over its tokens, but not the ids of its prompt")


def _holds_ids(value: Any) -> bool:
    return is_list_of(int, value) or (is_list_of(list, value) and any(is_list_of(int, row) for row in value))


def _turns(parts: Parts, prompt: list[int], ids: list[int]) -> Iterator[Parts]:
    """What the mask leaves out is padding, or what a tool or a user wrote."""
    mask, logprobs, start = parts.get("mask") or [1] * len(ids), parts.get("logprobs"), 0
    if len(mask) != len(ids):
        raise Unreadable(f"its mask has {len(mask)} entries for {len(ids)} tokens")
    if logprobs and len(logprobs) == sum(map(bool, mask)) < len(ids):
        given = iter(logprobs)
        logprobs = [next(given) if is_written else None for is_written in mask]
    if logprobs and len(logprobs) != len(ids):
        raise Unreadable(f"it has {len(logprobs)} logprobs for {len(ids)} tokens")
    if not any(mask):
        raise Unreadable("its mask leaves no token")
    for is_written, run in groupby(mask, bool):
        own = slice(start, start := start + len(list(run)))
        ending = parts.get("finish_reason") if not any(mask[start:]) else None
        turn = {"prompt_ids": prompt + ids[: own.start], "token_ids": ids[own], "logprobs": logprobs and logprobs[own]}
        yield from [parts | turn | {"finish_reason": ending, "completion_tokens": None}] * is_written


def chosen_logprobs(values: Any, ids: list[int] | None) -> list[TokenLogprob] | None:
    if not (ids and isinstance(values, list) and values) or any(isinstance(value, dict | list) for value in values):
        return None
    if len(values) != len(ids):
        raise Unreadable(f"it has {len(values)} logprobs for {len(ids)} tokens")
    return [token_logprob(numbered(token), value) for token, value in zip(ids, values, strict=True)]
