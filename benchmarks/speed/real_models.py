"""Quick runs of larger models on llama-server."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measuring import GENCHECK, Figure, process_cost
from rig.ggufs import gguf_file
from rig.paths import GRANITE, SMOLLM3
from rig.servers import llama_server

FIRST_RELEASE = "84c4266"


def _quick_run(command: list[str], url: str, model: str, out: Path, *options: str) -> str:
    cost = process_cost(*command, "run", url, "--model", model, "--depth", "quick", *options, "--out", out)
    run = json.loads(out.read_text())
    own, outcome = cost.seconds - run["seconds"]["engine"], [run["verdict"], *(each["id"] for each in run["findings"])]
    return f"{own:.0f} s beyond waiting, {cost.seconds:.0f} s in all, {cost.gigabytes:.1f} GB ({', '.join(outcome)})"


def first_release_in(folder: Path) -> list[str]:
    """What goes before a command, so that it runs that release."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "src"], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return ["env", f"PYTHONPATH={folder / 'src'}"]


def granite(folder: Path) -> Iterator[Figure]:
    release = [*first_release_in(folder), *GENCHECK]
    for what, command in (
        ("A quick run of Granite 3.1 1B-A400M at Q8_0", GENCHECK),
        (f"… by release {FIRST_RELEASE}", release),
    ):
        with llama_server(gguf_file(model=GRANITE), "-c", "4096") as url:  # Anew, so that no prompt is cached.
            yield Figure(what, _quick_run(command, url, GRANITE, folder / "run.json"))


def smollm3(folder: Path) -> Iterator[Figure]:
    with llama_server(gguf_file("Q4_K_M", model=SMOLLM3), "-c", "4096") as url:
        measured = _quick_run(GENCHECK, url, SMOLLM3, folder / "run.json", "--max-memory", "8GB")
    yield Figure("A quick run of SmolLM3-3B at Q4_K_M, with `--max-memory 8GB`", measured)
