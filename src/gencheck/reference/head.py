"""The output layer on its own, so that it runs only where it is needed and on a few rows at a time."""

from typing import Any, Self

import torch

from gencheck.reference.loading import Loaded
from gencheck.reference.matmul import linear
from gencheck.reference.on_disk import OnDisk
from gencheck.reference.rounding import Rounding
from gencheck.reference.weights import pieces_of


class _Reached(Exception):
    pass


class Head:
    def __init__(self, loaded: Loaded) -> None:
        self._layer, self._config = loaded.architecture.head, loaded.architecture.config

    @classmethod
    def of(cls, loaded: Loaded) -> Self | None:
        layer = loaded.architecture.head
        return cls(loaded) if type(layer) is torch.nn.Linear and not layer.weight.is_meta else None

    def input_of(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        """Runs the model as far as this layer."""

        def stop(_: Any, args: tuple[Any, ...]) -> None:
            raise _Reached(args[0][0])

        with self._layer.register_forward_pre_hook(stop, prepend=True):
            try:
                model(**inputs)
            except _Reached as reached:
                return reached.args[0]
        raise NotImplementedError("the model does not call its output layer")

    def logits(self, rows: torch.Tensor, rounding: Rounding | None) -> torch.Tensor:
        """Always in float32: logits in 16 bits are so coarse that tokens tie."""
        rows, weight, bias = rows.float(), self._layer.weight, self._layer.bias
        if not rounding and not isinstance(weight, OnDisk) and weight.dtype == rows.dtype:
            logits = linear(rows, weight)
        else:
            rows = (
                rounding.operand(rows, self._layer, is_head=True) if rounding and not rounding.is_scaled_float else rows
            )
            logits = rows.new_empty(len(rows), weight.shape[0])
            for part in pieces_of(weight.shape):
                values = weight[part]
                logits[:, part] = linear(rows, rounding.weight(values, is_head=True) if rounding else values.float())
        if bias is not None:
            logits += bias
        logits = self._scaled(logits)
        return rounding.result(logits) if rounding else logits

    def vectors_of(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding(ids, self._layer.weight).float()

    def logits_of(self, rows: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        """For a few tokens in each row, without the bias. It can be differentiated."""
        return self._scaled(torch.einsum("rw,rkw->rk", rows.float(), vectors))

    def _scaled(self, logits: torch.Tensor) -> torch.Tensor:
        config = self._config
        if (scale := (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)) != 1:
            logits *= scale
        cap = getattr(config, "final_logit_softcapping", None)
        return torch.tanh(logits / cap) * cap if cap else logits
