"""Confirms a difference with transformers and the engine alone: python -m rig.confirm_port URL FOLDER [JSON].

It prints how far the engine's logprobs lie from the model's, as its config declares it and with the changes in JSON.
"""

import json
import sys
from pathlib import Path
from statistics import median

import httpx2
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

_WORDS = "the river ran past a small house where two old friends would talk about their long day in town".split()  # noqa: SIM905
_LENGTHS = (5, 11, 17, 40, 90)


def _engines_logprobs(url: str, ids: list[int], text: str) -> dict[int | str, float]:
    """Of the next token, by id or else by text."""

    def post(path: str, **body: object) -> httpx2.Response:
        return httpx2.post(url + path, json=body, timeout=600, trust_env=False)

    if (answer := post("/completion", prompt=ids, n_predict=1, n_probs=10, temperature=0)).is_success:  # llama-server
        return {each["id"]: each["logprob"] for each in answer.json()["completion_probabilities"][0]["top_logprobs"]}
    ollama = {"raw": True, "stream": False, "logprobs": True, "top_logprobs": 10, "options": {"num_predict": 1}}
    if (answer := post("/api/generate", model="miniature", prompt=text, **ollama)).is_success:
        return {each["token"]: each["logprob"] for each in answer.json()["logprobs"][0]["top_logprobs"]}
    vllm = post(
        "/v1/completions", prompt=ids, max_tokens=1, temperature=0, logprobs=10, return_tokens_as_token_ids=True
    )
    best = vllm.json()["choices"][0]["logprobs"]["top_logprobs"][0]
    return {int(name.partition(":")[2]): value for name, value in best.items()}


def distance(url: str, folder: str, changes: dict[str, object], lengths: tuple[int, ...] = _LENGTHS) -> float:
    """The median over some prompts of the deviation, in logits."""
    tokenizer, settings = AutoTokenizer.from_pretrained(folder), json.loads(Path(folder, "config.json").read_text())
    config = AutoConfig.for_model(**settings | changes)
    model, found = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32), []
    for length in lengths:
        ids = tokenizer(text := " ".join(_WORDS[(7 * n + n // 9) % len(_WORDS)] for n in range(length))).input_ids
        with torch.no_grad():
            logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        by_text = {
            tokenizer.decode([*ids[-1:], n])[len(tokenizer.decode(ids[-1:])) :]: n
            for n in logits.topk(3000)[1].tolist()
        }
        theirs = {by_text.get(name, name): value for name, value in _engines_logprobs(url, ids, text).items()}
        found.append(float(torch.tensor([v - logits[n] for n, v in theirs.items() if isinstance(n, int)]).std()))
    return median(found)


if __name__ == "__main__":
    url, folder, *changed = sys.argv[1:]
    for changes in ({}, *map(json.loads, changed)):
        print(f"{distance(url, folder, changes):.3f}", json.dumps(changes))
