"""Run under vLLM's interpreter: writes the tokenizer of gpt-oss or of a Mistral, from the libraries that hold them.

Usage: own_tokenizers.py MODEL_TYPE FOLDER TEMPLATE
"""

import shutil
import sys
from pathlib import Path

import mistral_common
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.mistral import convert_tekken_tokenizer

_ORDINARY_TOKENS, _ALL_TOKENS = 199_998, 200_019
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K_SPLIT = "|".join(
    (
        _WORD % f"{_UPPER}*{_LOWER}+",
        _WORD % f"{_UPPER}+{_LOWER}*",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)


def _of_gpt_oss(_: Path) -> PreTrainedTokenizerFast:
    harmony = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    pieces = [bytes(harmony._inner.decode_bytes([token])) for token in range(_ALL_TOKENS)]
    converter = TikTokenConverter("", _O200K_SPLIT, False, [piece.decode() for piece in pieces[_ORDINARY_TOKENS:]])
    converter.load_tiktoken_bpe = lambda _: {piece: token for token, piece in enumerate(pieces[:_ORDINARY_TOKENS])}
    named = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    return PreTrainedTokenizerFast(tokenizer_object=converter.converted(), **named)


def _of_mistral(folder: Path) -> PreTrainedTokenizerFast:
    file = shutil.copy(Path(mistral_common.__file__).with_name("data") / "tekken_240911.json", folder / "tekken.json")
    tokenizer = convert_tekken_tokenizer(str(file))
    tokenizer.add_bos_token = True  # As in Mistral's own repositories.
    return tokenizer


if __name__ == "__main__":
    kind, folder, template = sys.argv[1:]
    tokenizer = {"gpt_oss": _of_gpt_oss, "mistral": _of_mistral}[kind](Path(folder))
    tokenizer.chat_template = Path(template).read_text()
    tokenizer.save_pretrained(folder)
