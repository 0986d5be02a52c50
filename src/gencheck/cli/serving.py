"""generate, serve and demo: the reference as an engine."""

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from gencheck.cli import options as shared
from gencheck.cli.help import Command
from gencheck.records.errors import GencheckError
from gencheck.server.faults import FAULTS, parse_faults

if TYPE_CHECKING:
    from gencheck.reference.replay import Reference

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_faults = click.option("--fault", "faults", multiple=True, metavar="NAME[=VALUE]", help="Plant a fault.")
_FAULT_LIST = "\b\nFaults:\n" + "\n".join(
    f"  {name if kind.default is True else f'{name}={kind.default}':<36}{kind.effect}" for name, kind in FAULTS.items()
)


def _reference(model: str | None, options: dict[str, Any]) -> "Reference":
    from gencheck.cli.screen import Progress
    from gencheck.model.card import read_card
    from gencheck.reference.options import ReferenceOptions
    from gencheck.scorers.local import load_reference

    if not model:
        raise GencheckError("There is no model to run; give --model.")
    with Progress() as progress:
        progress.stage(f"Loading {model}")
        card = read_card(model, trust_remote_code=options.pop("trust_remote_code", False))
        return load_reference(
            card, ReferenceOptions(*(options.pop(n, None) for n in ("device", "dtype", "max_memory"))), progress
        )


@click.command(cls=Command)
@click.argument("text", metavar="[PROMPT]", required=False)
@shared.model
@click.option("--prompt", metavar="TEXT", help="The same as PROMPT.")
@shared.raw
@shared.sampling
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@_faults
@shared.loading
def generate(
    text: str | None, prompt: str | None, model: str | None, raw: bool, faults: tuple[str, ...], **options: Any
) -> None:
    """Print the reference's own reply. It is greedy unless a temperature is given."""
    from gencheck.cli.screen import given
    from gencheck.model.prompts import as_chat_if_plain
    from gencheck.records.request import Request
    from gencheck.reports.text import safe

    if not (text := text or prompt):
        raise GencheckError("There is no prompt; give one as the argument.")
    planted, reference = parse_faults(faults), _reference(model, options)
    from gencheck.server.generator import Generator

    generator, card = Generator(reference, planted), reference.card
    request = Request.raw(text, **{"temperature": 0, **given(options)})
    if card.template and not raw:
        request = as_chat_if_plain(request, card)
    for step in generator.steps(generator.prompt_ids(request), request.settings):
        click.echo(safe(step.text), nl=step.finish_reason is not None)


@click.command(cls=Command, epilog=_FAULT_LIST)
@click.argument("name", metavar="[MODEL]", required=False)
@shared.model
@click.option("--host", default="127.0.0.1", show_default=True, help="The server has no authentication.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@click.option("--served-name", metavar="NAME", help="The name to list the model under.")
@_faults
@shared.loading
def serve(
    name: str | None,
    model: str | None,
    host: str,
    port: int,
    served_name: str | None,
    faults: tuple[str, ...],
    **options: Any,
) -> None:
    """Serve the reference over OpenAI's completion and chat routes."""
    planted, reference = parse_faults(faults), _reference(model or name, options)
    from gencheck.server.app import server_for
    from gencheck.server.generator import Generator
    from gencheck.server.listening import listen

    server = server_for(Generator(reference, planted), served_name or reference.card.name)
    # uvicorn prints a traceback for each request that Ctrl-C cuts short.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    with listen(host, port) as listener:
        click.echo(f"Serving on http://{host}:{listener.getsockname()[1]}", err=True)
        server.run([listener])


# A fifth of a quick run's tokens, since the built-in engine is slow on a CPU.
_DEMO_REQUESTS: dict[str, Any] = {
    "prompts": [
        "I am moving to Quebec in spring, with two children and a dog. What should we pack?",
        "Write a short letter to the captain of a ferry, to thank her for finding my bicycle.",
        "Explain to a child why the sea rises and falls twice a day.",
        "Write a Python function that finds the longest word in a sentence.",
        "Tell the story of a baker who finds a silver coin in a sack of flour.",
        "What are the advantages and the drawbacks of living in a small village?",
    ],
    "only": "case",
    "temperature": 0,
    "max_tokens": 32,
}


@click.command(cls=Command)
@click.option("--model", "-m", metavar="M", default=DEMO_MODEL, show_default=True, help="The model to use.")
@click.option("--html", metavar="FILE", help="Write the broken engine's report as a page.")
def demo(model: str, html: str | None) -> int:
    """A first look: a healthy engine passes, and a broken one is explained."""
    from gencheck import api
    from gencheck.cli.screen import judged

    reference = _reference(model, {})
    from gencheck.server.app import serving_in_background
    from gencheck.server.generator import Generator

    fault = "rope-base" if reference.card.rope else "repetition-penalty"
    statuses = []
    for title, faults in (
        ("1. A healthy engine.", []),
        (f"2. The same engine with a planted fault ({fault}), which gencheck is not told.", [fault]),
    ):
        click.secho(f"\n{title}\n", bold=True)
        with serving_in_background(Generator(reference, parse_faults(faults))) as url:
            run = partial(api.run, url, model, html=html if faults else None, **_DEMO_REQUESTS)
            statuses.append(judged(lambda listener, run=run: run(listener=listener)))  # type: ignore[misc]
    click.echo(f"\n{f'The page is in {html}. ' if html else ''}Now try your own: gencheck run URL --model MODEL")
    return 0 if statuses == [0, 1] or (statuses == [0, 0] and fault != "rope-base") else 1


COMMANDS = (generate, serve, demo)
