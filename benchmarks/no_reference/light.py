"""Runs one command of the light install as a whole process, with an empty cache of models."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.kept import Outcome, source_commit
from benchmarks.scoreboard.results import Summary
from gencheck import load_run
from rig.paths import python_of, require

_SOURCE = Path(__file__).parent.parent.parent / "src"


class Measured(Outcome):
    run: Summary
    culprit: list[str] | None = None
    own_seconds: float
    """Of the whole process, less its waiting for the engine."""
    engine_seconds: float
    megabytes: float


def command(*words: object, is_offline: bool = True) -> tuple[float, float]:
    """Its seconds and its peak memory. An engine that is a library needs its own models."""
    require(python := python_of("light"))
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(_SOURCE)} | ({"HF_HUB_CACHE": cache} if is_offline else {})
        started, quiet = time.monotonic(), subprocess.DEVNULL
        # A child that was forked from this process would count its memory too.
        timed = ["/usr/bin/time", "--format=%M", f"--output={cache}/peak", python, "-m", "gencheck", *map(str, words)]
        subprocess.run(timed, env=environment, stdout=quiet, stderr=quiet)
        return time.monotonic() - started, int(Path(cache, "peak").read_text().split()[-1]) / 1000


def measured(key: str, file: Path, *words: object, is_offline: bool = True) -> Measured:
    seconds, megabytes = command(*words, "--out", file, is_offline=is_offline)
    waited = (run := load_run(file)).seconds.get("engine", 0)
    return Measured(
        key=key,
        commit=source_commit(),
        run=Summary.of(run),
        culprit=run.culprit,
        own_seconds=round(seconds - waited, 1),
        engine_seconds=waited,
        megabytes=round(megabytes),
    )
