"""miniature and conform."""

import shlex
from pathlib import Path
from typing import Any

import click

from gencheck.cli import options as shared
from gencheck.cli.help import Command

_width = click.option(
    "--width", type=int, metavar="N", help="The least width (64). K-quants need 256, and tensor parallelism more."
)


@click.command(cls=Command)
@click.argument("model")
@click.option("--out", required=True, metavar="DIR", help="The folder to write.")
@_width
@click.option("--tokenizer", metavar="M", help="Take the tokenizer and the chat template of this model.")
@click.option("--seed", type=click.IntRange(0, 2**32), help="Draws the weights.")
def miniature(model: str, out: str, **options: Any) -> None:
    """Make a model with MODEL's config and narrow, random weights.

    MODEL is a Hugging Face name, a folder, or a model type of transformers. Its weights are not needed.
    """
    from gencheck.cli.screen import Progress, given
    from gencheck.miniatures.making import make_miniature
    from gencheck.model.hub import size_of_weights
    from gencheck.records.miniature import Recipe
    from gencheck.reports.text import one_line

    with Progress() as progress:
        made = make_miniature(Recipe(source=model, **given(options)), Path(out), progress)
    lines = [
        f"Wrote a miniature of {model} to {out}: {size_of_weights(Path(out).expanduser()) / 1e6:.0f} MB of weights."
    ]
    lines += [f"It would hardly show a wrong {', '.join(made.unseen)}."] * bool(made.unseen)
    for line in (*lines, *_how_to_check(out)):
        click.echo(one_line(line))


def _how_to_check(out: str) -> list[str]:
    from gencheck.checks.crossings import context_needed
    from gencheck.model.card import read_card

    context, folder, file = context_needed(read_card(out)), shlex.quote(out), shlex.quote(f"{Path(out)}.gguf")
    return [
        "",
        "Serve it with the flags that you use, in one of these ways:",
        f"  vllm serve {folder} --host 127.0.0.1 --port 8000 --max-model-len {context}",
        f"  python -m sglang.launch_server --model-path {folder} --port 8000 --context-length {context}",
        f"  mlx_lm.server --model {folder} --port 8000",
        f"  python convert_hf_to_gguf.py {folder} --outtype f16 --outfile {file} && "
        f"llama-server -m {file} --port 8000 -c {context}",
        "Then:",
        f"  gencheck run http://127.0.0.1:8000 --model {folder}",
    ]


@click.command(cls=Command)
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.option("--launch", required=True, metavar="COMMAND", help="Starts the server on {model} or {file}, at {port}.")
@click.option("--prepare", metavar="COMMAND", help="Runs first. {model} is the folder, and {file} a path to write.")
@click.option("--launch-log", metavar="FILE", help="Where to keep the servers' logs. By default, in temporary files.")
@click.option("--served-name", metavar="NAME", help="The engine's name for the model, if it serves several.")
@click.option("--depth", type=click.Choice(["quick", "standard", "deep"]), help="How much to ask (quick).")
@click.option("--jobs", type=click.IntRange(1), metavar="N", help="How many servers may run at once (1).")
@shared.timeout
@shared.precision
@shared.seed
@_width
@shared.outputs
def conform(models: tuple[str, ...], **options: Any) -> int:
    """Check an engine on the miniatures of many models. By default, one of each usual architecture."""
    from gencheck import api
    from gencheck.cli.screen import judged

    return judged(lambda listener: api.conform(*models, listener=listener, **options))


COMMANDS = (miniature, conform)
