"""run, audit, lint and record."""

import gc
import sys
from pathlib import Path
from statistics import median
from typing import Any

import click

from gencheck.cli import options as shared
from gencheck.cli.help import Command

# git takes any other status below 128 for a bad commit.
GIT_BISECT_SKIP, GIT_BISECT_STOP = 125, 128


@click.command(cls=Command)
@click.argument("target", required=False)
@shared.judging
@shared.baseline
@shared.no_reference
@shared.depth
@click.option("--prompt", multiple=True, metavar="TEXT", help="Your own prompt, which is sent first.")
@click.option("--prompts", metavar="FILE", help="Your own requests: text lines, JSON bodies or a curl command.")
@shared.images
@shared.raw
@shared.sampling
@click.option("--repeat", type=click.IntRange(1, 10_000), help="Send each of your prompts this many times.")
@click.option("--against", metavar="TARGET", help="Make the same checks on a second engine too.")
@click.option("--concurrency", type=click.IntRange(1, 64), help="The most requests in flight at once (4).")
@click.option("--max-time", type=float, metavar="SECONDS", help="End by then, and say what was left out.")
@click.option("--collect-only", is_flag=True, help="Only collect replies into --out, for audit to judge elsewhere.")
@click.option("--git-bisect", is_flag=True, help="Exit with 125 when there is no verdict, for git bisect run.")
@shared.engine
@shared.loading
@shared.outputs
def run(target: str | None, prompt: tuple[str, ...], prompts: str | None, git_bisect: bool, **options: Any) -> int:
    """Probe a live engine, and give the verdict and the cause.

    TARGET is a URL, or KIND:ARGUMENT such as transformers:MODEL, llama-cpp:FILE, python:module:function or
    cmd:COMMAND. Without --model, the model or the file that the engine names is used if it is on this machine. An API
    key is read from GENCHECK_API_KEY. The sampling options apply to your own prompts.
    """
    from gencheck import api
    from gencheck.cli.screen import reported
    from gencheck.records.errors import GencheckError

    if options["collect_only"] and not options["out"]:
        raise GencheckError("--collect-only would lose what it collects; add --out FILE.")
    cases: list[str | Path] = [*prompt, *([Path(prompts)] if prompts else [])]
    result = reported(lambda listener: api.run(target, prompts=cases, listener=listener, **options))
    if git_bisect and (result.verdict == "inconclusive" or result.was_cancelled):
        return GIT_BISECT_STOP if result.was_cancelled else GIT_BISECT_SKIP
    return result.exit_status


@click.command(cls=Command)
@click.argument("files", nargs=-1, metavar="FILE...")
@shared.judging
@click.option("--prompt", metavar="TEXT", help="The prompt, where a file lacks it.")
@click.option("--prompt-file", metavar="FILE", help="The same, from a file.")
@shared.fields
@click.option("--logprobs-field", metavar="NAME", help="The field that holds the logprob of each chosen token.")
@click.option("--ray", metavar="local|ADDRESS", help="Spread the replay over a Ray cluster, or over this machine.")
@click.option(
    "--ray-workers", type=click.IntRange(1), metavar="N", help="By default one for each GPU, or for four cores."
)
@shared.images
@shared.raw
@shared.sampling
@shared.loading
@shared.outputs
def audit(files: tuple[str, ...], prompt: str | None, prompt_file: str | None, **options: Any) -> int:
    """Judge output that was already saved.

    FILE is a run file, JSONL, JSON, CSV, Parquet, a terminal's transcript or plain text; - is standard input. The
    sampling options supply what a file lacks.
    """
    from gencheck import api
    from gencheck.cli.screen import judged

    if not files and sys.stdin.isatty():
        raise click.UsageError("Name a file, or pipe the output in.")
    if not options["model"]:  # Collections take a tenth of the time, and there are no tensors to free.
        gc.set_threshold(50_000)
    text = Path(prompt_file) if prompt_file else prompt
    return judged(lambda listener: api.audit(*(files or ["-"]), prompt=text, listener=listener, **options))


@click.command(cls=Command)
@click.argument("name", metavar="MODEL")
@click.option("--model", "-m", metavar="M", help="The model that a GGUF file was made from, to compare it with.")
@shared.trust
@shared.outputs
def lint(name: str, **options: Any) -> int:
    """Check a model's own files for errors in end tokens, template, tokenizer and tensors."""
    from gencheck.cli.screen import judged, outputs_of
    from gencheck.model.card import require_model
    from gencheck.options import Options
    from gencheck.runner.linting import lint_model

    outputs, chosen = outputs_of(options), Options(**options)
    require_model(name)
    inputs = [name, *chosen.require_inputs()]
    return judged(lambda listener: outputs.of(lambda: lint_model(name, chosen, listener), inputs))


@click.command(cls=Command)
@shared.model
@click.option("--from", "target", metavar="TARGET", help="Record from this trusted engine, not from the reference.")
@click.option("--out", required=True, metavar="FILE", help="The baseline to write.")
@click.option("--depth", type=click.Choice(["quick", "standard", "deep"]), help="The checks to record for (standard).")
@click.option("--prompts", metavar="FILE", help="Your own requests, which every run against it then sends too.")
@shared.raw
@shared.precision
@shared.seed
@shared.engine
@shared.loading
def record(target: str | None, out: str, prompts: str | None, **options: Any) -> None:
    """Write a baseline, for run --baseline."""
    from gencheck.baseline.from_engine import record_engine
    from gencheck.baseline.from_reference import record_reference
    from gencheck.cli.screen import Progress, given
    from gencheck.options import Options
    from gencheck.readers.prompts import read_prompts
    from gencheck.records.baseline import regressions_in, save_baseline
    from gencheck.records.files import require_writable
    from gencheck.records.replacing import require_apart

    chosen = Options(**given(options), requests=read_prompts(prompts) if prompts else ())
    require_writable(out)
    require_apart(out, chosen.require_inputs(prompts))
    regressions_in(out)  # A file that cannot be kept is refused before the work.
    with Progress() as progress:
        if target or chosen.launch:
            baseline = record_engine(target, chosen, progress)
        else:
            baseline = record_reference(chosen, progress)
    baseline.regressions = regressions_in(out)
    save_baseline(baseline, out)
    checks = ", ".join(dict.fromkeys(probe.check for probe in baseline.probes if probe not in baseline.own_probes))
    more = f", and the probes of {checks}" if checks else ""
    click.echo(f"Wrote {out}: {baseline.tokens:,} tokens on {len(baseline.paths)} paths{more}.", err=out == "-")
    if repeats := [path.repeat_noise for path in baseline.paths if path.repeat_noise]:
        click.echo(f"Asked again, the engine repeats its logprobs to {median(repeats):.3f} logits.", err=out == "-")


@click.command(cls=Command)
@click.argument("run_file", metavar="RUN.json")
@click.option("--baseline", required=True, metavar="FILE", help="The baseline to add to.")
@click.option("--finding", metavar="ID", help="Add only this one. By default every error, or else every warning.")
def add(run_file: str, baseline: str, finding: str | None) -> None:
    """Add the bug that a run found to a baseline, which then fails until it is fixed."""
    from gencheck.baseline.adding import added
    from gencheck.records.baseline import load_baseline, save_baseline
    from gencheck.records.files import load_run

    loaded = load_baseline(baseline)
    regressions = added(loaded, load_run(run_file), finding)
    save_baseline(loaded, baseline)
    for each in regressions:
        how = f"the check {each.check} now runs at any depth" if each.check else "its request is now sent in every run"
        click.echo(f"Added {each.finding} to {baseline}: {how}.")


COMMANDS = (run, audit, lint, record, add)
