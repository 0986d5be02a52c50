"""python -m benchmarks.scoreboard: runs what is not kept yet, then writes the tables."""

from contextlib import suppress
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from signal import SIGKILL

import click
from filelock import FileLock, Timeout

from benchmarks.page import write_section
from benchmarks.scoreboard.cases import Case, draw_cases
from benchmarks.scoreboard.collecting import collect, judge_again, not_run
from benchmarks.scoreboard.results import FOLDER, keep, kept, run_file
from benchmarks.scoreboard.tables import Tables, said

PUBLISHED_SEED = 5029
_OUTCOMES = Path(__file__).with_name("outcomes.jsonl")


def _lock(case: Case, seed: int, timeout: float) -> FileLock:
    """Two of the larger models do not fit in memory together."""
    return FileLock(FOLDER / "large.lock" if case.is_large else run_file(case, seed).with_suffix(".lock"), timeout)


def _make(case: Case, seed: int, outcomes: Path, again: bool) -> None:
    keep(outcomes, result := judge_again(case, kept(_OUTCOMES, seed)[case.key]) if again else collect(case, seed))
    click.echo(f"{case.key}: {said(case, result.run)}; {result.run.seconds:.0f} s")


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seed", default=PUBLISHED_SEED, show_default=True, help="Draws the prompts and the faults' values.")
@click.option("--outcomes", type=Path, default=_OUTCOMES, help="The file that gets a line for each run.")
@click.option("--again", is_flag=True, help="Judge the kept replies again, into another file of --outcomes.")
def main(words: tuple[str, ...], seed: int, outcomes: Path, again: bool) -> None:
    """With WORDS, only the runs whose name holds one of them are made, and no table is written.

    Several of these commands may run at once, and share the work.
    """
    if again and outcomes == _OUTCOMES:
        raise click.UsageError("--again would replace the published outcomes; name another file with --outcomes.")
    cases = [case for case in draw_cases(seed) if not words or any(word in case.key for word in words)]
    import_module("gencheck.reference.replay")  # No tool's time holds the import of torch and transformers.
    for timeout in (0, -1):  # First what nobody else is running, and then the rest.
        for case in (case for case in cases if case.key not in kept(outcomes, seed)):
            with suppress(Timeout), _lock(case, seed, timeout):
                if case.key not in kept(outcomes, seed):
                    # A process of its own gives its memory back, and warms no cache for the next run.
                    process = get_context("fork").Process(target=_make, args=(case, seed, outcomes, again))
                    process.start()
                    process.join()
                    if process.exitcode == -SIGKILL and case.key not in kept(outcomes, seed):
                        keep(outcomes, not_run(case, seed, "it ran out of memory."))
    results = kept(outcomes, seed)
    if missing := [case.key for case in cases if case.key not in results]:
        raise click.ClickException(f"These runs could not be made: {'; '.join(missing)}.")
    tables = Tables(cases, results)
    if not words and outcomes == _OUTCOMES:
        write_section("scoreboard", f"Seed {seed}.\n\n{tables}", [result.commit for result in results.values()])
        tables.write_every_setup(_OUTCOMES.parent)
    elif not words:
        click.echo(tables)


main()
