"""Checkpoints that each format's own tool wrote (rig/write_quantised.py), and the logits that the tool gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from gencheck.model.card import read_card
from gencheck.model.quantisation import quantisation_in
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.reference.loading import load_model
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.rounding import E2M1, round_to_fp4
from rig.write_quantised import FOLDER, TOKENS, WRITERS


def logits_of(folder, **options):
    loaded = load_model(read_card(str(folder)), ReferenceOptions("cpu", **options), Listener(), Neighbour())
    with torch.no_grad():
        return loaded.architecture.model(TOKENS).logits[0].numpy()


def with_config(name, tmp_path, change):
    folder = Path(shutil.copytree(FOLDER / name, tmp_path / name))
    change(config := json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_the_logits_are_those_of_the_formats_own_tool(name, streamed):
    # Its library gives this one in bfloat16. Rounding to 8 bits alone would move the logits by 0.02.
    tolerance = 0.02 if name == "compressed-nvfp4" else 0.004
    expected = np.load(FOLDER / name / "logits.npy")
    np.testing.assert_allclose(logits_of(FOLDER / name, streamed=streamed), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "precision", "activations"),
    [
        ("awq", "4", "bf16"),
        ("gptq-8", "8", "bf16"),
        ("mlx-6", "6", "bf16"),
        ("compressed-w4a16_asym", "4", "bf16"),
        ("compressed-fp8_dynamic", "fp8", "fp8"),
        ("compressed-nvfp4", "fp4", "fp4"),
        ("modelopt-fp8", "fp8", "fp8"),
        ("modelopt-nvfp4", "fp4", "fp4"),
    ],
)
def test_the_precision_and_the_activations_are_read(name, precision, activations):
    quantisation = quantisation_in(FOLDER / name)
    assert (quantisation.precision, quantisation.activations) == (precision, activations)


def test_an_older_modelopt_checkpoint_declares_itself_in_a_file_of_its_own(tmp_path):
    folder = with_config("modelopt-nvfp4", tmp_path, lambda config: config.pop("quantization_config"))
    assert quantisation_in(folder).activations == "fp4"
    np.testing.assert_array_equal(logits_of(folder), logits_of(FOLDER / "modelopt-nvfp4"))


@pytest.mark.parametrize(
    ("name", "variant", "precision"),
    [
        ("awq", {"version": "gemv"}, "4"),
        ("gptq-3", {"checkpoint_format": "marlin"}, "3"),
        ("modelopt-fp8", {"quant_method": "compressed-tensors", "transform_config": {"R4": {}}}, "fp8"),
        ("mlx-4", {"quant_method": "hqq"}, "4"),
    ],
)
def test_a_variant_that_cannot_be_read_names_the_next_step(name, variant, precision, tmp_path):
    def change(config):
        config.pop("quantization", None)
        config["quantization_config"] |= variant

    with pytest.raises(GencheckError, match=f"it was made from as --model, with --precision {precision} "):
        logits_of(with_config(name, tmp_path, change))


def test_4_bit_activations_take_the_nearest_value_of_their_format():
    values = torch.cat([torch.rand(50, 15, generator=torch.manual_seed(0)) * 12 - 6, torch.full((50, 1), 6.0)], 1)
    levels = torch.tensor([*E2M1, *(-level for level in E2M1)])
    assert torch.equal(round_to_fp4(values, 6), levels[(values[..., None] - levels).abs().argmin(-1)])
