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
    name = next((name for name in ("token_ids", "text", "tokens") if _holds(int, parts.get(name))), "")
    has_logprobs = _holds(float, parts.get("logprobs"))
    if not name or not (has_logprobs or "mask" in parts or is_list_of(list, parts[name])):
        return None
    prompt: Any = parts.get("prompt_ids", parts.get("prompt"))
    ids, rest = parts[name], {part: value for part, value in parts.items() if part not in ("text", "tokens")}
    rest |= {} if has_logprobs else {"logprobs": None}
    if is_list_of(list, ids):
        columns = {part: each for part in _BY_ROW if isinstance(each := rest.get(part), list)} | {"token_ids": ids}
        columns |= {"prompt_ids": prompt} if is_list_of(list, prompt) else {}
        if len({len(column) for column in columns.values()}) > 1:
            raise Unreadable("its lists of prompts, replies and logprobs differ in length")
        rows = (
            rest | {"prompt": None} | dict(zip(columns, row, strict=True))
            for row in zip(*columns.values(), strict=True)
        )
        return [turn for row in rows for turn in rollouts_in(row) or [row]]
    if name == "tokens" and isinstance(length := parts.get("response_length"), int):  # They start with the prompt.
        prompt, ids = ids[: len(ids) - length], ids[len(ids) - length :]
    if is_list_of(int, prompt):
        is_seen = parts.get("prompt_mask") or parts.get("attention_mask") or [1] * len(prompt)
        rest |= {"prompt_ids": list(compress(prompt, is_seen)), "messages": None}
    if all(parts.get("mask") or ()):
        return [rest | {"token_ids": ids} | ({"text": text} if isinstance(text := parts.get("text"), str) else {})]
    if not is_list_of(int, prompt):
        raise Unreadable("it has a mask over its tokens, but not the ids of its prompt")
    return list(_turns(rest | {"prompt": None}, rest["prompt_ids"], ids))


def _holds(kind: type, value: Any) -> bool:
    """In a list, or in a list of lists."""
    rows = value if is_list_of(list, value) else [value]
    return any(isinstance(row, list) and any(type(each) is kind for each in row) for row in rows)


def _turns(parts: Parts, prompt: list[int], ids: list[int]) -> Iterator[Parts]:
    """What the mask leaves out is padding, or what a tool or a user wrote."""
    mask, logprobs, start = parts["mask"], parts.get("logprobs"), 0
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
