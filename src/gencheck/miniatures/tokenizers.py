"""A miniature's tokenizer: its model's own, or a borrowed one."""

import io
import json
import re
import shutil
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from gencheck.model.card import ModelCard, read_card
from gencheck.model.vocabulary import Vocabulary
from gencheck.records.errors import GencheckError
from gencheck.records.miniature import MARKER

LENDER = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""It is not gated, and llama.cpp's converter knows its tokenizer."""

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*.tiktoken")
_OF_THE_WEIGHTS = re.compile(rf"config\.json|params\.json|.*\.index\.json|.*quant.*|adapter_config\.json|{MARKER}")
_OF_THE_MODEL = re.compile(r".*processor.*|generation_config\.json")
_WORD, _MOST_WORDS, _FEWEST_WORDS = re.compile("[Ġ▁][a-z]{3,}"), 2000, 20
_PIECES, _SPECIAL = 4096, {"pad": "<pad>", "eos": "<eos>", "bos": "<bos>", "unk": "<unk>"}


def copy_small_files(source: Path, folder: Path, *, of_the_model: bool, of_the_tokenizer: bool) -> None:
    for file in (file for pattern in _SMALL_FILES for file in source.glob(pattern)):
        is_wanted = of_the_model if _OF_THE_MODEL.fullmatch(file.name) else of_the_tokenizer
        if is_wanted and not _OF_THE_WEIGHTS.fullmatch(file.name):
            shutil.copyfile(file, folder / file.name)


def write_a_borrowed_tokenizer(folder: Path, *, is_sentencepiece: bool) -> None:
    """With no chat template, which would say nothing about the model."""
    lender = read_card(LENDER)
    if is_sentencepiece:
        settings = _write_sentencepiece(folder, lender.vocabulary)
    else:
        copy_small_files(lender.folder, folder, of_the_model=False, of_the_tokenizer=True)
        settings = {name: value for name, value in lender.tokenizer_config.items() if name != "chat_template"}
        settings |= {"add_bos_token": False, "model_max_length": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _write_sentencepiece(folder: Path, lender: Vocabulary) -> dict[str, Any]:
    """Of Gemma's kind, trained on the lender's first tokens."""
    import sentencepiece
    from transformers.tokenization_utils_base import generate_merges

    texts = [lender.decode([token]) for token in range(2 * _PIECES) if token not in lender.added]
    special: dict[str, Any] = {f"{name}_id": token for token, name in enumerate(_SPECIAL)}
    special |= {f"{name}_piece": piece for name, piece in _SPECIAL.items()}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in texts if text.isascii() and text.isprintable()),
        model_writer=(model := io.BytesIO()),
        **special,
        model_type="bpe",
        vocab_size=_PIECES,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = {trained.id_to_piece(token): token for token in range(_PIECES)}
    merges = generate_merges(ids, {piece: trained.get_score(token) for piece, token in ids.items()})
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in _SPECIAL.values()])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", ids["<bos>"])])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {f"{name}_token": piece for name, piece in _SPECIAL.items()}
    return named | {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, "add_prefix_space": False}


def for_the_tokenizer(config: dict[str, Any], card: ModelCard) -> dict[str, Any]:
    """The config with the vocabulary size and the token ids of another tokenizer."""
    vocabulary = card.vocabulary
    named = {f"{name}_token_id": vocabulary.id_of(card.token_named(f"{name}_token")) for name in ("bos", "eos", "pad")}
    spare = iter(sorted(vocabulary.special - set(named.values())))

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {inner: changed(inner, each) for inner, each in value.items()}
        if name.startswith("vocab_size"):
            return vocabulary.size
        is_an_id = name.endswith(("_token_id", "_token_index")) and value is not None
        return named[name] if name in named else next(spare, 0) if is_an_id else value

    return changed("", config) | named


def words_of(vocabulary: Vocabulary) -> list[int]:
    """The commonest tokens that are whole words, and that their text gives back."""
    names = ((token, vocabulary.tokenizer.id_to_token(token) or "") for token in range(vocabulary.size))
    found = [token for token, name in names if _WORD.fullmatch(name)][: 2 * _MOST_WORDS]
    words = [each for each in found if vocabulary.encode_continuation(vocabulary.decode([each])) == [each]]
    if len(words) < _FEWEST_WORDS:
        raise GencheckError("The tokenizer has too few whole words for a miniature; give another with --tokenizer.")
    return words[:_MOST_WORDS]
