"""Small random models made by transformers, with SmolLM2's tokenizer."""

import contextlib
import shutil

from gencheck.model.card import read_card
from gencheck.records.events import Listener
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import load_reference
from gencheck.server.faults import parse_faults
from rig.paths import SMOLLM, model_folder

SHAPE = {
    "vocab_size": 49152,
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


def make_model(folder, model_type="llama", rope=None, **changes):
    """Its output layer is sharpened, and favours whole English words, so that it has opinions and writes text."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0, **(rope or {})}}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | rope | changes))
    vocabulary = read_card(SMOLLM).vocabulary
    words = [
        token for token in range(1000, 4000) if (piece := vocabulary.piece(token))[:1] == b" " and piece[1:].isalpha()
    ]
    with torch.no_grad():
        head = model.get_output_embeddings().weight
        kept = head[words[:400]] * 5
        head.zero_()
        head[words[:400]] = kept
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder(SMOLLM) / name, folder / name)
    return str(folder)


def reference_of(model, **options):
    return load_reference(read_card(str(model)), ReferenceOptions(**options), Listener())


@contextlib.contextmanager
def built_in(reference, *faults):
    from gencheck.server.app import serving_in_background
    from gencheck.server.generator import Generator

    with serving_in_background(Generator(reference, parse_faults(faults))) as url:
        yield url


def problems(run):
    return [finding.id for finding in run.findings if finding.severity != "info"]
