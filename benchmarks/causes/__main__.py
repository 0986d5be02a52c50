"""python -m benchmarks.causes: runs what is not kept yet, then writes the tables."""

import re
from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import click
from filelock import FileLock, Timeout

from benchmarks.causes.cases import Case, draw
from benchmarks.causes.measuring import Measured, measure, rates_of
from benchmarks.causes.tables import row, section
from benchmarks.kept import results_folder
from benchmarks.page import write_section
from gencheck import load_run

PUBLISHED_SEED = 8096


def _make(case: Case, file: Path) -> None:
    file.write_text((measured := measure(case, file.with_suffix(".run.json"))).model_dump_json())
    click.echo(" | ".join(map(str, (case.group, case.seed, *row(case, measured), f"{measured.run.seconds:.0f} s"))))


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seed", default=PUBLISHED_SEED, show_default=True, help="Draws the layers, the values and the prompts.")
def main(words: tuple[str, ...], seed: int) -> None:
    """With WORDS, only the runs whose name holds one of them are made, and no table is written.

    Several of these commands may run at once, and share the work.
    """
    folder = results_folder("causes", seed)
    cases = [case for case in draw(seed) if not words or any(word in case.key for word in words)]
    files = [folder / (re.sub(r"\W+", "-", case.key) + ".json") for case in cases]
    import_module("transformers.models.llama.modeling_llama")  # No run's time holds the imports.
    for timeout in (0, -1):  # First what nobody else is running, and then the rest.
        for case, file in zip(cases, files, strict=True):
            with suppress(Timeout), FileLock(file.with_suffix(".lock"), timeout):
                if not file.exists():  # A process of its own warms no cache for the next run.
                    (process := get_context("fork").Process(target=_make, args=(case, file))).start()
                    process.join()
    if not words:
        results = [Measured.model_validate_json(file.read_text()) for file in files]
        healthy = {
            case.setup.model: file for case, file in zip(cases[::-1], files[::-1], strict=True) if not case.fault
        }
        rates = {model: rates_of(load_run(file.with_suffix(".run.json"))) for model, file in healthy.items()}
        write_section("causes", section(seed, list(zip(cases, results, strict=True)), rates))


main()
