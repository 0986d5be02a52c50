"""Saves real engines' replies for the tests to judge again: python -m rig.save_runs NAME[:SEED[:DEPTH]]..."""

import gzip
import sys
from pathlib import Path

import gencheck
from rig.ggufs import gguf_file
from rig.known_setups import SETUPS
from rig.paths import HOME, SAVED_RUNS
from rig.setups import Setup


def save(name: str, run: gencheck.Run) -> None:
    for exchange in run.exchanges:
        exchange.tokens = None
    content = run.model_dump_json(exclude_none=True).replace(f"{HOME}/", "")
    (SAVED_RUNS / f"{name}.{run.seed}.{run.depth}.json.gz").write_bytes(gzip.compress(content.encode(), mtime=0))


def judge_again(file: Path, setup: Setup) -> gencheck.Run:
    """With the engine's own weights, if the saved run had them."""
    has_weights = any(
        check.name == "weights" for check in gencheck.Run.model_validate_json(gzip.decompress(file.read_bytes())).checks
    )
    weights = str(gguf_file(setup.weights, model=setup.model)) if has_weights else None
    return gencheck.audit(file, model=setup.model, weights=weights)


def collect(name: str, seed: str = "0", depth: str = "quick") -> None:
    setup = SETUPS[name]
    with setup.start() as target:
        save(name, run := gencheck.run(target, setup.model, seed=int(seed), depth=depth, **setup.options()))
    print(name, run.verdict, [(found.id, found.params) for found in run.findings if found.severity != "info"])


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        collect(*argument.split(":"))
