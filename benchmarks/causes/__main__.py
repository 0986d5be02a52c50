"""python -m benchmarks.causes: runs what is not kept yet, then writes the tables."""

import re
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import click
from filelock import FileLock, Timeout

from benchmarks.causes.cases import Case, draw
from benchmarks.causes.measuring import Measured, measure
from benchmarks.causes.tables import row, section, write_every_setup
from benchmarks.kept import results_folder
from benchmarks.page import write_section

PUBLISHED_SEED = 2456
OUTCOMES = Path(__file__).with_name("outcomes.jsonl")


def _make(case: Case, run_file: Path) -> None:
    (measured := measure(case, run_file)).add_to(OUTCOMES)
    click.echo(" | ".join(map(str, (case.group, case.seed, *row(case, measured), f"{measured.run.seconds:.0f} s"))))


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seed", default=PUBLISHED_SEED, show_default=True, help="Draws the layers, values and prompts.")
def main(words: tuple[str, ...], seed: int) -> None:
    """With WORDS, only the runs whose name holds one of them are made.

    Several of these commands may run at once, and share the work.
    """
    folder, cases = results_folder("causes", seed), list(draw(seed))
    import_module("transformers.models.llama.modeling_llama")  # No run's time holds the imports.
    for case in (case for word in words or [""] for case in cases if word in case.key):
        file = folder / (re.sub(r"\W+", "-", case.key) + ".run.json")
        with suppress(Timeout), FileLock(file.with_suffix(".lock"), 0):
            if case.key not in Measured.kept_in(OUTCOMES):  # A process of its own warms no cache for the next run.
                (process := get_context("fork").Process(target=_make, args=(case, file))).start()
                process.join()
    kept = Measured.kept_in(OUTCOMES)
    results = [(case, kept[case.key]) for case in cases if case.key in kept]
    write_section("causes", section(seed, results, len(cases)), [measured.commit for _, measured in results])
    write_every_setup(OUTCOMES.parent, results)


main()
