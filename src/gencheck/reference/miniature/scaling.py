"""Random weights, scaled by the activations that they give, so that every part of the model shows in its logits."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gencheck.reference.architecture import Architecture, is_matrix
from gencheck.reference.blocks import Blocks, first_of, with_first

# Deviations. The residual stream is as small as a trained model's at its start, where a norm's epsilon shows.
_RESIDUAL, _ATTENTION_LOGITS, _LOGITS, _ALL_BLOCKS = 0.1, 2.0, 4.0, 1.5
_OF_A_GAIN, _OF_A_BIAS, _OF_OTHER_TOKENS = 0.2, 0.1, 0.25
# Means and deviations. A recurrent state then decays slowly, and an attention sink takes its share.
_OWN_VECTORS = {"recurrent": (-1.5, 0.5), "attention": (2.0, 1.0)}
_MASKED, _TOKENS = -1e4, 48


class _Softmaxes(TorchFunctionMode):
    """Notes the scores of every attention."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[torch.Tensor] = []

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), named: Any = None) -> Any:
        if getattr(function, "__name__", "") == "softmax" and args[0].ndim > 3:
            self.scores.append(args[0])
        return function(*args, **named or {})


def _deviation(values: torch.Tensor) -> float:
    return float(values.detach().float().square().mean().sqrt())


def _spread(scores: torch.Tensor) -> float:
    """Of the last token's, which sees the most."""
    last = scores.detach()[..., -1, :]
    seen = last.where(last > _MASKED, torch.nan)
    return _deviation((seen - seen.nanmean(-1, keepdim=True))[seen.isfinite()])


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


class Scaler:
    """It takes a model as transformers initialises it, with eager attention."""

    def __init__(self, architecture: Architecture, words: Sequence[int]) -> None:
        self._architecture, self._words = architecture, list(words)
        parts = Blocks(architecture).modules
        self._blocks: dict[nn.Module, str] = {module: part for (_, part), module in parts.items()}
        self._offsets: dict[torch.Tensor, float] = {}
        """Some norms store their gain less 1."""
        self._share = 0.0
        """The deviation of what one block adds to the residual stream."""
        self._made_by: dict[Any, nn.Module] = {}
        self._tokens = torch.tensor([self._words])[:, torch.randint(len(words), (_TOKENS,))]

    def run(self) -> None:
        architecture = self._architecture
        with torch.no_grad(), ExitStack() as hooks:
            for module in architecture.model.modules():
                self._draw(module)
            self._scale_the_embedding()
            for layer in architecture.layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._scale_a_layer, with_kwargs=True))
            self._logits()
            hooks.close()
            self._scale_the_logits()
            for values in architecture.model.state_dict().values():
                if values.is_floating_point():  # Both 16-bit types then hold them exactly.
                    values.copy_(values.bfloat16().half())

    def _logits(self) -> torch.Tensor:
        return self._architecture.model(input_ids=self._tokens, use_cache=False).logits[..., self._words]

    def _draw(self, module: nn.Module) -> None:
        saved = {name: each for name, each in module.state_dict(keep_vars=True).items() if "." not in name}
        for name, values in ((name, each) for name, each in saved.items() if each.is_floating_point()):
            if _is_norm(module) and name == "weight":
                self._offsets[values] = float(not values.any())
                values.normal_(1 - self._offsets[values], _OF_A_GAIN)
            elif own := _OWN_VECTORS.get(self._blocks.get(module, "")):
                values.normal_(*own)
            elif values.ndim > 1 and "bias" not in name:
                values.normal_(0, 1 / math.sqrt(values.shape[1:].numel() if values.ndim > 3 else values.shape[-1]))
            else:
                values += _OF_A_BIAS * torch.randn_like(values)

    def _multiply(self, module: nn.Module, factor: float | torch.Tensor) -> None:
        """Its output: by its last matrix and that one's bias, or by its gains."""
        own = list(module.named_parameters(recurse=False))
        last = max((n for n, (name, each) in enumerate(own) if is_matrix(each.shape) and "bias" not in name), default=0)
        for _, values in own[last:]:
            offset = self._offsets.get(values, 0.0)
            values.data = (values.data + offset) * factor - offset

    def _scale_the_embedding(self) -> None:
        architecture, inputs = self._architecture, list[torch.Tensor]()
        gains = torch.full((len(architecture.head.weight), 1), _OF_OTHER_TOKENS)
        gains[self._words] = 1  # Its text then tokenises back, which an engine without token ids needs.
        architecture.head.weight *= gains
        with architecture.layers[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0].clone())):
            self._logits()
        for module in (architecture.embedding, *architecture.outside_the_layers):
            if isinstance(module, nn.Embedding):
                self._multiply(module, _RESIDUAL / _deviation(inputs[0]))

    def _scale_a_layer(self, layer: nn.Module, args: Any, named: Any) -> None:
        weighted = [each for each in layer.modules() if 0 < len([*each.parameters(False)]) == len([*each.parameters()])]
        hidden, *others = args

        def output() -> torch.Tensor:
            return first_of(layer.forward(entrance.clone(), *others, **named))

        entrance = hidden.clone()
        with self._hooked([each for each in weighted if not _is_norm(each)], self._to_unit_size):
            output()
        with torch.enable_grad(), self._hooked(weighted, self._noted), _Softmaxes() as softmaxes:
            entrance = hidden.clone().requires_grad_().clone()
            last = self._nearest(output(), entrance)
        for scores in softmaxes.scores:
            if sources := [each for each in self._nearest(scores, entrance) if each]:
                for module in sources:
                    self._multiply(module, math.sqrt(_ATTENTION_LOGITS / _spread(scores)))
        self._made_by.clear()
        self._share = self._share or _deviation(hidden) * _ALL_BLOCKS / math.sqrt(len(self._architecture.layers))
        # A layer that ends in a norm has no residual stream to add to.
        for module in (each for each in reversed(weighted) if each in last and None in last):
            self._scale_a_share(module, output)

    def _scale_a_share(self, module: nn.Module, output: Callable[[], torch.Tensor]) -> None:
        """What it adds to the residual stream, after whatever multipliers the model has."""
        sizes = list[torch.Size]()

        def silenced(_: nn.Module, _args: Any, result: Any) -> Any:
            sizes.append(first_of(result).shape)
            return with_first(result, 0 * first_of(result))

        with module.register_forward_hook(silenced):
            without = output()
        if sizes[0][-1] == without.shape[-1] and (share := _deviation(output() - without)):
            self._multiply(module, self._share / share)

    def _to_unit_size(self, module: nn.Module, args: Any, named: Any, output: Any) -> Any:
        if isinstance(output, torch.Tensor) and (size := _deviation(output)):
            self._multiply(module, 1 / size)
            return output / size
        return output

    def _noted(self, module: nn.Module, _args: Any, _named: Any, output: Any) -> Any:
        self._made_by[(copy := first_of(output).clone()).grad_fn] = module
        return with_first(output, copy)

    def _nearest(self, values: torch.Tensor, entrance: torch.Tensor) -> set[nn.Module | None]:
        """The modules with weights from which the values come with no other between. None is the layer's input."""
        found, seen, nodes = set[nn.Module | None](), set[Any](), [values.grad_fn]
        while nodes:
            if (node := nodes.pop()) in self._made_by or node is entrance.grad_fn:
                found.add(self._made_by.get(node))
            elif node and node not in seen:
                seen.add(node)
                nodes += (following for following, _ in node.next_functions)
        return found

    @staticmethod
    @contextmanager
    def _hooked(modules: Sequence[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _scale_the_logits(self) -> None:
        architecture = self._architecture
        last = architecture.head
        if last.weight is architecture.embedding.weight:
            norms, called = [each for each in architecture.outside_the_layers if _is_norm(each)], list[nn.Module]()
            for norm in norms:  # With random signs, a tied output layer does not favour its own input.
                self._multiply(norm, torch.randn_like(norm.weight).sign())
            with self._hooked(norms, lambda norm, *_: called.append(norm)):
                self._logits()
            if not called:
                return
            last = called[-1]
        self._multiply(last, _LOGITS / float(self._logits().std(-1).mean()))
