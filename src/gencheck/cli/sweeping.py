"""matrix and bisect."""

from dataclasses import replace
from functools import partial
from typing import Any

import click

from gencheck.cli import options as shared
from gencheck.cli.help import Command


@click.command(cls=Command)
@click.argument("file", metavar="FILE.toml")
@shared.no_reference
@shared.loading
@shared.outputs
def matrix(file: str, **options: Any) -> int:
    """Run flag combinations, and find the smallest bad set."""
    from gencheck.cli.screen import given, judged, outputs_of
    from gencheck.options import Options
    from gencheck.sweep.matrix import run_matrix
    from gencheck.sweep.specification import read_specification

    outputs, chosen = outputs_of(options), Options(**given(options))
    specification = read_specification(file, no_reference=chosen.no_reference)
    inputs = [file, *(name for entry in specification.entries for name in (entry.model, entry.baseline, entry.file))]
    return judged(lambda listener: outputs.of(lambda: run_matrix(specification, file, chosen, listener), inputs))


@click.command(cls=Command)
@click.argument("target", required=False)
@click.option("--versions", required=True, metavar="A,B,C", help="Oldest first. {version} stands for one of them.")
@click.option("--setup", metavar="COMMAND", help="Run this before each version, to install or build it.")
@click.option("--finding", metavar="ID", help="Follow this finding alone; ID:PARAMETER narrows it to one parameter.")
@shared.judging
@shared.baseline
@shared.no_reference
@shared.depth
@shared.engine
@shared.loading
@shared.outputs
def bisect(target: str | None, versions: str, setup: str | None, finding: str | None, **options: Any) -> int:
    """Find the first bad version of an engine."""
    from gencheck.cli.screen import given, judged, outputs_of
    from gencheck.options import Options
    from gencheck.sweep.bisection import run_bisection, validate

    outputs, listed = outputs_of(options), [version.strip() for version in versions.split(",") if version.strip()]
    chosen = Options(**given(options))
    validate(listed, [chosen.launch, target, chosen.python, setup], finding, chosen)
    inputs = [chosen.weights, *replace(chosen, weights=None).require_inputs()]  # --setup may make the weights.
    bisection = partial(run_bisection, listed, target, setup, finding, chosen)
    return judged(lambda listener: outputs.of(partial(bisection, listener), inputs))


COMMANDS = (matrix, bisect)
