"""python -m benchmarks.large: runs what is not kept yet, then writes the table."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.large.one_run import OUTCOMES, Cost
from benchmarks.page import findings_in_words, table, write_section
from benchmarks.release import RELEASE, run_of
from benchmarks.scoreboard.results import Summary
from rig.ggufs import gguf_file
from rig.paths import SMOLLM3
from rig.random_ggufs import DENSE_8B, MIXTURE_20B, random_gguf
from rig.servers import llama_server

_SMOLLM3_BASE, _WRONG_BASE = 5e6, 0.6
_HEADER = "Set-up", "Result", "Own seconds", "Over the bare multiplications", "Peak memory", "Downloads"


def _from_an_empty_cache(url: str, model: str | None, key: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "benchmarks.large.one_run", key, url, *filter(None, [model])]
        subprocess.run(command, env=os.environ | {"HF_HUB_CACHE": cache}, check=True)


def _with_the_release(url: str, model: str | None, key: str) -> None:
    run = run_of(RELEASE, url, "--model", str(model), "--depth", "quick")
    own = run.seconds["total"] - run.seconds["engine"]
    Cost(key=key, commit=RELEASE, run=Summary.of(run), own_seconds=own).add_to(OUTCOMES)


class Case(NamedTuple):
    name: str
    file: Callable[[], Path]
    model: str | None = None
    flags: tuple[str, ...] = ()
    run: Callable[[str, str | None, str], None] = _from_an_empty_cache


def _cases() -> Iterator[Case]:
    smollm3 = Case("SmolLM3-3B", partial(gguf_file, "Q4_K_M", model=SMOLLM3), SMOLLM3)
    random = [
        (Case(f"Random {each.name}", partial(random_gguf, each)), each.rope_base) for each in (DENSE_8B, MIXTURE_20B)
    ]
    for case, base in ((smollm3, _SMOLLM3_BASE), *random):
        yield case._replace(name=f"{case.name}, healthy")
        yield case._replace(
            name=f"{case.name}, RoPE base 40% low", flags=("--rope-freq-base", f"{base * _WRONG_BASE:.0f}")
        )
    yield smollm3._replace(name="SmolLM3-3B, a zeroed tensor", file=partial(gguf_file, "Q4_K_M", "zeroed.17", SMOLLM3))
    yield smollm3._replace(name=f"SmolLM3-3B, judged by `{RELEASE}`", run=_with_the_release)


def _row(case: Case, cost: Cost) -> tuple[str, ...]:
    result = f"{cost.run.verdict} {findings_in_words(cost.run.findings, 'value')}".strip()
    if not cost.bare_seconds:
        return case.name, result, f"{cost.own_seconds:.0f}", "", "", ""
    costs = f"{cost.own_seconds / cost.bare_seconds:.2f}×", f"{cost.gigabytes:.1f} GB", f"{cost.downloaded:.0f} MB"
    return case.name, result, f"{cost.own_seconds:.0f}", *costs


@click.command()
@click.argument("words", nargs=-1)
def main(words: tuple[str, ...]) -> None:
    """With WORDS, only the runs whose name holds one of them are made."""
    for case in (case for word in words or [""] for case in _cases() if word in case.name):
        if case.name not in Cost.kept_in(OUTCOMES):
            # Repacked, the engine would hold the weights twice.
            with llama_server(case.file(), "-c", "2048", "-np", "1", "--no-repack", *case.flags) as url:
                case.run(url, case.model, case.name)
            click.echo(" | ".join(_row(case, Cost.kept_in(OUTCOMES)[case.name])))
    kept = Cost.kept_in(OUTCOMES)
    rows = [
        _row(case, kept[case.name]) if case.name in kept else (case.name, "not run", *[""] * 4) for case in _cases()
    ]
    write_section("large", table(_HEADER, rows), [cost.commit for cost in kept.values()])


main()
