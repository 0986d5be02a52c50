"""Writes a miniature's weights under the names that its released checkpoints have."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers.utils import logging as transformers_logging

from gencheck.records.errors import GencheckError
from gencheck.reference.architecture import Architecture
from gencheck.reference.loading import model_without_weights, new_model
from gencheck.reference.miniature.narrowing import Config, config_of
from gencheck.reference.miniature.scaling import Scaler

_MOST_PARAMETERS = 2e9


def write_weights(config: Config, words: Sequence[int], seed: int, folder: Path) -> None:
    if (count := model_without_weights(config_of(config)).parameters) > _MOST_PARAMETERS:
        raise GencheckError(f"The miniature would have {count / 1e9:.1f}B parameters; give a smaller --width.")
    transformers_logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory(dir=folder) as saved:
        torch.manual_seed(seed)
        model = new_model(config_of(config), attn_implementation="eager").eval()
        Scaler(Architecture(model), words).run()
        model.bfloat16().save_pretrained(saved)
        for file in Path(saved).glob("*.safetensors*"):  # Its config.json would have today's layout.
            file.rename(folder / file.name)
