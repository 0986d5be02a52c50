"""CTranslate2."""

from functools import cache

import ctranslate2
from tokenizers import Tokenizer


@cache
def _loaded(folder: str, threads: int) -> tuple[ctranslate2.Generator, Tokenizer]:
    return ctranslate2.Generator(folder, intra_threads=threads), Tokenizer.from_file(f"{folder}/tokenizer.json")


def generate(
    prompt_ids: list[int], max_tokens: int, temperature: float, *, folder: str, threads: int, added: dict[str, float]
) -> list[int]:
    generator, tokenizer = _loaded(folder, threads)
    settings = added | ({"sampling_topk": 0, "sampling_temperature": temperature} if temperature else {})
    settings["min_length"] = min(max_tokens, settings.get("min_length", 0))  # It refuses a longer one.
    prompt = [tokenizer.id_to_token(token) for token in prompt_ids]
    (result,) = generator.generate_batch([prompt], max_length=max_tokens, include_prompt_in_result=False, **settings)
    return result.sequences_ids[0]
