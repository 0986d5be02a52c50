"""python -m benchmarks.large.one_run FILE URL [MODEL]: one run in a process of its own, and what it cost."""

import resource
import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gencheck
from benchmarks.scoreboard.results import Summary
from benchmarks.speed.measuring import fastest
from gencheck.model.hub_ranges import RemoteFile
from gencheck.records.base import Record

_ROWS = 2000


class Cost(Record):
    run: Summary
    own_seconds: float
    bare_seconds: float = 0.0
    """For the weight multiplications of its passes alone, at this machine's best rate."""
    gigabytes: float = 0.0
    downloaded: float = 0.0
    """In megabytes."""


def measure(url: str, model: str | None) -> Cost:
    import torch
    from huggingface_hub import constants

    from gencheck.reference.head import Head
    from gencheck.reference.matmul import linear
    from gencheck.reference.slopes import Backward
    from gencheck.reference.sweep import Lane

    totals = {"operations": 0.0, "bytes": 0.0}

    def counting(kind: type, method: str, total: str, amount: Any) -> Any:
        def counted(*arguments: Any) -> Any:
            totals[total] += amount(*arguments)
            return plain(*arguments)

        plain = getattr(kind, method)
        return patch.object(kind, method, counted)

    def of_a_layer(lane: Lane) -> float:
        architecture = lane.reference.architecture
        outside = sum(each.numel() for each in {architecture.embedding.weight, architecture.head.weight})
        return 2 * len(lane.tokens) * (architecture.parameters_per_token - outside) / len(lane.order)

    with (
        counting(Lane, "through_a_layer", "operations", of_a_layer),
        counting(Backward, "through", "operations", lambda backward, _: 2 * of_a_layer(backward._lane)),
        counting(Head, "logits", "operations", lambda head, rows, _: 2 * len(rows) * head._layer.weight.numel()),
        counting(RemoteFile, "read", "bytes", lambda _file, _start, size: size),
    ):
        run = gencheck.run(url, model, depth="quick")
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    cached = (file for file in Path(constants.HF_HUB_CACHE).rglob("*") if file.is_file() and not file.is_symlink())
    rows = torch.randn(_ROWS, _ROWS)
    return Cost(
        run=Summary.of(run),
        own_seconds=run.seconds["total"] - run.seconds["engine"],
        bare_seconds=totals["operations"] / (2 * _ROWS**3) * fastest(lambda: linear(rows, rows), 5),
        gigabytes=gigabytes,
        downloaded=(totals["bytes"] + sum(file.stat().st_size for file in cached)) / 1e6,
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(measure(sys.argv[2], (*sys.argv[3:], None)[0]).model_dump_json())
