"""python -m benchmarks.speed [NAME]...: with no name it runs all, and writes their table."""

import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from benchmarks.page import table, write_section
from benchmarks.speed import processes
from benchmarks.speed.measuring import Figure

# Whole processes come first, while this one is still small.
WHOLE = ("start_up", "large_log", "live_run", "four_bit_run", "audit_against_generation", "scaling", "large_models")
IN_PROCESS = ("replay",)


def figures(name: str) -> Iterator[Figure]:
    if name in IN_PROCESS:
        yield from getattr(import_module("benchmarks.speed.replay_speed"), name)()
        return
    with tempfile.TemporaryDirectory() as folder:
        yield from getattr(processes, name)(Path(folder))


measured = []
for name in sys.argv[1:] or (*WHOLE, *IN_PROCESS):
    for figure in figures(name):
        measured.append(figure)
        print(" | ".join(figure), flush=True)
if not sys.argv[1:]:
    write_section("speed", table(("What", "Measured"), measured))
