"""What is done with an alarm: its files, its report on the screen, and the user's command."""

import json
import subprocess
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Self

from gencheck.engines.processes import end_process_tree, start_process
from gencheck.records.background import in_background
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


class Announcer:
    """Whatever fails here, the watch goes on. A command holds up no other alarm, and does not outlive the watch."""

    def __init__(self, watch: Watch, listener: Listener) -> None:
        self._watch, self._listener = watch, listener
        self._commands: dict[subprocess.Popen[bytes], Future[None]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        running = {process: waiting for process, waiting in self._commands.items() if not waiting.done()}
        try:
            for waiting in running.values():
                waiting.result()
        except KeyboardInterrupt:
            for process in running:
                end_process_tree(process)

    def announce(self, run: Run) -> None:
        watch, run = self._watch, without_api_keys(run)
        shown, files = redacted(run) if watch.outputs.redact else run, self._written(run)
        try:
            watch.outputs.without_streams.write(run)
        except GencheckError as error:
            self._listener.note(str(error))
        if watch.on_alarm and shown.alarm:
            finding = next(finding for finding in shown.findings if shown.fails_on(finding))
            more = {"alarm": shown.alarm.model_dump(), "run_file": files.get("out"), "report": files.get("html")}
            self._start(watch.on_alarm, json.dumps(finding.model_dump(mode="json") | more))
        with suppress(OSError):
            print_run(shown, new_console(stderr=STANDARD_OUTPUT in watch.outputs.paths.values()))
        if files:
            self._listener.note(f"The alarm is in {files['out']} and {files['html']}.")

    def _written(self, run: Run) -> dict[str, str]:
        try:
            (folder := Path(self._watch.alarm_folder)).mkdir(0o700, parents=True, exist_ok=True)
            names = (f"alarm-{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{number}" for number in count(1))
            name = next(name for name in names if not any(folder.glob(f"{name}.*")))
            files = {"out": str(folder / f"{name}.json"), "html": str(folder / f"{name}.html")}
            Outputs(files, self._watch.outputs.redact).write(run)
        except (GencheckError, OSError) as error:
            self._listener.note(f"The alarm's files could not be written ({first_line(error)}); check --alarm-dir.")
            return {}
        return files

    def _start(self, command: str, finding: str) -> None:
        """The command is the user's own. What the model wrote reaches it only on standard input."""
        try:
            process = start_process(command, shell=True, stdin=subprocess.PIPE)
        except OSError as error:
            self._listener.note(f"The --on-alarm command could not be started ({error.strerror}); check it.")
            return
        self._commands = {each: waiting for each, waiting in self._commands.items() if not waiting.done()}
        self._commands[process] = in_background(lambda: self._wait_for(process, finding))

    def _wait_for(self, process: subprocess.Popen[bytes], finding: str) -> None:
        """What a command that finishes has left running, such as a restarted engine, is meant to stay."""
        try:
            process.communicate(f"{finding}\n".encode(), _COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            end_process_tree(process)
            self._listener.note(f"The --on-alarm command did not finish within {_COMMAND_SECONDS} s; check it.")
        else:
            if process.returncode:
                self._listener.note(f"The --on-alarm command ended with status {process.returncode}; check it.")
