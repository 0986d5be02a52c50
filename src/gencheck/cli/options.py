"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

from gencheck.records.precision import PRECISIONS
from gencheck.reference.options import DTYPES

Decorator = Callable[[Any], Any]

# Importing the checks would slow --help down.
CHECK_NAMES = (
    "errors, agreement, stopping, text, greedy, prefill, sampler, stops, limits, parameters, streams, structured, "
    "reasoning, tools, images, cache, concurrency, length"
)
VERBOSE = "gencheck.verbose"


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def _size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)(i?)B?", text.strip(), re.I)):
        raise click.BadParameter("write a size such as 3GB or 512MiB.")
    # A small bare number is gigabytes; nobody means bytes by it.
    power = " KMGT".index(match[2].upper() or ("G" if float(match[1]) < 4096 else " "))
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _names(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def _pairs(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    from gencheck.engines.base import parse_engine_options

    return parse_engine_options(pairs)


model = click.option("--model", "-m", metavar="M", help="The model: a Hugging Face name, a folder or a GGUF file.")
precision = click.option(
    "--precision", type=click.Choice(PRECISIONS), help="The engine's precision. Noise beyond it is an error."
)
seed = click.option("--seed", type=int, default=0, help="Varies the built-in probes.")
timeout = click.option(
    "--timeout", type=click.FloatRange(0, 1e6, min_open=True), metavar="SECONDS", help="For one reply (300)."
)
baseline = click.option("--baseline", metavar="FILE", help="Judge against a recorded baseline, with no weights.")
no_reference = click.option("--no-reference", is_flag=True, help="Judge only what needs no weights, and let that pass.")
trust = click.option("--trust-remote-code", is_flag=True, help="Run code that the model's files hold.")
raw = click.option("--raw", is_flag=True, help="Take prompts as they are, even for a chat model.")
fetch_images = click.option("--fetch-images", is_flag=True, help="Fetch the images that requests name by their URLs.")
images = together(
    click.option("--image", multiple=True, metavar="FILE", help="An image that goes with your own prompts."),
    fetch_images,
)
fields = together(
    click.option(
        "--reply-field", metavar="NAME", help="The field that holds the reply, such as output or result.0.text."
    ),
    click.option("--prompt-field", metavar="NAME", help="The field that holds the prompt."),
)

loading = together(
    click.option(
        "--device", help="Where the reference runs: cpu, cuda, cuda:1 or mps. By default, where there is room."
    ),
    click.option("--dtype", type=click.Choice(DTYPES), help="The reference's type. By default, float32 if it fits."),
    click.option(
        "--max-memory", metavar="SIZE", callback=_size, help="Stream the weights from disk to stay under this."
    ),
    trust,
)

judging = together(
    model,
    click.option("--weights", metavar="FILE", help="The engine's own weights: a GGUF file or a safetensors folder."),
    precision,
    click.option("--reference", metavar="URL", help="A trusted vLLM or SGLang deployment that scores the tokens."),
    click.option("--time-budget", type=click.FloatRange(0), metavar="SECONDS", help="Ends the search for a cause."),
)

engine = together(
    click.option("--served-name", metavar="NAME", help="The engine's name for the model, if it serves several."),
    click.option("--header", multiple=True, metavar="'NAME: VALUE'", help="Send this with every request."),
    click.option("--launch", metavar="COMMAND", help="Start this server first; {port} stands for a free port."),
    click.option("--launch-log", metavar="FILE", help="Where to keep its log. By default, a temporary file."),
    click.option("--python", metavar="PATH", help="The interpreter under which a library engine runs."),
    click.option(
        "--engine-option",
        "-o",
        "engine_options",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_pairs,
        help="For a library engine's constructor.",
    ),
    timeout,
)

depth = together(
    click.option("--depth", type=click.Choice(["quick", "standard", "deep"]), help="How much to ask (standard)."),
    click.option(
        "--only",
        multiple=True,
        metavar="CHECKS",
        callback=_names,
        help=f"Finding ids or checks, with commas: {CHECK_NAMES}.",
    ),
    seed,
)

sampling = together(
    click.option("--temperature", type=click.FloatRange(0), help="0 is greedy."),
    click.option("--top-k", type=click.IntRange(-1), help="0 is off."),
    click.option("--top-p", type=click.FloatRange(0, 1), help="1 is off."),
    click.option("--min-p", type=click.FloatRange(0, 1), help="0 is off."),
    click.option("--repetition-penalty", type=click.FloatRange(0, min_open=True), help="1 is off."),
    click.option("--max-tokens", type=click.IntRange(1), help="The most tokens in a reply."),
    click.option(
        "--stop",
        multiple=True,
        metavar="TEXT",
        callback=lambda _c, _o, stops: list(stops) or None,
        help="A stop string.",
    ),
)

documents = together(
    click.option(
        "--verbose",
        "-v",
        is_flag=True,
        expose_value=False,
        callback=lambda context, _option, value: context.meta.update({VERBOSE: value}),
        help="Print every check, note and measurement.",
    ),
    click.option("--html", metavar="FILE", help="Write a page that needs no network."),
    click.option("--markdown", metavar="FILE", help="Write a bug report."),
    click.option("--junit", metavar="FILE", help="Write JUnit XML."),
    click.option("--out", metavar="FILE", help="Write the run file (JSON); - is standard output."),
    click.option("--redact", is_flag=True, help="Leave your own prompts and replies out of these files."),
)

outputs = together(
    documents,
    click.option(
        "--accept", multiple=True, metavar="ID", callback=_names, help="Make this warning a note. It hides no error."
    ),
    click.option("--strict", is_flag=True, help="Warnings fail the run too."),
)
