"""Judges the relay's copies in another process, so that neither its work nor its death holds traffic up."""

import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple

from gencheck.records.background import in_background
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.run import Run
from gencheck.records.secrets import learn_keys
from gencheck.watch import copies, runs
from gencheck.watch.metrics import Counts
from gencheck.watch.relay import Copy
from gencheck.watch.settings import Watch
from gencheck.watch.traffic import NotSeen, Seen
from gencheck.watch.watcher import Watcher

_MOST_WAITING_BYTES = 64 * 2**20
_SECONDS_BEFORE_A_RESTART, _SECONDS_FOR_THE_SUMMARY = 10, 120
_SECONDS_BETWEEN_COUNTS = 0.25


class _Raised(NamedTuple):
    run: Run
    counts: Counts


class JudgeProcess:
    """If it dies, another is started. What comes meanwhile waits, up to a limit, and is counted beyond that."""

    def __init__(self, watch: Watch, listener: Listener, announce: Callable[[Run], None]) -> None:
        self._watch, self._listener, self._announce = watch, listener, announce
        self._alarms: list[Run] = []
        """They are kept and announced here, so that they outlive the process that raised them."""
        self._has_died = False
        self._waiting: queue.SimpleQueue[Copy | None] = queue.SimpleQueue()
        self._lock, self._is_ending = threading.Lock(), threading.Event()
        self._waiting_bytes = 0
        self._earlier, self._latest = Counts(), Counts()
        """Of the processes that have died, with what none got; and of the one that runs."""
        self._result = in_background(self._keep_running)

    def hand_over(self, copy: Copy) -> None:
        with self._lock:
            if self._waiting_bytes + copy.size > _MOST_WAITING_BYTES and self._waiting_bytes:
                self._count_as_behind(1)
                return
            self._waiting_bytes += copy.size
        self._waiting.put(copy)

    def _count_as_behind(self, count: int) -> None:
        self._earlier.replies += count
        self._earlier.outcomes["behind"] += count

    def counts(self) -> Counts:
        with self._lock:
            return self._earlier + self._latest

    def finish(self) -> Run:
        self._is_ending.set()
        self._waiting.put(None)
        run = None
        with suppress(TimeoutError, KeyboardInterrupt):
            run = self._result.result(_SECONDS_FOR_THE_SUMMARY)
        if run and not (self._earlier.replies or self._has_died):
            return run
        with self._lock:
            self._count_as_behind(0 if run else max(0, self._waiting.qsize() - 1))
        return runs.with_counts(run, self._watch, self.counts(), self._alarms, has_died=self._has_died)

    def _keep_running(self) -> Run | None:
        while True:
            result = self._run_once()
            if isinstance(result, Run) or self._is_ending.is_set():
                return result if isinstance(result, Run) else None
            self._listener.note(f"Judging stopped: {result} Traffic still flows, and judging is tried again.")
            if self._is_ending.wait(_SECONDS_BEFORE_A_RESTART):
                return None

    def _run_once(self) -> Run | str:
        """The process's summary, or why it has none."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_judge, args=(self._watch, theirs), daemon=True)
        process.start()
        theirs.close()
        is_gone = threading.Event()
        sending = in_background(lambda: self._send(ours, is_gone))
        result: Run | str = "its process ended."
        with suppress(EOFError, OSError):
            while not isinstance(message := ours.recv(), Run | GencheckError):
                if isinstance(message, Counts):
                    self._latest = message
                elif isinstance(message, _Raised):
                    self._latest = message.counts
                    self._alarms += [message.run] * (len(self._alarms) < runs.MOST_ALARMS_KEPT)
                    self._announce(message.run)
                else:
                    self._listener.note(message)
            result = message if isinstance(message, Run) else str(message)
        is_gone.set()
        process.kill()
        process.join()
        sent = sending.result()
        if not isinstance(result, Run):
            with self._lock:
                self._has_died = True
                self._earlier += replace(self._latest, evidence={}, raised=[])
                self._count_as_behind(max(0, sent - self._latest.replies))
                self._earlier.outcomes["behind"] += self._earlier.replies - self._earlier.outcomes.total()
                self._latest = Counts(is_judging=False)
        return result

    def _send(self, connection: Connection, is_gone: threading.Event) -> int:
        sent = 0
        with suppress(OSError):
            while not is_gone.is_set():
                with suppress(queue.Empty):
                    if copy := self._waiting.get(timeout=_SECONDS_BETWEEN_COUNTS):
                        sent += 1
                        with self._lock:
                            self._waiting_bytes -= copy.size
                    connection.send(copy)
        return sent


class _ToTheRelay(Listener):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock, self._last_counts = connection, threading.Lock(), 0.0

    def send(self, message: object) -> None:
        with self._lock, suppress(OSError):
            self._connection.send(message)

    def note(self, text: str) -> None:
        self.send(text)

    def counts(self, counts: Counts) -> None:
        if time.monotonic() > self._last_counts + _SECONDS_BETWEEN_COUNTS:
            self._last_counts = time.monotonic()
            self.send(counts)


def _judge(watch: Watch, connection: Connection) -> None:
    for name in ("SIGINT", "SIGTERM"):  # The relay gets them too, and then asks for the summary.
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    learn_keys(watch.source)
    relay = _ToTheRelay(connection)

    def traffic() -> Iterator[Seen | NotSeen]:
        with suppress(EOFError, OSError):
            while copy := connection.recv():
                yield from copies.traffic_in(copy, watch.source, watch.replica_field)

    try:
        watcher: Watcher = Watcher(watch, relay, lambda run: relay.send(_Raised(run, watcher.counts())), relay.counts)
        run = watcher.consume(traffic())
        relay.send(watcher.counts())
        relay.send(run)
    except Exception as error:
        relay.send(
            GencheckError(first_line(error, 300) if isinstance(error, GencheckError) else f"{type(error).__name__}.")
        )
    os._exit(0)  # A thread may still be inside torch.
