"""python -m benchmarks.scoreboard: runs what is not kept yet, then writes the tables."""

import click

from benchmarks.page import write_section
from benchmarks.scoreboard.cases import draw_cases
from benchmarks.scoreboard.collecting import collect, judged_again
from benchmarks.scoreboard.results import keep, kept
from benchmarks.scoreboard.tables import render, said

PUBLISHED_SEED = 1225


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seed", default=PUBLISHED_SEED, show_default=True, help="Draws the prompts and the faults' values.")
@click.option("--judge-again", is_flag=True, help="Judge the kept replies with today's code.")
def main(words: tuple[str, ...], seed: int, judge_again: bool) -> None:
    """With WORDS, only the set-ups whose name holds one of them run, and no table is written."""
    cases = [case for case in draw_cases(seed) if not words or any(word in case.name for word in words)]
    results = []
    for number, case in enumerate(cases, 1):
        if not (result := kept(case, seed)):
            keep(case, seed, result := collect(case))
        elif judge_again:
            keep(case, seed, result := judged_again(case, result))
        results.append(result)
        click.echo(f"{number}/{len(cases)} {case.name}: {said(result)}, {result.run.seconds['total']:.0f} s")
    if not words:
        write_section("scoreboard", f"Seed {seed}.\n\n{render(cases, results)}")


main()
