"""From a model's card to a torch model."""

import tempfile
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from gencheck.model.card import ModelCard
from gencheck.model.gguf_declarations import OWN_ARCHITECTURES
from gencheck.model.hub import weights_folder
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.reference.options import ReferenceOptions
from gencheck.reference.placement import WORKING_BYTES, Placement, choose_placement, free_memory
from gencheck.reference.streaming import SLICE_PARAMETERS, WeightLoader
from gencheck.reference.weights import GgufWeights, SafetensorsWeights, Weights, open_weights


@dataclass
class Loaded:
    model: Any
    placement: Placement
    parameters: int
    loader: WeightLoader | None = None
    """Set while the weights are streamed."""
    rope_divisors: Any = None


def load_model(card: ModelCard, options: ReferenceOptions, listener: Listener) -> Loaded:
    transformers_logging.disable_progress_bar()
    try:
        return _load(card, options, listener)
    except GencheckError:
        raise
    except (MemoryError, torch.OutOfMemoryError):
        raise GencheckError(f"{card.name} is too large for memory; set --max-memory, or --device cpu.") from None
    except Exception as error:
        remote = "trust_remote_code" in str(error)
        step = "pass --trust-remote-code if you trust it" if remote else "check its files, or upgrade transformers"
        raise GencheckError(f"transformers cannot load {card.name} ({first_line(error, 140)}); {step}.") from None


def empty_model(card: ModelCard) -> Any:
    if not card.gguf:
        config = AutoConfig.from_pretrained(card.folder, trust_remote_code=card.trust_remote_code)
    elif _is_read_here(card):
        config = AutoConfig.for_model(**{name: value for name, value in card.config.items() if value is not None})
    else:
        config = AutoConfig.from_pretrained(card.folder, gguf_file=card.gguf.path.name)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=card.trust_remote_code)
    model.tie_weights()
    return model.eval()


def source_weights(card: ModelCard, listener: Listener) -> Weights:
    return GgufWeights(card.gguf) if card.gguf else SafetensorsWeights(weights_folder(card.name, card.folder, listener))


def _is_read_here(card: ModelCard) -> bool:
    return bool(card.gguf and card.gguf.architecture in OWN_ARCHITECTURES and not card.gguf.setting("expert_count"))


def _load(card: ModelCard, options: ReferenceOptions, listener: Listener) -> Loaded:
    model = empty_model(card)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    sliced = (model.get_input_embeddings(), model.get_output_embeddings())
    sizes = (sum(p.numel() for p in m.parameters(recurse=False)) for m in model.modules() if m not in sliced)
    largest = max(*sizes, min(parameters, SLICE_PARAMETERS))
    placement = choose_placement(parameters, largest, free_memory(), options.device, options.dtype, options.max_memory)
    weights = open_weights(options.weights) if options.weights else source_weights(card, listener)
    loader = WeightLoader(model, weights, placement)
    if options.weights and loader.missing:
        if weights.path.is_dir():  # transformers joins the experts that a checkpoint stores one by one.
            return Loaded(_load_with_transformers(card, weights, placement, options), placement, parameters)
        raise GencheckError(f"{options.weights} lacks {loader.missing[0]}; check that it was made from {card.name}.")
    readable = not loader.missing and not card.declared("quantization_config")
    if not options.weights and not (readable and (_is_read_here(card) or placement.streamed)):
        return Loaded(_load_with_transformers(card, weights, placement, options), placement, parameters)
    if placement.streamed:
        loader.stream()
    else:
        loader.fill()
    divisors = GgufWeights(card.gguf).rope_divisors() if card.gguf else None
    return Loaded(model, placement, parameters, loader if placement.streamed else None, divisors)


def _load_with_transformers(card: ModelCard, weights: Weights, placement: Placement, options: ReferenceOptions) -> Any:
    arguments: dict[str, Any] = {"gguf_file": weights.path.name} if weights.path.is_file() else {}
    if options.weights:
        arguments["config"] = empty_model(card).config
    offload = None
    if placement.streamed:  # Checkpoints that need converting as they load are left to accelerate's offload.
        offload = tempfile.TemporaryDirectory(prefix="gencheck-offload-")
        room = min(options.max_memory or float("inf"), free_memory()["cpu"]) - WORKING_BYTES
        arguments |= {"device_map": "auto", "max_memory": {"cpu": int(room / 2)}, "offload_folder": offload.name}
    elif placement.device != "cpu":
        arguments["device_map"] = placement.device
    model, report = AutoModelForCausalLM.from_pretrained(
        card.folder if weights.path.is_file() else weights.path,
        dtype=placement.dtype,
        trust_remote_code=card.trust_remote_code,
        output_loading_info=True,
        **arguments,
    )
    if missing := sorted(report["missing_keys"]):  # They would be random, and the engine would get the blame.
        raise GencheckError(
            f"{options.weights or card.name} lacks the tensor {missing[0]}; give a whole causal language model."
        )
    model.offload_folder = offload
    return model.eval()
