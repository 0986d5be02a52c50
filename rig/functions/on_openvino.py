"""OpenVINO GenAI."""

import secrets
from functools import cache

import numpy as np
import openvino
import openvino_genai


@cache
def _loaded(folder: str, threads: int) -> openvino_genai.LLMPipeline:
    return openvino_genai.LLMPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads)


def generate(
    prompt_ids: list[int], max_tokens: int, temperature: float, *, folder: str, threads: int, added: dict[str, object]
) -> list[int]:
    # Its seed is 0 unless one is given.
    sampling = {"do_sample": True, "temperature": temperature, "rng_seed": secrets.randbits(31)} if temperature else {}
    prompt = openvino.Tensor(np.array([prompt_ids], np.int64))
    return _loaded(folder, threads).generate(prompt, max_new_tokens=max_tokens, **sampling, **added).tokens[0]
