"""Shares a sweep's work among processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from gencheck.engines.processes import cleaning_up_on_sigterm
from gencheck.records.events import Listener

Work = Callable[[Iterator[Any], Listener], None]


def share(work: Work, items: Iterable[Any], jobs: int, listener: Listener) -> None:
    """Each worker takes the next item when it is ready. One that fails ends silently, and leaves its items undone."""
    context, left, connections = multiprocessing.get_context("spawn"), iter(items), list[Any]()
    with ExitStack() as stack:
        for _ in range(jobs):
            ours, theirs = context.Pipe()
            (process := context.Process(target=_serve, args=(work, theirs, jobs))).start()
            stack.callback(process.join)
            stack.callback(process.terminate)
            theirs.close()
            connections.append(stack.enter_context(ours))
        while connections:
            ready: Any = wait(connections)[0]
            try:
                if message := ready.recv():
                    getattr(listener, message[0])(message[1])
                else:
                    ready.send(next(left, None))
            except (EOFError, ConnectionError):
                connections.remove(ready)


class _ToTheParent(Listener):
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.Lock()

    def _send(self, message: tuple[str, str] | None) -> None:
        with self._lock:
            self._connection.send(message)

    def stage(self, text: str) -> None:
        self._send(("stage", text))

    def note(self, text: str) -> None:
        self._send(("note", text))

    def next_item(self) -> Any:
        self._send(None)
        return self._connection.recv()


def _serve(work: Work, connection: Connection, jobs: int) -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # The parent gets it too, and then ends this one.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // jobs)))
    parent = _ToTheParent(connection)
    with suppress(Exception), cleaning_up_on_sigterm():
        work(iter(parent.next_item, None), parent)
