"""The light install, in a fresh environment that can reach no model, and the baselines that it runs against."""

import os
import subprocess
import sys
import time
from pathlib import Path

from filelock import FileLock

import gencheck
from benchmarks.page import findings_in_words
from benchmarks.speed.measuring import GENCHECK
from gencheck.records.run import Run
from rig.paths import HOME, SMOLLM

_SOURCE = Path(__file__).parent.parent.parent / "light"


def baseline_of(model: str, seed: int) -> Path:
    """Recorded once, by the full install."""
    (folder := HOME / "gate" / str(seed)).mkdir(parents=True, exist_ok=True)
    with FileLock((file := folder / f"{Path(model).name}.baseline.json").with_suffix(".lock")):
        if not file.exists():
            subprocess.run([*GENCHECK, "record", "--model", model, "--seed", str(seed), "--out", file], check=True)
    return file


class Light:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed, self.home = folder, seed, folder / "light"
        self._environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._environment |= {"HF_HOME": str(folder / "no-models"), "HF_HUB_OFFLINE": "1"}
        for command in (
            [sys.executable, "-m", "venv", self.home],
            [self.home / "bin" / "pip", "install", "-q", _SOURCE],
        ):
            subprocess.run(command, env=self._environment, check=True, capture_output=True)
        self.seconds = 0.0
        """Of the latest command, from start to end."""

    def command(self, *arguments: object) -> None:
        started = time.monotonic()
        words = [str(word) for word in (self.home / "bin" / "gencheck", *arguments)]
        ended = subprocess.run(words, env=self._environment, capture_output=True, text=True)
        self.seconds = time.monotonic() - started
        if ended.returncode == 2:
            raise RuntimeError(ended.stderr)

    def gate(self, name: str, *arguments: object, model: str = SMOLLM, baseline: Path | None = None) -> Run:
        """Its run file and report are kept beside the baselines."""
        baseline, kept = baseline or baseline_of(model, self._seed), HOME / "gate" / str(self._seed) / name
        self.command("run", *arguments, "--baseline", baseline, "--out", f"{kept}.json", "--markdown", f"{kept}.md")
        return gencheck.load_run(f"{kept}.json")

    def report(self, name: str) -> str:
        return (HOME / "gate" / str(self._seed) / f"{name}.md").read_text()


def in_words(run: Run) -> str:
    return ", ".join(filter(None, [run.verdict, findings_in_words(run.findings)]))
