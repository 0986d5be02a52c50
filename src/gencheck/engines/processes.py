"""Child processes that are always ended, with everything that they started."""

import contextlib
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any

import psutil

from gencheck.records.errors import GencheckError, first_line

_GRACE_SECONDS = 3.0


def words_of(command: str) -> list[str]:
    """As a shell would split it, though none is involved."""
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise GencheckError(f"Cannot split the command ({first_line(error).lower()}); check its quotes.") from None


def start_process(command: list[str] | str, **options: Any) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that its descendants can be found even after it has gone."""
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(command, start_new_session=True, **options)


def end_process_tree(process: subprocess.Popen[bytes], strays: Sequence[psutil.Process] = ()) -> None:
    """`strays` are descendants that have left the tree."""
    tree = list(strays)
    try:
        if process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                tree += [*root.children(recursive=True), root]
        for member in tree:
            with contextlib.suppress(psutil.Error):
                member.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:  # Also on a second Ctrl-C.
        for member in tree:
            with contextlib.suppress(psutil.Error):
                member.kill()
        if hasattr(os, "killpg"):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        # A signal takes a moment, and the next server may need the port or the GPU's memory.
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_is_alive, tree)) and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    """An orphan stays a zombie in a container without an init, so psutil.wait_procs would wait in vain."""
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def processes_marked(variable: str, mark: str, since: float) -> list[psutil.Process]:
    """Those that inherited a mark in their environment, even if they have detached themselves."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.create_time() >= since and process.environ().get(variable) == mark:
                found.append(process)
    return found


class _Terminated(BaseException):
    pass


@contextlib.contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Where the program has no handler, as under pytest, SIGTERM would leave the children running."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(*_: object) -> None:
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def last_words(log: IO[bytes]) -> str:
    """The last line of a process's log that names an error, else its last line."""
    log.seek(max(0, log.seek(0, os.SEEK_END) - 8192))
    lines = [line for line in log.read().decode("utf-8", "replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.partition("https://")[0].lower()]
    return first_line((errors or lines or ["it printed nothing"])[-1])
