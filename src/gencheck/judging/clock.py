"""--time-budget, one allowance for all the searches of a run; and --max-time, which bounds all of it."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SHARE_FOR_NEW_WORK = 0.75  # The rest of --max-time is for judging what has been asked.


class TimeIsUp(KeyboardInterrupt):
    """It unwinds as Ctrl-C does, so that what was found is kept."""


class Clock:
    def __init__(self, seconds: float | None = None, max_time: float | None = None) -> None:
        self._left, self._max_time = math.inf if seconds is None else seconds, max_time
        self._last_start = time.monotonic() + _SHARE_FOR_NEW_WORK * (max_time or math.inf)

    @property
    def is_late(self) -> bool:
        """Nothing new is begun."""
        return time.monotonic() > self._last_start

    @contextmanager
    def running(self) -> Iterator[float]:
        """Yields the deadline. Time outside, such as waiting for the engine, is not counted."""
        started = time.monotonic()
        try:
            yield min(started + self._left, self._last_start)
        finally:
            self._left -= time.monotonic() - started

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """A signal also ends a request or a pass that is under way. Only the main thread can get one."""
        if not (
            self._max_time and hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
        ):
            yield
            return

        def interrupt(*_: object) -> None:
            raise TimeIsUp

        handler, timer = signal.signal(signal.SIGALRM, interrupt), signal.setitimer(signal.ITIMER_REAL, self._max_time)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)
