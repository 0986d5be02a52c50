"""onnxruntime-genai."""

import json
from functools import cache
from pathlib import Path

import onnxruntime_genai as genai


@cache
def _loaded(folder: str, threads: int) -> tuple[genai.Model, dict[str, int]]:
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return genai.Model(config), json.loads(Path(folder, "genai_config.json").read_text())["model"]


def generate(
    prompt_ids: list[int], max_tokens: int, temperature: float, *, folder: str, threads: int, added: dict[str, object]
) -> list[int]:
    model, declared = _loaded(folder, threads)
    if len(prompt_ids) + max_tokens > declared["context_length"]:
        raise NotImplementedError("the request does not fit the context")
    sampling = {"do_sample": True, "temperature": temperature, "top_k": declared["vocab_size"]} if temperature else {}
    params = genai.GeneratorParams(model)
    params.set_search_options(max_length=len(prompt_ids) + max_tokens, **sampling, **added)
    generator = genai.Generator(model, params)
    generator.append_tokens(prompt_ids)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0)[len(prompt_ids) :].tolist()
