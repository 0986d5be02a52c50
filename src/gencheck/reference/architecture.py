"""Where a model's parts are, found from the model itself. Loading, rounding, comparing and the causes all read it."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn

_RECURRENT_LAYERS = ("mamba", "linear_attention", "conv", "recurrent")


class Architecture:
    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config()
        self.embedding, self.head = model.get_input_embeddings(), model.get_output_embeddings()
        # In a multimodal wrapper, the outermost part that is built from the text config.
        self.text_model = next(
            (module for module in model.modules() if type(getattr(module, "config", None)) is type(self.config)), model
        )
        self.layers = list(_layers_of(self.text_model))
        self.has_eager_attention = self.config._attn_implementation == "eager"

    @cached_property
    def text_modules(self) -> dict[str, nn.Module]:
        """All that a text prompt passes through: no vision or audio tower."""
        wanted = {*self.text_model.modules(), self.embedding, self.head}
        return {name: module for name, module in self.model.named_modules() if module in wanted}

    @cached_property
    def outside_the_layers(self) -> list[nn.Module]:
        """Modules with parameters of their own, such as the last norm. Neither the embedding nor the output layer."""
        others = {self.embedding, self.head, *(module for layer in self.layers for module in layer.modules())}
        return [m for m in self.text_modules.values() if m not in others and any(True for _ in m.parameters(False))]

    def tensors(self) -> dict[str, torch.Tensor]:
        """The text side's parameters and saved buffers. A tied one is listed under each of its names."""
        saved = self.model.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in saved.items() if name.rpartition(".")[0] in self.text_modules}

    @cached_property
    def rotary_embeddings(self) -> list[nn.Module]:
        return [
            module
            for module in self.text_modules.values()
            if type(module).__name__.endswith("RotaryEmbedding")
            and getattr(getattr(module, "config", None), "rope_parameters", None)
        ]

    @cached_property
    def experts(self) -> list[nn.Module]:
        """Each holds all the experts of a layer, as stacks of matrices."""
        named = self.text_modules.items()
        return [
            module
            for name, module in named
            if name.endswith("experts") and any(is_stack(each.shape) for each in module.parameters(False))
        ]

    @property
    def is_recurrent(self) -> bool:
        """It has state-space, convolution or linear-attention layers, which read every earlier token of a pass."""
        kinds = getattr(self.config, "layer_types", None) or ()
        return getattr(self.model, "_is_stateful", False) or any(
            part in kind for kind in kinds for part in _RECURRENT_LAYERS
        )

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    @property
    def parameters_per_token(self) -> int:
        """A token passes through only some of the experts."""
        stacks = [each for module in self.experts for each in module.parameters() if is_stack(each.shape)]
        used = getattr(self.config, "num_experts_per_tok", None)
        idle = sum(stack.numel() * (1 - used / len(stack)) for stack in stacks) if isinstance(used, int) else 0
        return int(self.parameters - idle)


def is_matrix(shape: torch.Size) -> bool:
    """Or a stack of them."""
    return len(shape) > 1 and min(shape) > 1


def is_stack(shape: torch.Size) -> bool:
    """Of matrices, one for each expert. A convolution's weight has three dimensions too, but a middle one of 1."""
    return len(shape) > 2 and is_matrix(shape)


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """A bare matrix in a list, as Gemma 3n has beside its layers, is none."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList) and [*child.children()]:
            yield child
        else:
            yield from _layers_of(child)


def swap_while_running(unit: nn.Module, replace: Callable[[nn.Module, nn.Parameter], torch.Tensor]) -> list[Any]:
    """Gives a layer other parameters for each call, all at once, since some layers read their children's directly."""
    kept: list[tuple[nn.Module, dict[str, Any]]] = []

    def swap(*_: Any) -> None:
        for module in unit.modules():
            kept.append((module, own := {name: p for name, p in module._parameters.items() if p is not None}))
            module._parameters.update({name: replace(module, parameter) for name, parameter in own.items()})

    def restore(*_: Any) -> None:
        while kept:
            module, own = kept.pop()
            module._parameters.update(own)

    return [unit.register_forward_pre_hook(swap), unit.register_forward_hook(restore, prepend=True, always_call=True)]
