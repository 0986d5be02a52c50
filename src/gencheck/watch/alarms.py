"""What is done with an alarm: its files, its report on the screen, and the user's command."""

import json
import subprocess
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.files import STANDARD_OUTPUT
from gencheck.records.run import Run
from gencheck.reports.formats import Outputs
from gencheck.reports.keys import without_api_keys
from gencheck.reports.redaction import redacted
from gencheck.reports.terminal import new_console, print_run
from gencheck.watch.settings import Watch

_COMMAND_SECONDS = 60


def announce(run: Run, watch: Watch, listener: Listener) -> None:
    """Whatever fails here, the watch goes on."""
    run = without_api_keys(run)
    shown, files = redacted(run) if watch.outputs.redact else run, dict[str, str]()
    try:
        files = _written(run, watch)
    except (GencheckError, OSError) as error:
        listener.note(f"The alarm's files could not be written ({first_line(error)}); check --alarm-dir.")
    print_run(shown, new_console(stderr=STANDARD_OUTPUT in watch.outputs.paths.values()))
    if files:
        listener.note(f"The alarm is in {files['out']} and {files['html']}.")
    if watch.on_alarm and shown.alarm:
        finding = next(finding for finding in shown.findings if shown.fails_on(finding))
        more = {"alarm": shown.alarm.model_dump(), "run_file": files.get("out"), "report": files.get("html")}
        _run_command(watch.on_alarm, json.dumps(finding.model_dump(mode="json") | more), listener)


def _written(run: Run, watch: Watch) -> dict[str, str]:
    watch.outputs.without_streams.write(run)
    (folder := Path(watch.alarm_folder)).mkdir(parents=True, exist_ok=True)
    names = (f"alarm-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{number}" for number in count(1))
    name = next(name for name in names if not (folder / f"{name}.json").exists())
    files = {"out": str(folder / f"{name}.json"), "html": str(folder / f"{name}.html")}
    Outputs(files, watch.outputs.redact).write(run)
    return files


def _run_command(command: str, finding: str, listener: Listener) -> None:
    """The command is the user's own. What the model wrote reaches it only on standard input."""
    try:
        subprocess.run(command, shell=True, input=f"{finding}\n".encode(), timeout=_COMMAND_SECONDS, check=True)
    except subprocess.CalledProcessError as error:
        listener.note(f"The --on-alarm command ended with status {error.returncode}; check it.")
    except (subprocess.TimeoutExpired, OSError):
        listener.note(f"The --on-alarm command did not finish within {_COMMAND_SECONDS} s; check it.")
