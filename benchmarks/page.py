"""Writes a benchmark's tables into a page of the docs, between their markers."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.kept import source_commit
from gencheck.records.finding import Finding

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def write_section(name: str, text: str, commits: Iterable[str] = (), page: Path = PAGE) -> None:
    *others, last = (f"`{commit}`" for commit in dict.fromkeys(commits or [source_commit()]))
    source = f"{', '.join(others)} and {last}" if others else last
    start, end = f"<!-- {name}: written by make bench -->", f"<!-- end of {name} -->"
    before, rest = page.read_text().split(start)
    page.write_text(f"{before}{start}\nThe source is that of {source}.\n\n{text}\n{end}{rest.split(end)[1]}")


def write_rows(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """For a list that is too long for the page."""
    with file.open("w", newline="") as opened:
        csv.writer(opened, lineterminator="\n").writerows([header, *rows])


def findings_in_words(findings: Iterable[Finding], *params: str) -> str:
    """The errors and warnings, each with those of `params` that it has."""
    said = (
        " ".join([f"`{f.id}`", *(str(f.params[name]) for name in params if name in f.params)])
        + " (warning)" * (f.severity == "warning")
        for f in findings
        if f.severity != "info"
    )
    return ", ".join(dict.fromkeys(said))
