"""python -m benchmarks.conformance: runs what is not kept yet, then writes the table of docs/conformance.md."""

import os
import re
import time
from contextlib import chdir
from pathlib import Path

import click

import gencheck
from benchmarks.kept import Outcome, results_folder, source_commit
from benchmarks.page import PAGE, findings_in_words, table, write_section
from gencheck.miniatures.released import released
from gencheck.records.events import Listener
from rig import port_engines
from rig.servers import THREADS

OUTCOMES = Path(__file__).with_name("outcomes.jsonl")
ENGINES = {
    "llama-server": port_engines.llama_server,
    "Ollama": port_engines.ollama,
    "vLLM": port_engines.vllm,
    "mlx-lm": port_engines.mlx_lm,
}
_OF_ITS_LOG = re.compile(r"; see its log, .*| Its log is in .*")
_WORDS = {"pass": "agrees", "did-not-start": "does not load"}


class Cell(Outcome):
    said: str
    note: str = ""
    seconds: float
    """Its share of the whole command's."""
    cores: int


class _Notes(Listener):
    def note(self, text: str) -> None:
        click.echo(text)


def _conform(engine: str, models: list[str]) -> None:
    started, cores = time.monotonic(), len(os.sched_getaffinity(0))
    with chdir(folder := results_folder("conformance", 0)):
        out, jobs = folder / f"{engine}.json", cores // int(THREADS)
        run = gencheck.conform(*models, out=out, jobs=jobs, listener=_Notes(), **ENGINES[engine]())
    seconds = (time.monotonic() - started) / len(models)
    for trial in run.trials:
        own = (finding for finding in run.findings if finding.params["miniature"] == trial.model)
        said = findings_in_words(own, "field", "part", "kind") or _WORDS.get(trial.outcome, trial.outcome)
        key, note = f"{engine}: {trial.model}", _OF_ITS_LOG.sub("", trial.note)
        Cell(key=key, commit=source_commit(), said=said, note=note, seconds=seconds, cores=cores).add_to(OUTCOMES)


def _time_of(cells: list[Cell]) -> str:
    cores = "/".join(sorted({str(cell.cores) for cell in cells}))
    return f"{sum(cell.seconds for cell in cells) / 60:.0f} for {len(cells)}; cores: {cores}" if cells else ""


@click.command()
@click.option("--engine", "engines", multiple=True, type=click.Choice(list(ENGINES)), help="By default, all.")
@click.argument("models", nargs=-1)
def main(engines: tuple[str, ...], models: tuple[str, ...]) -> None:
    """With MODELS, these are run again."""
    for engine in engines or ENGINES:
        kept = Cell.kept_in(OUTCOMES)
        if wanted := list(models) or [model for model in released() if f"{engine}: {model}" not in kept]:
            _conform(engine, wanted)
    kept = Cell.kept_in(OUTCOMES)
    cells = {model: [kept.get(f"{engine}: {model}") for engine in ENGINES] for model in released()}
    rows = [(f"`{model}`", *(cell.said if cell else "not run" for cell in own)) for model, own in cells.items()]
    rows.append(("Minutes", *(_time_of(list(filter(None, column))) for column in zip(*cells.values(), strict=True))))
    commits = [cell.commit for cell in kept.values()]
    write_section("conformance", table(("Model type", *ENGINES), rows), commits, PAGE.with_name("conformance.md"))


main()
