"""python -m benchmarks.large.one_run KEY URL [MODEL]: one run in a process of its own, and what it cost."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gencheck
import gencheck.reference  # As in a run, it comes before torch.
from benchmarks.kept import Outcome, source_commit
from benchmarks.scoreboard.results import Summary
from benchmarks.speed.measuring import fastest
from gencheck.model.hub_ranges import RemoteFile

OUTCOMES = Path(__file__).with_name("outcomes.jsonl")
_ROWS = 2000


class Cost(Outcome):
    run: Summary
    own_seconds: float
    bare_seconds: float = 0.0
    """For the weight multiplications of its passes alone, each at this machine's best rate for its type."""
    gigabytes: float = 0.0
    downloaded: float = 0.0
    """In megabytes."""


def measure(key: str, url: str, model: str | None = None) -> Cost:
    import torch
    from huggingface_hub import constants

    from gencheck.reference.head import Head
    from gencheck.reference.matmul import linear, rough_products
    from gencheck.reference.slopes import Backward
    from gencheck.reference.sweep import Lane

    totals = dict.fromkeys(("float32", "rough", "bytes"), 0.0)

    @contextmanager
    def counting(kind: type, method: str, total: str, amount: Any) -> Iterator[None]:
        def counted(*arguments: Any) -> Any:
            totals[total] += amount(*arguments)
            return plain(*arguments)

        plain = getattr(kind, method)
        with patch.object(kind, method, counted):
            yield

    def of_a_layer(lane: Lane) -> float:
        architecture = lane.reference.architecture
        outside = sum(each.numel() for each in {architecture.embedding.weight, architecture.head.weight})
        return 2 * len(lane.tokens) * (architecture.parameters_per_token - outside) / len(lane.order)

    with (
        counting(Lane, "through_a_layer", "float32", lambda lane: of_a_layer(lane) * (not lane.rounding)),
        counting(Lane, "through_a_layer", "rough", lambda lane: of_a_layer(lane) * bool(lane.rounding)),
        counting(Backward, "through", "rough", lambda backward, _: 2 * of_a_layer(backward._lane)),
        counting(Head, "logits", "float32", lambda head, rows, _: 2 * len(rows) * head._layer.weight.numel()),
        counting(RemoteFile, "read", "bytes", lambda _file, _start, size: size),
    ):
        run = gencheck.run(url, model, depth="quick")
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    cached = (file for file in Path(constants.HF_HUB_CACHE).rglob("*") if file.is_file() and not file.is_symlink())
    rows = torch.randn(_ROWS, _ROWS)
    seconds = totals["float32"] * fastest(lambda: linear(rows, rows), 5)
    with rough_products():
        seconds += totals["rough"] * fastest(lambda: linear(rows, rows), 5)
    return Cost(
        key=key,
        commit=source_commit(),
        run=Summary.of(run),
        own_seconds=run.seconds["total"] - run.seconds["engine"],
        bare_seconds=seconds / (2 * _ROWS**3),
        gigabytes=gigabytes,
        downloaded=(totals["bytes"] + sum(file.stat().st_size for file in cached)) / 1e6,
    )


if __name__ == "__main__":
    measure(*sys.argv[1:]).add_to(OUTCOMES)
