"""Starts a server, waits until it is ready, keeps its log, and always ends its whole process tree."""

import os
import re
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx2
import psutil

from gencheck.engines.processes import (
    cleaning_up_on_sigterm,
    end_process_tree,
    last_words,
    processes_marked,
    start_process,
    words_of,
)
from gencheck.records.errors import EngineDidNotStart, GencheckError
from gencheck.records.files import open_privately
from gencheck.records.secrets import learn_keys, without_keys

_LEAST_WAIT_FACTOR = 3  # Loading takes longer than any one reply.
_LONGEST_COMMAND = 3600
_MARK_VARIABLE = "GENCHECK_LAUNCH"
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.""", re.S)
_OPERATOR = re.compile(r"&&|\|\|?|<|\d?>\S*|\S*;")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _with_environment(command: str) -> tuple[list[str], dict[str, str]]:
    """The arguments, and the environment with any leading NAME=VALUE."""
    words, environment = words_of(command), dict(os.environ)
    while words and "=" in words[0] and words[0].partition("=")[0].isidentifier():
        name, _, environment[name] = words.pop(0).partition("=")
    if not words:
        raise GencheckError("The command is empty; give the program and its arguments.")
    return words, environment


def _needs_a_shell(command: str) -> bool:
    return any(map(_OPERATOR.fullmatch, _QUOTED.sub("_", command).split()))


@contextmanager
def running(command: str, log: IO[bytes], *, ends_strays: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    learn_keys(command)
    words, environment = _with_environment(command)
    if _needs_a_shell(command):
        words, environment = ["sh", "-c", command], dict(os.environ)
    mark, since = uuid.uuid4().hex, psutil.Process().create_time()
    try:
        process = start_process(words, stdout=log, stderr=log, env=environment | {_MARK_VARIABLE: mark})
    except OSError as error:
        raise EngineDidNotStart(f"Cannot start {words[0]} ({error.strerror}); check the command.") from None
    strays: list[psutil.Process] = []
    try:
        yield process
    finally:
        try:
            strays = processes_marked(_MARK_VARIABLE, mark, since) if ends_strays else []
        finally:
            end_process_tree(process, strays)


@contextmanager
def started(command: str) -> Iterator[Callable[[], str | None]]:
    """For a command that ends by itself. What it yields waits for that, and gives its last words if it failed."""
    with tempfile.TemporaryFile() as log, running(command, log) as process:

        def wait() -> str | None:
            try:
                return last_words(log) if process.wait(_LONGEST_COMMAND) else None
            except subprocess.TimeoutExpired:
                return "it took more than an hour"

        yield wait


def log_path(given: str | None) -> Path:
    if given:
        return Path(given)
    with tempfile.NamedTemporaryFile(prefix="gencheck-", suffix=".log", delete=False) as file:
        return Path(file.name)


@contextmanager
def launched(command: str, target: object, path: Path, timeout: float) -> Iterator[str]:
    """Yields the target, which is the server's URL unless one was given."""
    port = str(free_port())
    address = str(target or "http://127.0.0.1:{port}").replace("{port}", port)
    url = address[address.find("http") :] if "http" in address else f"http://{address}"
    name = Path(_with_environment(command)[0][0]).name
    if _is_ready(url):
        raise GencheckError(f"Another server already answers at {url}; stop it, or launch with {{port}}.")
    with cleaning_up_on_sigterm(), tempfile.TemporaryFile() as log, ExitStack() as stack:
        stack.callback(_keep, log, path)
        process = stack.enter_context(running(command.replace("{port}", port), log, ends_strays=True))
        deadline = time.monotonic() + _LEAST_WAIT_FACTOR * timeout
        while not _is_ready(url):
            if process.poll() is not None:
                problem = f"exited with status {process.returncode} ({last_words(log)})"
                raise EngineDidNotStart(f"{name} {problem}; see its log, {path}.")
            if time.monotonic() > deadline:
                raise EngineDidNotStart(f"{name} did not get ready; see {path}, or raise --timeout.")
            time.sleep(0.1)
        yield address


def _keep(log: IO[bytes], path: Path) -> None:
    """Servers print their own arguments, keys among them. A log that cannot be kept must not cost the verdict."""
    log.seek(0)
    with suppress(OSError), open(path, "a", encoding="utf-8", opener=open_privately) as kept:
        kept.writelines(without_keys(line.decode("utf-8", "replace"), words_too=True) for line in log)


def _is_ready(url: str) -> bool:
    """A server that is still loading answers 503. One that lacks these routes is ready once it answers at all."""
    try:
        root = url.rstrip("/").removesuffix("/v1")
        statuses = [
            httpx2.get(root + path, timeout=5, trust_env=False, verify=root.startswith("https")).status_code
            for path in ("/health", "/v1/models")
        ]
    except httpx2.HTTPError:
        return False
    return all(status < 500 or status == 501 for status in statuses)
