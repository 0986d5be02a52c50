"""python -m benchmarks.images: SmolVLM on llama-server and transformers, sound and with faults drawn from a seed."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from random import Random
from typing import NamedTuple

import click

import gencheck
from benchmarks.kept import kept_run, results_folder
from benchmarks.page import findings_in_words, table, write_section
from gencheck.records.run import Run
from rig import image_faults
from rig.ggufs import gguf_file, projector_file
from rig.loopback import proxy
from rig.paths import SMOLVLM
from rig.servers import llama_server


class Case(NamedTuple):
    name: str
    expected: str | None
    """The kind of the first finding. None for a sound engine."""
    seed: int
    quantisation: str | None = "f16"
    """None for transformers."""
    projector: dict[str, list[float]] = {}  # noqa: RUF012
    change: image_faults.Change | None = None


def draw(seed: int) -> Iterator[Case]:
    random = Random(seed)
    mean, deviation = (round(0.5 + random.choice((-1, 1)) * random.uniform(0.1, 0.3), 2) for _ in range(2))
    for quantisation in ("f16", "Q8_0", "Q4_K_M"):
        yield Case(f"sound {quantisation}", None, random.randrange(1000), quantisation)
    yield Case("sound transformers", None, random.randrange(1000), None)
    for key, value in (("image_mean", mean), ("image_std", deviation)):
        yield Case(f"{key} {value}", "normalisation", random.randrange(1000), projector={key: [value] * 3})
    for name, kind, change in (
        ("swapped channels", "channel order", image_faults.swap_channels),
        ("dropped image", "dropped", image_faults.drop_images),
        ("repeated image", "stale", image_faults.repeating_the_last_image()),
    ):
        yield Case(f"proxy with {name}", kind, random.randrange(1000), "Q8_0", change=change)


def _run(case: Case) -> Run:
    with ExitStack() as stack:
        target = f"transformers:{SMOLVLM}"
        if case.quantisation:
            files = gguf_file(case.quantisation, model=SMOLVLM), "--mmproj", projector_file(SMOLVLM, **case.projector)
            target = stack.enter_context(llama_server(*files, "-c", "4096", "-np", "1"))
        target = stack.enter_context(proxy(target, case.change)) if case.change else target
        options = {} if case.quantisation else {"engine_options": {"dtype": "float32"}}
        return gencheck.run(target, SMOLVLM, only="images", depth="quick", seed=case.seed, **options)


def outcome(case: Case, run: Run) -> str:
    if not case.expected:
        return "ACCUSED" if run.verdict == "fail" else run.verdict
    errors = [finding.params.get("kind") for finding in run.findings if finding.severity == "error"]
    return "named" if errors == [case.expected] else "WRONG" if any(errors) else f"not named ({run.verdict})"


def _row(case: Case, run: Run) -> tuple[str, ...]:
    said = findings_in_words(run.findings, "kind", "part", "value")
    total, engine = run.seconds["total"], run.seconds["engine"]
    return case.name, outcome(case, run), said, f"{total:.0f} s; {engine:.0f} s; {total / engine:.2f}"


@click.command()
@click.argument("words", nargs=-1)
@click.option("--seed", default=5429, show_default=True, help="Draws the values and the images.")
def main(words: tuple[str, ...], seed: int) -> None:
    """Writes the table, or with WORDS runs the cases whose name holds them all. Results are kept."""
    folder = results_folder("images", seed)
    rows = []
    for case in draw(seed):
        if all(word in case.name for word in words):
            rows.append(_row(case, kept_run(folder / f"{case.name}.json", partial(_run, case))))
            click.echo(" | ".join(rows[-1]))
    if not words:
        columns = "Set-up", "Outcome", "Findings", "In all; the engine; their ratio"
        write_section("images", f"Seed {seed}. Cores: {len(os.sched_getaffinity(0))}.\n\n{table(columns, rows)}")


if __name__ == "__main__":
    main()
