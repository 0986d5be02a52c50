"""Saves real engines' replies for the tests to judge again: python -m rig.save_runs NAME[:SEED[:DEPTH]]..."""

import gzip
import sys

import gencheck
from rig.known_setups import SETUPS
from rig.paths import HOME, SAVED_RUNS


def save(name: str, run: gencheck.Run) -> None:
    for exchange in run.exchanges:
        exchange.tokens = None
    content = run.model_dump_json(exclude_none=True).replace(f"{HOME}/", "")
    (SAVED_RUNS / f"{name}.{run.seed}.{run.depth}.json.gz").write_bytes(gzip.compress(content.encode(), mtime=0))


def collect(name: str, seed: str = "0", depth: str = "quick") -> None:
    setup = SETUPS[name]
    with setup.start() as target:
        save(name, gencheck.run(target, setup.model, seed=int(seed), depth=depth, **setup.options()))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        collect(*argument.split(":"))
