"""Writes the command reference and the list of findings from the code: python -m rig.generated_docs"""

from itertools import groupby
from pathlib import Path

import click

from gencheck.cli import cli
from gencheck.records.catalogue import CATALOGUE

DOCS = Path(__file__).parent.parent / "docs"
_NOTICE = "<!-- Written by `make docs`. -->"


def commands() -> str:
    root = click.Context(cli, info_name="gencheck", terminal_width=110, **cli.context_settings)
    parts = ["# Commands", _NOTICE, "Exit status: 0 pass, 1 fail, 2 could not run, 3 inconclusive."]
    for name in cli.list_commands(root):
        command = cli.commands[name]
        parts += [f"## {name}", f"```text\n{command.get_help(click.Context(command, root, name))}\n```"]
    return "\n\n".join(parts) + "\n"


def findings() -> str:
    parts = [
        "# Findings",
        _NOTICE,
        "`gencheck explain ID` prints the same. A report gives the fix for the engine at hand.",
    ]
    for topic, entries in groupby(CATALOGUE.items(), key=lambda item: item[1].topic):
        rows = [f"| `{name}` | {entry.meaning} | {entry.usual_causes} |" for name, entry in entries]
        parts += [f"## {topic}", "\n".join(["| Id | Meaning | Usual causes |", "|---|---|---|", *rows])]
    return "\n\n".join(parts) + "\n"


PAGES = {"commands.md": commands, "findings.md": findings}

if __name__ == "__main__":
    for page, write in PAGES.items():
        (DOCS / page).write_text(write())
