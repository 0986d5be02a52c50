"""Confirms a difference with transformers and the engine alone: python -m rig.confirm_port URL FOLDER [JSON].

It prints how far the engine's logprobs lie from the model's, as its config declares it and with the changes in JSON.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import httpx2
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_WORDS = "the river ran past a small house where two old friends would talk about their long day in town".split()  # noqa: SIM905
_LENGTHS, _TOKENS, _RIVALS = (5, 11, 17, 40, 90), 4, 10
Logprobs = dict[int | str, float]
"""Of the likeliest tokens at one position, by id or else by text."""


class Distances(NamedTuple):
    """The median deviation in logits, at the first token of a reply and at the later ones."""

    prefill: float
    decoding: float


def _engines_logprobs(url: str, ids: list[int], text: str) -> list[Logprobs]:
    def post(path: str, **body: object) -> httpx2.Response:
        return httpx2.post(url + path, json=body, timeout=600, trust_env=False)

    def by(key: str, rows: list[Any]) -> list[Logprobs]:
        return [{each[key]: each["logprob"] for each in row["top_logprobs"]} for row in rows]

    if (answer := post("/completion", prompt=ids, n_predict=_TOKENS, n_probs=_RIVALS, temperature=0)).is_success:
        return by("id", answer.json()["completion_probabilities"])  # llama-server
    options = {"num_predict": _TOKENS, "temperature": 0, "repeat_penalty": 1}
    ollama = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": _RIVALS, "options": options}
    if (answer := post("/api/generate", model="miniature", prompt=text, **ollama)).is_success:
        return by("token", answer.json()["logprobs"])
    greedy = {"max_tokens": _TOKENS, "temperature": 0}
    if httpx2.get(url + "/version", trust_env=False).is_success:  # vLLM
        answer = post("/v1/completions", prompt=ids, logprobs=_RIVALS, return_tokens_as_token_ids=True, **greedy)
        rows = answer.json()["choices"][0]["logprobs"]["top_logprobs"]
        return [{int(name.partition(":")[2]): value for name, value in row.items()} for row in rows]
    answer = post("/v1/completions", prompt=text, logprobs=True, top_logprobs=_RIVALS, **greedy)  # mlx-lm
    if rows := answer.json()["choices"][0]["logprobs"].get("content"):
        return by("id", rows)
    answer = post("/v1/completions", prompt=text, logprobs=_RIVALS, **greedy)  # Its older releases give pairs.
    return list(map(dict, answer.json()["choices"][0]["logprobs"]["top_logprobs"]))


def _loaded(folder: str, changes: dict[str, object]) -> tuple[Any, Any]:
    config = AutoConfig.for_model(**json.loads(Path(folder, "config.json").read_text()) | changes)
    model = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    return AutoTokenizer.from_pretrained(folder), model


def _prompt(length: int) -> str:
    return " ".join(_WORDS[(7 * n + n // 9) % len(_WORDS)] for n in range(length))


def shortfall(url: str, folder: str, changes: dict[str, object], lengths: Sequence[int] = _LENGTHS) -> float:
    """For an Ollama with no logprobs: by how many logits its greedy tokens miss the model's best, on average."""
    (tokenizer, model), found = _loaded(folder, changes), []
    options = {"num_predict": 8 * _TOKENS, "temperature": 0, "repeat_penalty": 1}
    for text in map(_prompt, lengths):
        body = {"model": "miniature", "prompt": text, "raw": True, "stream": False, "options": options}
        reply = httpx2.post(url + "/api/generate", json=body, timeout=600, trust_env=False).json()["response"]
        start, ids = len(tokenizer(text).input_ids), torch.tensor(tokenizer(text + reply).input_ids)
        with torch.no_grad():
            logits = model(ids[None], use_cache=False).logits[0, start - 1 : -1]
        found += (logits.amax(-1) - logits.gather(-1, ids[start:, None])[:, 0]).tolist()
    return fmean(found)


def distances(
    url: str,
    folder: str,
    changes: dict[str, object],
    edit: Callable[[Any], object] = id,
    lengths: Sequence[int] = _LENGTHS,
) -> Distances:
    """`edit` may change the loaded model."""
    tokenizer, model = _loaded(folder, changes)
    edit(model)
    found: tuple[list[float], list[float]] = [], []
    for length in lengths:
        ids = tokenizer(text := _prompt(length)).input_ids
        for position, row in enumerate(_engines_logprobs(url, ids, text)):
            with torch.no_grad():
                logits = model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits[0, -1]
            start = len(tokenizer.decode(ids[-1:]))
            by_text = {tokenizer.decode([ids[-1], n])[start:]: n for n in logits.topk(3000)[1].tolist()}
            theirs = {n: value for name, value in row.items() if isinstance(n := by_text.get(name, name), int)}
            found[position > 0].append(float(torch.tensor([value - logits[n] for n, value in theirs.items()]).std()))
            ids = [*ids, max(theirs, key=theirs.__getitem__)]
    return Distances(*map(median, found))


if __name__ == "__main__":
    url, folder, *changed = sys.argv[1:]
    for changes in ({}, *map(json.loads, changed)):
        print("prefill {:.4f}, decoding {:.4f}".format(*distances(url, folder, changes)), json.dumps(changes))
