"""python -m benchmarks.no_reference: runs what is not kept yet, then writes the table."""

import re
from pathlib import Path
from statistics import median

import click

from benchmarks.kept import results_folder
from benchmarks.no_reference.cases import HEALTHY, SWEEPS, Case, cases
from benchmarks.no_reference.light import Measured
from benchmarks.page import findings_in_words, table, write_section

OUTCOMES = Path(__file__).with_name("outcomes.jsonl")
_HEADER = "Group", "Set-up", "Runs", "Right", "Findings", "Engine tokens", "Own seconds", "The engine's", "MB"


def _is_right(case: Case, measured: Measured) -> bool:
    found = measured.run.findings
    if case.culprit:
        return measured.culprit == [case.culprit]
    if case.faults:
        return all(any(map(fault.is_named_by, found)) for fault in case.faults)
    return measured.run.verdict == "pass" and (case.group == HEALTHY or not any(each.id == "drift" for each in found))


def _row(case: Case, own: list[Measured]) -> tuple[object, ...]:
    if not own:
        return case.group, case.name, "not run", *[""] * 6
    said = findings_in_words((found for each in own for found in each.run.findings), "parameter", "position")
    columns = [(each.run.tokens, each.own_seconds, each.engine_seconds, each.megabytes) for each in own]
    costs = [f"{median(column):,.4g}" * (case.group != SWEEPS) for column in zip(*columns, strict=True)]
    return case.group, case.name, len(own), sum(_is_right(case, each) for each in own), said, *costs


def _kept(case: Case) -> dict[int, Measured]:
    kept = Measured.kept_in(OUTCOMES)
    return {number: kept[case.key(number)] for number in range(len(case.runs)) if case.key(number) in kept}


@click.command()
@click.argument("words", nargs=-1)
def main(words: tuple[str, ...]) -> None:
    """With WORDS, only the runs whose name holds one of them are made."""
    folder = results_folder("no-reference", 0)
    for case in (case for word in words or [""] for case in cases() if word in case.key(0)):
        if wanted := [number for number in range(len(case.runs)) if number not in _kept(case)]:
            with case.setup.start() as target:
                for number in wanted:
                    file = folder / (re.sub(r"\W+", "-", case.key(number)) + ".json")
                    case.measure(number, target, file).add_to(OUTCOMES)
            click.echo(" | ".join(map(str, _row(case, list(_kept(case).values())))))
    rows = [_row(case, list(_kept(case).values())) for case in cases()]
    write_section("no-reference", table(_HEADER, rows), [each.commit for each in Measured.kept_in(OUTCOMES).values()])


main()
