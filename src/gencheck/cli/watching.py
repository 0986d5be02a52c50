"""watch."""

from functools import partial
from typing import Any

import click

from gencheck.cli import options as shared
from gencheck.cli.help import Command


@click.command(cls=Command)
@click.argument("source", required=False)
@click.option("--upstream", metavar="URL", help="Relay traffic to this engine, and judge what passes.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Where the relay and the metrics listen.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8100, show_default=True, help="The relay's; 0 takes a free one."
)
@click.option(
    "--metrics-port", type=click.IntRange(0, 65535), help="For Prometheus (9464, or a free one if that is taken)."
)
@click.option("--on-alarm", metavar="COMMAND", help="A shell command that gets the finding as JSON on standard input.")
@click.option(
    "--alarm-dir",
    default="gencheck-alarms",
    show_default=True,
    metavar="FOLDER",
    help="For each alarm's run file and page.",
)
@shared.judging
@click.option("--served-name", metavar="NAME", help="Replay only the replies of the model with this name.")
@click.option("--replica-field", metavar="NAME", help="The field or response header that names the replica.")
@shared.fields
@shared.fetch_images
@shared.raw
@shared.sampling
@shared.loading
@shared.outputs
def watch(source: str | None, upstream: str | None, **options: Any) -> int:
    """Judge live traffic, and raise an alarm when it goes wrong.

    SOURCE is a growing log, or - for standard input, which is read to its end. With --upstream there is none: point the
    clients at the relay. The sampling options supply what a request lacks. Ctrl-C ends it with the verdict.
    """
    from gencheck.cli.screen import Progress, given, outputs_of, shown
    from gencheck.options import Options
    from gencheck.records.request import Settings
    from gencheck.watch.alarms import Announcer
    from gencheck.watch.settings import Watch
    from gencheck.watch.watching import require_source, watch_as_relay, watch_log

    if (source is None) == (upstream is None):
        raise click.UsageError("Give either a log (- for standard input) or --upstream URL.")
    if source and "://" in source:
        raise click.UsageError("SOURCE is a file; to relay traffic to an engine, give its URL as --upstream.")
    outputs = outputs_of(options)
    settings = Settings(**{name: options.pop(name) for name in list(options) if name in Settings.model_fields})
    own = {name: options.pop(name) for name in ("host", "port", "metrics_port", "on_alarm", "replica_field")}
    own["alarm_folder"] = options.pop("alarm_dir")
    chosen = Watch(
        source or upstream or "", Options(**given(options)), bool(upstream), settings, outputs=outputs, **own
    )
    inputs, progress = require_source(chosen), Progress()
    with Announcer(chosen, progress) as announcer:
        judge = partial(watch_as_relay if upstream else watch_log, chosen, progress, announcer.announce)
        return shown(lambda: outputs.of(judge, inputs), redact=outputs.redact).exit_status


COMMANDS = (watch,)
