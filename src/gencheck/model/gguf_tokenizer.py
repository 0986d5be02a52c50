"""The tokenizer that llama.cpp builds from a GGUF header."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from gencheck.model.gguf_file import GgufFile
from gencheck.records.errors import GencheckError, first_line

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "▁"

# llama.cpp's names for the ways to split text before merging.
_DIGITS_FIRST = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
_TAKES_WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral")
_DIGITS_IN_A_TOKEN = {
    **dict.fromkeys((*_TAKES_WHOLE_WORDS, "smaug-bpe", "dbrx"), 3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "stablelm2"), 1),
}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def tokenizer_of(file: GgufFile) -> Tokenizer:
    header = {key.removeprefix("tokenizer.ggml."): value for key, value in file.metadata.items()}
    try:
        if header["model"] in ("llama", "gemma4"):
            tokenizer = _sentencepiece(header)
        elif header["model"] == "gpt2" and header.get("pre", "gpt-2") in ("gpt-2", *_DIGITS_FIRST, *_DIGITS_IN_A_TOKEN):
            tokenizer = _byte_level(header, header.get("pre", "gpt-2"))
        else:
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(file.path.parent, gguf_file=file.path.name).backend_tokenizer
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
                for token, kind in zip(header["tokens"], header["token_type"], strict=True)
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
            ]
        )
        return tokenizer
    except Exception as error:
        raise GencheckError(
            f"Cannot build the tokenizer of {file.path} ({first_line(error)}); "
            "give the source model as --model and this file as --weights."
        ) from None


def _ids(header: dict[str, Any]) -> dict[str, int]:
    return {token: index for index, token in enumerate(header["tokens"])}


def _listed_merges(header: dict[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in header["merges"]]


def _byte_level(header: dict[str, Any], splitter: str) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(_ids(header), _listed_merges(header), ignore_merges=splitter in _TAKES_WHOLE_WORDS)
    )
    digits = _DIGITS_IN_A_TOKEN.get(splitter)
    steps: list[Any] = [pre_tokenizers.Split(Regex(_WORDS % digits), "isolated")] if digits else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if splitter in _DIGITS_FIRST else []
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not digits)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(header: dict[str, Any]) -> Tokenizer:
    ids, is_scored = _ids(header), header["model"] == "llama"
    merges = _merges_by_score(ids, header["scores"]) if is_scored else _listed_merges(header)
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(_SPACE)] if header.get("add_space_prefix", is_scored) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def _merges_by_score(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    best_first = sorted(ids, key=lambda token: -scores[ids[token]])
    halves = ((token[:cut], token[cut:]) for token in best_first for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in halves if left in ids and right in ids]
