"""Progress on standard error, and the report on standard output."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from gencheck.cli.options import VERBOSE
from gencheck.records.background import in_background
from gencheck.records.errors import NotWritten
from gencheck.records.events import Listener, duration
from gencheck.records.files import STANDARD_OUTPUT
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.records.secrets import without_keys
from gencheck.reports.formats import FORMATS, Outputs
from gencheck.reports.redaction import redacted
from gencheck.reports.terminal import new_console, print_run
from gencheck.reports.text import one_line

_SECONDS_TO_ESTIMATE, _SECONDS_BETWEEN_LINES = 2, 10


class Progress(Listener):
    """A spinner in a terminal. In a log, one line for each new stage, and one every few seconds on how far it is."""

    def __init__(self) -> None:
        self._console = new_console(stderr=True)
        self._status = self._console.status("") if self._console.is_terminal else None
        self._said: set[str] = set()
        self._stage = self._latest = "Starting"
        self._started = self._last_line = time.monotonic()
        self._step, self._share = 0, 0.0
        self._is_done = threading.Event()

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        else:
            self._lines = in_background(self._keep_the_log_alive)
        return self

    def _keep_the_log_alive(self) -> None:
        while not self._is_done.wait(max(0, self._last_line + _SECONDS_BETWEEN_LINES - time.monotonic())):
            if time.monotonic() >= self._last_line + _SECONDS_BETWEEN_LINES:
                self.note(f"{self._latest}; {duration(time.monotonic() - self._started)} so far")
                self._latest = self._stage  # An estimate would be out of date by the next line.

    def __exit__(self, *_: object) -> None:
        self._is_done.set()
        if not self._status:
            self._lines.result()
        if self._status:
            self._status.stop()

    def stage(self, text: str) -> None:
        self._stage = self._latest = text
        if self._status:
            self._status.update(Text(one_line(without_keys(text))))
        elif (topic := text.partition(":")[0]) not in self._said and not any(char.isdigit() for char in topic[-2:]):
            self._said.add(topic)
            self.note(f"{topic}…")

    def progress(self, share: float, seconds: float) -> None:
        """How many steps there will be depends on what each finds, so no share of the whole can be given."""
        self._step += not self._step or share < self._share
        self._share = share
        if seconds < _SECONDS_TO_ESTIMATE or not 0 < share < 1:
            return
        left = duration(seconds * (1 - share) / share)
        self._latest = text = f"{self._stage} (step {self._step}, about {left} left in it)"
        if self._status:
            self._status.update(Text(one_line(without_keys(text))))

    def confirm(self, question: str, *, unasked: bool) -> bool:
        if not (self._status and sys.stdin and sys.stdin.isatty()):
            return unasked
        self._status.stop()
        try:
            return click.confirm(one_line(without_keys(question)), err=True)
        except click.Abort:
            return False
        finally:
            self._status.start()

    def command(self, text: str) -> None:
        self._console.print(Text(f"  {one_line(without_keys(text))}"), soft_wrap=True)

    def note(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(Text(one_line(without_keys(text)), "dim"))

    def found(self, finding: Finding) -> None:
        self._console.print(Text(one_line(without_keys(f"Seen so far: {finding.id}. {finding.summary}")), "yellow"))


def reported(judge: Callable[[Listener], Run]) -> Run:
    def with_progress() -> Run:
        with Progress() as progress:
            return judge(progress)

    return shown(with_progress)


def shown(judge: Callable[[], Run], *, redact: bool = False) -> Run:
    """The verdict reaches the screen even if a file could not be written."""

    def show(run: Run) -> Run:
        verbose = bool(click.get_current_context().meta.get(VERBOSE))
        print_run(redacted(run) if redact else run, console_for_the_report(), verbose=verbose)
        return run

    try:
        return show(judge())
    except NotWritten as error:
        show(error.run)
        raise


def console_for_the_report() -> Console:
    """Standard error, if a file goes to standard output."""
    options = click.get_current_context().params
    return new_console(stderr=any(options.get(name) == STANDARD_OUTPUT for name in FORMATS))


def judged(judge: Callable[[Listener], Run]) -> int:
    return reported(judge).exit_status


def outputs_of(options: dict[str, Any]) -> Outputs:
    """Takes the files to write out of a command's options."""
    return Outputs({name: path for name in FORMATS if (path := options.pop(name))}, options.pop("redact"))


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
