"""Times the stages of a run."""

import time

from gencheck.records.events import Listener


class Stopwatch(Listener):
    def __init__(self) -> None:
        self._starts: dict[str, float] = {}

    def stage(self, text: str) -> None:
        self._starts.setdefault(text.split()[0].rstrip(":"), time.perf_counter())

    def between(self, first: str, second: str) -> float:
        """Seconds from the start of one stage to that of another, each named by its first word."""
        return self._starts[second] - self._starts[first]
