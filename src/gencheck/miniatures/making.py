"""Makes a miniature's folder."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from gencheck.miniatures import released
from gencheck.miniatures.power import unseen_fields
from gencheck.miniatures.tokenizers import copy_small_files, for_the_tokenizer, words_of, write_a_borrowed_tokenizer
from gencheck.model.card import ModelCard, read_card
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.installed import has_torch, lacks
from gencheck.records.miniature import MARKER, Miniature, Recipe

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json")


def make_miniature(recipe: Recipe, folder: Path, listener: Listener) -> Miniature:
    """The folder appears only once the miniature is whole and has been checked."""
    if not has_torch():
        raise lacks("torch")
    released.require_a_source(recipe.source)
    folder = folder.expanduser().resolve()
    try:
        if folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
            raise GencheckError(f"{folder} is not empty; give another --out, or delete it first.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".gencheck-", dir=folder.parent) as scratch:
            (draft := Path(scratch, folder.name)).mkdir()
            made = _write(recipe, draft, listener)
            (draft / MARKER).write_text(made.model_dump_json(indent=2))
            shutil.copytree(draft, folder, copy_function=shutil.move, dirs_exist_ok=True)
    except OSError as error:
        raise GencheckError(f"Cannot write to {folder} ({error.strerror}); give another --out.") from None
    return made


def _write(recipe: Recipe, folder: Path, listener: Listener) -> Miniature:
    from gencheck.reference.miniature.narrowing import narrowed
    from gencheck.reference.miniature.writing import write_weights

    listener.stage(f"Reading {recipe.source}")
    try:
        config, has_own_tokenizer = _small_files(recipe, folder)
        listener.stage(f"Making a miniature of {recipe.source}")
        config = narrowed(config, recipe.width)
        words = words_of(_card_with(config, folder).vocabulary)
        write_weights(config, words, recipe.seed, folder)
        listener.stage("Checking that it would show a fault")
        unseen = unseen_fields(read_card(str(folder)), words)
    except (GencheckError, OSError):
        raise
    except Exception as error:
        problem = f"transformers cannot build {recipe.source} ({first_line(error.__cause__ or error, 140)})"
        is_a_type = released.is_a_model_type(recipe.source)  # Many have defaults that make no model.
        wanted = "released model of that type" if is_a_type else "causal language model that this release of it knows"
        raise GencheckError(f"{problem}; give a {wanted}.") from error
    return Miniature(recipe=recipe, has_own_tokenizer=has_own_tokenizer, unseen=unseen)


def _small_files(recipe: Recipe, folder: Path) -> tuple[dict[str, Any], bool]:
    """Gives the config, and whether the tokenizer is the model's own."""
    source = None if released.is_a_model_type(recipe.source) else read_card(recipe.source)
    config = source.config if source else released.config_for(recipe.source)
    keeps = bool(source and not recipe.tokenizer and any((source.folder / name).exists() for name in _TOKENIZERS))
    if source:
        copy_small_files(source.folder, folder, of_the_model=keeps, of_the_tokenizer=keeps)
    if keeps:
        return config, True
    if recipe.tokenizer:
        copy_small_files(read_card(recipe.tokenizer).folder, folder, of_the_model=False, of_the_tokenizer=True)
    else:
        write_a_borrowed_tokenizer(folder, is_sentencepiece=released.needs_sentencepiece(config["model_type"]))
    return for_the_tokenizer(config, _card_with(config, folder)), False


def _card_with(config: dict[str, Any], folder: Path) -> ModelCard:
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    return read_card(str(folder))
