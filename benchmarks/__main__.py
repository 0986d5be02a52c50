"""Prints the table of docs/benchmarks.md: python -m benchmarks [NAME]..."""

import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from benchmarks import processes
from benchmarks.measuring import Figure

# Whole processes come first, while this one is still small.
WHOLE = ("start_up", "large_log", "live_run", "four_bit_run", "audit_against_generation", "scaling", "large_models")
IN_PROCESS = ("replay", "diagnosis")


def figures(name: str) -> Iterator[Figure]:
    if name in IN_PROCESS:
        yield from getattr(import_module("benchmarks.replay_speed"), name)()
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from getattr(processes, name)(Path(folder))


print("| What | Measured | Target |\n|---|---|---|")
for name in sys.argv[1:] or (*WHOLE, *IN_PROCESS):
    for figure in figures(name):
        print(f"| {' | '.join(figure)} |", flush=True)
