"""report and explain."""

import textwrap
from typing import Any

import click

from gencheck.cli import options as shared
from gencheck.cli.help import Command
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.errors import GencheckError

_WIDTH = 80


@click.command(cls=Command)
@click.argument("first", metavar="RUN.json")
@click.argument("second", metavar="[NEW.json]", required=False)
@shared.documents
@click.option("--strict", is_flag=True, help="Exit with 1 if the second run is worse than the first.")
def report(first: str, second: str | None, strict: bool, **options: Any) -> int:
    """Render a saved run, or say what changed between two."""
    from gencheck.cli.screen import console_for_the_report, outputs_of, shown
    from gencheck.records.files import load_run
    from gencheck.reports.changes import describe_changes, is_worse

    if strict and not second:
        raise click.UsageError("--strict compares two runs; name the newer one too.")
    outputs, console = outputs_of(options), console_for_the_report()
    earlier, later = load_run(first), load_run(second) if second else None
    if not later:
        shown(lambda: outputs.of(lambda: earlier, [first]))
        return 0
    run = outputs.of(lambda: later, [first, second])
    for line in describe_changes(earlier, run):
        click.echo(textwrap.fill(line, _WIDTH, subsequent_indent="  "), err=console.stderr)
    return int(strict and is_worse(earlier, run))


@click.command(cls=Command)
@click.argument("finding", metavar="[ID]", required=False)
def explain(finding: str | None) -> None:
    """Say what a finding means and what usually causes it. With no ID, list them."""
    if finding is None:
        for name, entry in CATALOGUE.items():
            click.echo(textwrap.fill(f"{name:<20}{entry.meaning}", _WIDTH, subsequent_indent=" " * 20))
        return
    if finding not in CATALOGUE:
        from difflib import get_close_matches

        close = get_close_matches(finding.lower(), CATALOGUE, 1)
        raise GencheckError(
            f"There is no finding {finding}; "
            + (f"did you mean {close[0]}?" if close else "gencheck explain lists them.")
        )
    entry = CATALOGUE[finding]
    for paragraph in (
        f"{finding}: {entry.meaning}",
        f"Usual causes: {entry.usual_causes}",
        f"What to do: {entry.general_fix}",
    ):
        click.echo(textwrap.fill(paragraph, _WIDTH) + "\n")


COMMANDS = (report, explain)
