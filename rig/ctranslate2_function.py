"""CTranslate2 behind a function, for the `python:` target. It runs under the interpreter that has CTranslate2."""

from functools import cache

import ctranslate2
from tokenizers import Tokenizer


@cache
def _loaded(folder: str, compute_type: str, threads: int) -> tuple[ctranslate2.Generator, Tokenizer]:
    generator = ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=threads)
    return generator, Tokenizer.from_file(f"{folder}/tokenizer.json")


def generate(
    prompt_ids: list[int], max_tokens: int, temperature: float, *, folder: str, compute_type: str, threads: int
) -> list[int]:
    generator, tokenizer = _loaded(folder, compute_type, threads)
    sampling = {"sampling_topk": 0, "sampling_temperature": temperature} if temperature else {}
    prompt = [tokenizer.id_to_token(token) for token in prompt_ids]
    (result,) = generator.generate_batch([prompt], max_length=max_tokens, include_prompt_in_result=False, **sampling)
    return result.sequences_ids[0]
