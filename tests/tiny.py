"""Small random models made by transformers, with the start of SmolLM2's vocabulary."""

import contextlib
import json
import re
import shutil
from functools import cache

from gencheck.model.card import read_card
from gencheck.records.events import Listener
from gencheck.records.scores import ModelChange, RopeChange
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import load_reference
from gencheck.server.faults import parse_faults
from rig.paths import SMOLLM, model_folder

SHAPE = {
    "vocab_size": 4096,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "tie_word_embeddings": False,
    "initializer_range": 0.25,
}


@cache
def _tokenizer(size):
    tokenizer = json.loads(((source := model_folder(SMOLLM)) / "tokenizer.json").read_text())
    model = tokenizer["model"]
    model["vocab"] = {piece: token for piece, token in model["vocab"].items() if token < size}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair).replace(" ", "") in model["vocab"]]
    return source, tokenizer


def make_model(folder, model_type="llama", rope=None, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0, **(rope or {})}}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | rope | changes))
    return save_model(model, folder)


def save_model(model, folder):
    """Its output layer is sharpened, and favours whole English words, so that it has opinions and writes text."""
    import torch

    _, tokenizer = _tokenizer(size := model.config.get_text_config().vocab_size)
    words = [
        token
        for piece, token in tokenizer["model"]["vocab"].items()
        if 1000 <= token < 4000 and re.fullmatch("Ġ[A-Za-z]+", piece)
    ]
    with torch.no_grad():
        head = model.get_output_embeddings().weight
        kept = head[words[:400]] * 5
        head.zero_()
        head[words[:400]] = kept
    model.save_pretrained(folder)
    return save_tokenizer(folder, size)


def save_tokenizer(folder, size):
    source, tokenizer = _tokenizer(size)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    return str(folder)


def reference_of(model, **options):
    return load_reference(read_card(str(model)), ReferenceOptions(**options), Listener())


@contextlib.contextmanager
def built_in(reference, *faults):
    from gencheck.server.app import serving_in_background
    from tests.tiny_decoder import generator_of

    with serving_in_background(generator_of(reference, parse_faults(faults))) as url:
        yield url


def with_rope(layer_type=None, **values):
    return ModelChange(tuple(RopeChange(name, value, layer_type) for name, value in values.items()))


def problems(run):
    return [finding.id for finding in run.findings if finding.severity != "info"]
