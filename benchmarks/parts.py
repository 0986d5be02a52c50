"""The command line of a benchmark that is made of parts, each of which gives rows of one table."""

import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from benchmarks.kept import results_folder
from benchmarks.page import table, write_section
from benchmarks.speed.measuring import Figure

Part = Callable[[Path, int], Iterator[Figure]]
"""It gets an empty folder and the seed."""


def command_for(section: str, parts: Sequence[Part], usual_seed: int) -> click.Command:
    @click.command(help="With no name it runs all the parts, and writes their table.")
    @click.argument("names", nargs=-1, type=click.Choice([part.__name__ for part in parts]))
    @click.option("--seed", default=usual_seed, show_default=True)
    @click.option("--resume", is_flag=True, help="Keep the parts that have run with this seed and source.")
    def main(names: tuple[str, ...], seed: int, resume: bool) -> None:
        results = results_folder(section, seed)
        files = {part: results / f"{part.__name__}.json" for part in parts if part.__name__ in names or not names}
        for part, file in files.items():
            if not (resume and file.exists()):
                file.write_text(json.dumps(list(_measured(part, seed))))
        if not names:
            rows = [row for file in files.values() for row in json.loads(file.read_text())]
            write_section(section, table(("What", "Measured"), rows))

    return main


def _measured(part: Part, seed: int) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        for figure in part(Path(folder), seed):
            click.echo(" | ".join(figure))
            yield figure
