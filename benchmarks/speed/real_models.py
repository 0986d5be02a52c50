"""Quick runs of larger models on llama-server."""

import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measuring import GENCHECK, Figure, process_cost
from rig.ggufs import gguf_file
from rig.paths import GRANITE, SMOLLM3
from rig.servers import llama_server


def _quick_run(url: str, model: str, out: Path, *options: str) -> str:
    cost = process_cost(*GENCHECK, "run", url, "--model", model, "--depth", "quick", *options, "--out", out)
    run = json.loads(out.read_text())
    own, outcome = cost.seconds - run["seconds"]["engine"], [run["verdict"], *(each["id"] for each in run["findings"])]
    return f"{own:.0f} s beyond waiting, {cost.seconds:.0f} s in all, {cost.gigabytes:.1f} GB ({', '.join(outcome)})"


def granite(folder: Path) -> Iterator[Figure]:
    with llama_server(gguf_file(model=GRANITE), "-c", "4096") as url:
        measured = _quick_run(url, GRANITE, folder / "run.json")
    yield Figure("A quick run of Granite 3.1 1B-A400M at Q8_0", measured)


def smollm3(folder: Path) -> Iterator[Figure]:
    with llama_server(gguf_file("Q4_K_M", model=SMOLLM3), "-c", "4096") as url:
        measured = _quick_run(url, SMOLLM3, folder / "run.json", "--max-memory", "8GB")
    yield Figure("A quick run of SmolLM3-3B at Q4_K_M, with `--max-memory 8GB`", measured)
