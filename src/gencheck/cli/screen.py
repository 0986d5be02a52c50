"""Progress on standard error, and the report on standard output."""

import time
from collections.abc import Callable
from typing import Any

from rich.text import Text

from gencheck.records.events import Listener, duration
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.records.secrets import without_keys
from gencheck.reports.formats import FORMATS, Outputs
from gencheck.reports.terminal import new_console, print_run
from gencheck.reports.text import one_line

_SECONDS_TO_ESTIMATE, _SECONDS_BETWEEN_LINES = 2, 20


class Progress(Listener):
    """A spinner in a terminal. In a log, one line for each new stage, and the time left during a long one."""

    def __init__(self) -> None:
        self._console = new_console(stderr=True)
        self._status = self._console.status("") if self._console.is_terminal else None
        self._said: set[str] = set()
        self._stage, self._last_line = "", time.monotonic()

    def __enter__(self) -> "Progress":
        if self._status:
            self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._status:
            self._status.stop()

    def stage(self, text: str) -> None:
        self._stage = text
        if self._status:
            self._status.update(Text(one_line(without_keys(text))))
        elif (topic := text.partition(":")[0]) not in self._said and not any(char.isdigit() for char in topic[-2:]):
            self._said.add(topic)
            self.note(f"{topic}…")

    def progress(self, share: float, seconds: float) -> None:
        if seconds < _SECONDS_TO_ESTIMATE or not 0 < share < 1:
            return
        text = f"{self._stage} ({share:.0%}, about {duration(seconds * (1 - share) / share)} left)"
        if self._status:
            self._status.update(Text(one_line(without_keys(text))))
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.note(text)

    def command(self, text: str) -> None:
        self._console.print(Text(f"  {one_line(without_keys(text))}"), soft_wrap=True)

    def note(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(Text(one_line(without_keys(text)), "dim"))

    def found(self, finding: Finding) -> None:
        self._console.print(Text(one_line(without_keys(f"Seen so far: {finding.id}. {finding.summary}")), "yellow"))


def reported(judge: Callable[[Listener], Run]) -> Run:
    with Progress() as progress:
        run = judge(progress)
    print_run(run, new_console())
    return run


def judged(judge: Callable[[Listener], Run]) -> int:
    return reported(judge).exit_status


def outputs_of(options: dict[str, Any]) -> Outputs:
    """Takes the files to write out of a command's options."""
    return Outputs({name: path for name in FORMATS if (path := options.pop(name))}, options.pop("redact"))


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
