"""The command line. Commands import what they need when they run, so that --help is quick."""

import gc
import io
import os
import shlex
import signal
import sys
import threading

import click

from gencheck.cli import device, inspecting, judging, miniatures, serving, sweeping, watching
from gencheck.cli.help import Group
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.installed import LEFT_OUT, lacks
from gencheck.records.secrets import learn_keys, without_keys

COULD_NOT_RUN, INTERRUPTED = 2, 3


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="gencheck", prog_name="gencheck")
def cli() -> None:
    """Tells whether an LLM inference engine generates what the model should, and if not, why.

    \b
      gencheck run http://127.0.0.1:8080 --model HuggingFaceTB/SmolLM2-135M-Instruct
      gencheck audit replies.jsonl

    Exit status: 0 pass, 1 fail, 2 could not run, 3 inconclusive.
    """


for module in (judging, watching, sweeping, miniatures, inspecting, serving, device):
    for command in module.COMMANDS:
        cli.add_command(command)


def exit_status_of(arguments: list[str]) -> int:
    """Whatever goes wrong is one sentence, and never the status of a failed engine."""
    skip, stop = (judging.GIT_BISECT_SKIP, judging.GIT_BISECT_STOP) if "--git-bisect" in arguments else (0, 0)
    try:
        return cli.main(arguments, "gencheck", standalone_mode=False) or 0
    except click.ClickException as error:
        learn_keys(shlex.join(arguments))
        error.show(message := io.StringIO())
        click.echo(without_keys(message.getvalue()), err=True, nl=False)
        if arguments and "://" in arguments[0]:
            click.echo(without_keys(f"Try: gencheck run {arguments[0]} --model MODEL"), err=True)
        return stop or error.exit_code
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return stop or INTERRUPTED
    except BrokenPipeError:
        return stop or COULD_NOT_RUN
    except Exception as error:
        if os.environ.get("GENCHECK_DEBUG"):
            raise
        from gencheck.reports.text import one_line

        if isinstance(error, ModuleNotFoundError) and error.name in LEFT_OUT:
            error = lacks(error.name)
        bug = (
            f"gencheck itself failed ({first_line(repr(error), 300)}); run again with GENCHECK_DEBUG=1, and report it."
        )
        click.echo(f"Error: {one_line(error if isinstance(error, GencheckError) else GencheckError(bug))}", err=True)
        return skip or COULD_NOT_RUN


def main() -> None:
    # A cancelled CI job then ends what was launched and keeps what was collected, as Ctrl-C does.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and (name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    status = exit_status_of(sys.argv[1:])
    if threading.active_count() > 1:  # A thread that is still inside torch would abort the interpreter's shutdown.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # The shutdown's collections would take a second over torch's objects.
    sys.exit(status)
