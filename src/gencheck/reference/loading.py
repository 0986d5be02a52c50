"""From a model's card to a torch model."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import logging as transformers_logging

from gencheck.model.card import ModelCard
from gencheck.model.gguf_declarations import is_read_here, require_loadable
from gencheck.model.gguf_file import is_gguf, read_gguf
from gencheck.model.hub import adapter_weights, require_weights, weights_folder
from gencheck.model.hub_ranges import tensors_on_the_hub
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.installed import require_a_sound_reference
from gencheck.records.miniature import Recipe
from gencheck.reference.architecture import Architecture
from gencheck.reference.checkpoint import Checkpoint
from gencheck.reference.gguf_weights import GgufWeights
from gencheck.reference.lora import WithAdapter
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.placement import WORKING_BYTES, Placement, Size, choose_placement, free_memory
from gencheck.reference.stores import Store
from gencheck.reference.streaming import WeightLoader, names_in
from gencheck.reference.weights import Weights

_LARGEST_BUFFER = 2**28


class Storage(NamedTuple):
    """How an engine that serves these quantised weights rounds the activations that it multiplies them with."""

    activations: str
    blocks: Mapping[torch.nn.Module, int]
    """llama.cpp takes the size of their blocks from the weights' type. 0 where it does not round them."""


def _storage(weights: Weights, architecture: Architecture) -> Storage:
    if not isinstance(weights, GgufWeights):
        quantisation = getattr(weights, "quantisation", None)
        return Storage(quantisation.activations if quantisation else "bf16", {})
    blocks: dict[torch.nn.Module, int] = {}
    for name, found in names_in(weights, architecture).items():
        module = architecture.text_modules[name.rpartition(".")[0]]
        block = weights.file.tensors[weights.stored_names(found)[0]].block if found else 1
        blocks[module] = max(blocks.get(module, 0), block * (block > 1))
    return Storage("8", blocks)


@dataclass
class Loaded:
    architecture: Architecture
    placement: Placement
    storage: Storage
    rope_divisors: Any = None
    is_text_only: bool = False
    """The weights of a vision tower were not read."""


def load_model(card: ModelCard, options: ReferenceOptions, listener: Listener, neighbour: Neighbour) -> Loaded:
    transformers_logging.disable_progress_bar()
    try:
        return _load(card, options, listener, neighbour)
    except GencheckError:
        raise
    except (MemoryError, torch.OutOfMemoryError):
        raise GencheckError(f"{card.name} is too large for memory; set --max-memory, or --device cpu.") from None
    except Exception as error:
        raise _cannot_load(card, error) from None


def _cannot_load(card: ModelCard, error: Exception) -> GencheckError:
    step = "check its files, or upgrade transformers"
    if "trust_remote_code" in str(error):
        step = "pass --trust-remote-code if you trust it"
    elif card.gguf:
        step = "give the source model as --model and this file as --weights"
    return GencheckError(f"transformers cannot load {card.name} ({first_line(error, 140)}); {step}.")


def _auto_class(config: Any) -> Any:
    """A wrapper that has both is loaded whole, since its checkpoint has the wrapper's names."""
    is_wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_one_side = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and config.get_text_config() is config
    return AutoModelForImageTextToText if is_wrapper and not has_one_side else AutoModelForCausalLM


def new_model(config: Any, *, trust_remote_code: bool = False, **options: Any) -> Any:
    return _auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code, **options)


class _LargeTensorsOnMeta(torch.overrides.TorchFunctionMode):
    """`init_empty_weights` allocates each weight before it drops it, and a layer's experts can exceed all memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            unallocated = func(*args, **(kwargs or {}) | {"device": "meta"})
            if unallocated.numel() > _LARGEST_BUFFER:
                return unallocated
        return func(*args, **kwargs or {})


def model_without_weights(config: Any, *, trust_remote_code: bool = False) -> Architecture:
    with init_empty_weights(include_buffers=False), _LargeTensorsOnMeta():
        model = new_model(config, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return Architecture(model.eval())


def empty_model(card: ModelCard) -> Architecture:
    try:
        if not card.gguf:
            config = AutoConfig.from_pretrained(card.folder, trust_remote_code=card.trust_remote_code)
        elif is_read_here(card.gguf):
            config = AutoConfig.for_model(**{name: value for name, value in card.config.items() if value is not None})
        else:
            require_loadable(card.gguf)
            config = AutoConfig.from_pretrained(card.folder, gguf_file=card.gguf.path.name)
        vars(config).pop("quantization_config", None)  # The weights are dequantised as they are read.
        return model_without_weights(config, trust_remote_code=card.trust_remote_code)
    except GencheckError:
        raise
    except Exception as error:
        raise _cannot_load(card, error) from None


def source_weights(card: ModelCard, architecture: Architecture, *, is_sample: bool = False) -> Weights:
    """Those that are not on this machine are read from Hugging Face as they are needed."""
    if card.gguf:
        return GgufWeights(card.gguf, architecture)
    store = Store(tensors_on_the_hub(card.base_name), is_sample=is_sample) if card.lacks_weights else None
    weights = Checkpoint(card.folder, architecture, store)
    return WithAdapter(weights, adapter_weights(card.name), architecture) if card.is_adapter else weights


def placed(
    size: Size, options: ReferenceOptions, neighbour: Neighbour, card: ModelCard | None = None
) -> tuple[Placement, dict[str, float]]:
    """Also gives the free memory of each device."""
    free = free_memory(neighbour, size.parameters, options.device)
    try:
        return choose_placement(size, free, options), free
    except MemoryError as error:
        step = "raise --max-memory"
        if card and not card.gguf:
            step += f", or check the engine's port on a miniature: {Recipe(source=card.name).command('miniature')}"
        raise GencheckError(f"The model is too large for memory: {error}; {step}.") from None


def open_weights(name: str, architecture: Architecture) -> Weights:
    path = Path(name).expanduser()
    if is_gguf(name):
        return GgufWeights(read_gguf(path), architecture)
    require_weights(name)
    return Checkpoint(path, architecture)


def _load(card: ModelCard, options: ReferenceOptions, listener: Listener, neighbour: Neighbour) -> Loaded:
    require_a_sound_reference()
    architecture = empty_model(card)
    placement, free = placed(Size.of(architecture), options, neighbour, card)
    if not (options.weights or card.gguf):
        card = replace(card, folder=weights_folder(card.base_name, card.folder, listener))
    weights = open_weights(options.weights, architecture) if options.weights else source_weights(card, architecture)
    loader = WeightLoader(architecture, weights, placement)
    if isinstance(weights, Checkpoint):
        is_left_to_transformers = not (options.weights or weights.quantisation) and bool(
            loader.missing or not placement.streamed
        )
    else:
        is_left_to_transformers = bool(card.gguf and not options.weights and not is_read_here(card.gguf))
    if is_left_to_transformers:
        room = min(options.max_memory or float("inf"), free["cpu"])
        architecture = Architecture(_load_with_transformers(card, architecture, weights, placement, room))
        return Loaded(architecture, placement, _storage(weights, architecture))
    if loader.missing:
        step = f"check that it was made from {card.name}" if options.weights else "give a whole causal language model"
        raise GencheckError(f"{options.weights or card.name} lacks the tensor {loader.missing[0]}; {step}.")
    loader.load()
    divisors = GgufWeights(card.gguf, architecture).rope_divisors() if card.gguf else None
    return Loaded(architecture, placement, _storage(weights, architecture), divisors, is_text_only=True)


def _load_with_transformers(
    card: ModelCard, empty: Architecture, weights: Weights, placement: Placement, room: float
) -> Any:
    arguments: dict[str, Any] = {"gguf_file": weights.path.name} if card.gguf else {}
    offload = None
    if placement.streamed:  # Files that are not read here, such as pytorch_model.bin, are left to accelerate's offload.
        offload = tempfile.TemporaryDirectory(prefix="gencheck-offload-")
        limit = {"cpu": int((room - WORKING_BYTES) / 2)}
        arguments |= {"device_map": "auto", "max_memory": limit, "offload_folder": offload.name}
    elif placement.device != "cpu":
        arguments["device_map"] = placement.device
    model, report = _auto_class(empty.model.config).from_pretrained(
        card.folder if card.gguf else weights.path,
        dtype=placement.dtype,
        trust_remote_code=card.trust_remote_code,
        output_loading_info=True,
        **arguments,
    )
    # They would be random, and the engine would get the blame.
    if missing := sorted(empty.tensors().keys() & set(report["missing_keys"])):
        raise GencheckError(f"{card.name} lacks the tensor {missing[0]}; give a whole causal language model.")
    model.offload_folder = offload
    return model.eval()
