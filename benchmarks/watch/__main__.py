"""python -m benchmarks.watch [NAME]...: with no name it runs all, and writes their table."""

import tempfile
from pathlib import Path

import click

from benchmarks.page import table, write_section
from benchmarks.watch import false_alarms, relay_cost, traffic

PARTS = (traffic.restart, traffic.replicas, false_alarms.false_alarms, relay_cost.overhead, relay_cost.memory)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([part.__name__ for part in PARTS]))
@click.option("--seed", default=1229, show_default=True)
def main(names: tuple[str, ...], seed: int) -> None:
    measured = []
    for part in (part for part in PARTS if part.__name__ in names or not names):
        with tempfile.TemporaryDirectory() as folder:
            for figure in part(Path(folder), seed):
                measured.append(figure)
                click.echo(" | ".join(figure))
    if not names:
        write_section("watch", table(("What", "Measured"), measured))


main()
