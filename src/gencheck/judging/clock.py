"""--time-budget: one allowance for all the searches of a run."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    def __init__(self, seconds: float | None = None) -> None:
        self._left = math.inf if seconds is None else seconds

    @contextmanager
    def running(self) -> Iterator[float]:
        """Yields the deadline. Time outside, such as waiting for the engine, is not counted."""
        started = time.monotonic()
        try:
            yield started + self._left
        finally:
            self._left -= time.monotonic() - started
