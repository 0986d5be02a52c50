"""How long the reference will take: a guess before it loads, and the time left while it works."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gencheck.records.events import Listener, duration
from gencheck.reference.architecture import Architecture
from gencheck.reference.blocks import first_of
from gencheck.reference.placement import Placement

# A modest machine's rates, and the tokens that a healthy quick run replays, simulations and the search included.
_OPERATIONS_A_SECOND_ON_A_CPU, _OPERATIONS_A_SECOND_ON_A_GPU = 8e10, 1e13
_TOKENS_OF_A_QUICK_RUN = 8000
_WORTH_ANNOUNCING_SECONDS = 30


def announce(architecture: Architecture, placement: Placement, listener: Listener) -> None:
    rate = _OPERATIONS_A_SECOND_ON_A_CPU if placement.device == "cpu" else _OPERATIONS_A_SECOND_ON_A_GPU
    seconds = _TOKENS_OF_A_QUICK_RUN * 2 * architecture.parameters_per_token / rate
    if seconds > _WORTH_ANNOUNCING_SECONDS or placement.streamed:
        listener.note(
            f"The reference has {architecture.parameters / 1e9:.1f}B parameters ({placement}) and takes about "
            f"{placement.bytes_needed / 1e9:.1f} GB of memory. Judging a quick run takes about {duration(seconds)}."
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
