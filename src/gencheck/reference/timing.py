"""How long the reference will take: an estimate before it loads, and how far a pass is while it works."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gencheck.records.events import Listener
from gencheck.reference.architecture import Architecture
from gencheck.reference.blocks import first_of
from gencheck.reference.matmul import operations_a_second
from gencheck.reference.placement import Placement, Size

# A healthy quick run: the replay, its twin, and a backward pass that costs two.
_TOKENS_OF_A_PASS, _PASSES, _READS = 2000, 4, 5
_OPERATIONS_A_SECOND_ON_A_GPU = 1e13  # To time it would open a context.
_SECONDS_TO_READ_A_WEIGHT = 1.5e-9


def seconds_of_a_pass(size: Size, device: str) -> float:
    rate = operations_a_second() if device == "cpu" else _OPERATIONS_A_SECOND_ON_A_GPU
    return _TOKENS_OF_A_PASS * 2 * size.per_token / rate


def seconds_of_a_read(size: Size) -> float:
    return size.parameters * _SECONDS_TO_READ_A_WEIGHT


def seconds_of_a_quick_run(size: Size, placement: Placement) -> float:
    return _PASSES * seconds_of_a_pass(size, placement.device) + seconds_of_a_read(size) * (
        _READS if placement.streamed else 1
    )


@contextmanager
def counting_down(architecture: Architecture, total: int, listener: Listener) -> Iterator[None]:
    """Counts tokens as they pass each layer, since one sweep over a large model takes minutes."""
    done, started = 0, time.monotonic()

    def count(_layer: Any, _args: Any, output: Any) -> None:
        nonlocal done
        done += first_of(output).shape[-2]
        listener.progress(min(1.0, done / total), time.monotonic() - started)

    with ExitStack() as hooks:
        for layer in architecture.layers:
            hooks.enter_context(layer.register_forward_hook(count))
        yield
