"""A healthy quick run of SmolLM2, by this code and by the first release, in turn on one server."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.measuring import Figure
from benchmarks.speed.real_models import FIRST_RELEASE, first_release_in
from rig.ggufs import gguf_file
from rig.paths import SMOLLM
from rig.servers import llama_server

_SEEDS = (11, 12, 13)
# As in the scoreboard, the time is without importing torch and transformers.
_RUN = """
import json, sys, time
import gencheck, gencheck.reference.replay, transformers.models.llama.modeling_llama
started = time.monotonic()
run = gencheck.run(sys.argv[1], sys.argv[2], depth="quick", seed=int(sys.argv[3]))
tokens = sum(exchange.reply.completion_tokens for exchange in run.exchanges)
print(json.dumps([time.monotonic() - started, tokens, run.verdict]))
"""


def against_release(folder: Path) -> Iterator[Figure]:
    prefixes = {"A healthy quick run at Q8_0": [], f"… by release {FIRST_RELEASE}": first_release_in(folder)}
    results: dict[str, list[tuple[float, int, str]]] = {what: [] for what in prefixes}
    with llama_server(gguf_file(), "-c", "2048", "-np", "1", "--cache-ram", "0") as url:  # No prompt stays cached.
        for seed in _SEEDS:
            for what, prefix in prefixes.items():
                command = [*prefix, sys.executable, "-c", _RUN, url, SMOLLM, str(seed)]
                results[what].append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    for what, runs in results.items():
        seconds, tokens, verdicts = zip(*runs, strict=True)
        measured = f"{statistics.median(seconds):.1f} s, {statistics.median(tokens):,} engine tokens"
        yield Figure(what, f"{measured} ({', '.join(sorted(set(verdicts)))})")
