"""What the script adapters share: a command with no shell, launched once for each batch of requests."""

import os
import re
import subprocess
import sys
import tempfile
import time
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.processes import end_process_tree, last_words, start_process, words_of
from gencheck.readers.base import BadLine
from gencheck.readers.sources import Saved
from gencheck.records.errors import EngineDidNotStart, EngineLost, GencheckError
from gencheck.records.exchange import Exchange, Reply
from gencheck.records.request import DEFAULT_MAX_TOKENS, Request
from gencheck.records.secrets import learn_keys

MAX_OUTPUT_BYTES = 64 * 2**20

_MAX_ARGUMENT_BYTES = 128 * 2**10  # Linux's limit for one argument.
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Printout:
    status: int
    text: str
    last_words: str


class _Failed(Exception):
    """One launch went wrong in a way that the next need not."""


def split_command(command: str, python: str | None) -> list[str]:
    words = words_of(command)
    if not words:
        raise GencheckError("The command is empty; write it after the colon.")
    if operator := next((word for word in words if word in ("|", "||", "&&", ">", ">>", "<", "2>&1")), None):
        raise GencheckError(f"The command has {operator}, but it runs with no shell; put it into a script.")
    if words[0].endswith(".py"):
        return [python or sys.executable, *words]
    return [python, *words[1:]] if python and words[0] in ("python", "python3") else words


def exchanges_in(saved: Saved) -> list[Exchange]:
    """A script's log may well hold lines that are no record."""
    return [item for item in saved.items if not isinstance(item, BadLine)]


class ScriptEngine(Engine):
    takes_batches = True

    default_max_tokens = DEFAULT_MAX_TOKENS
    takes_prompt_as_argument = True

    def __init__(self, kind: str, command: str, options: EngineOptions) -> None:
        self.options = options
        self.words = split_command(command, options.python)
        learn_keys(command)
        self.target = f"{kind}:{command}"
        self._has_worked = False
        # optimum-habana's multi-card launcher joins its arguments into one line for bash.
        self._goes_through_bash = any(word.endswith(("gaudi_spawn.py", ".gaudi_spawn")) for word in self.words)
        if self._goes_through_bash and any(word.startswith("--hostfile") for word in self.words):
            raise GencheckError("With --hostfile, each node's shell would read the prompts as commands; use one node.")

    @abstractmethod
    def batch_key(self, request: Request) -> Hashable:
        """Requests with the same key can share a launch. The token limit is no part of it."""

    @abstractmethod
    def answer(self, batch: list[Request], max_tokens: int) -> list[Reply]:
        """One reply for each request, from one call of `launch`."""

    def generate(self, request: Request) -> Reply:
        return next(self.generate_each([request]))

    def generate_together(self, requests: Sequence[Request]) -> list[Reply]:
        return list(self.generate_each(requests))

    def generate_each(self, requests: Sequence[Request]) -> Iterator[Reply]:
        replies: dict[int, Reply] = {}
        waiting: dict[Hashable, list[int]] = {}
        for place, request in enumerate(requests):
            if problem := self._why_not(request):
                replies[place] = Reply(error=problem, refused=True)
            else:
                waiting.setdefault(self.batch_key(request), []).append(place)
        for place, request in enumerate(requests):
            if place not in replies:
                sharing = waiting[self.batch_key(request)]
                places = sharing[: self.info.largest_batch]
                del sharing[: len(places)]
                replies |= zip(places, self._replies([requests[place] for place in places]), strict=True)
            yield replies.pop(place)

    def _why_not(self, request: Request) -> str | None:
        if request.prompt is None:
            return "a script takes only a text prompt"
        try:
            encoded = request.prompt.encode()
        except UnicodeEncodeError:
            return "the prompt is not valid Unicode"
        if self.takes_prompt_as_argument and (b"\0" in encoded or len(encoded) >= _MAX_ARGUMENT_BYTES):
            return "a prompt with a NUL, or of over 128 kB, cannot be an argument"
        return None

    def _replies(self, batch: list[Request]) -> list[Reply]:
        limit = max(request.settings.max_tokens or self.default_max_tokens for request in batch)
        started = time.monotonic()
        try:
            replies = self.answer(batch, limit)
        except _Failed as failure:
            return [Reply(error=str(failure)) for _ in batch]
        for request, reply in zip(batch, replies, strict=True):
            reply.seconds = round(time.monotonic() - started, 3)
            if limit != request.settings.max_tokens and self.info.can("max_tokens"):
                reply.max_tokens_used = limit
        return replies

    def launch(self, words: list[str], prompts: int, standard_input: str = "") -> str:
        """What the script printed. After one good launch, a failure is the reply to those requests alone."""
        if self._goes_through_bash:
            words = [word if word in self.words else _for_bash(word) for word in words]
        try:
            printout = self.run(words, self.options.timeout * prompts, standard_input)
        except OSError as error:
            problem, step = f"cannot be started ({error.strerror})", "check the command"
        else:
            if printout.status == 0:
                self._has_worked = True
                return printout.text
            problem = f"ended with status {printout.status} ({printout.last_words})"
            step = "run it on its own to see why"
        if self._has_worked:
            raise _Failed(f"the script {problem}")
        raise EngineDidNotStart(f"{self.target} {problem}; {step}.")

    def run(self, words: list[str], timeout: float, standard_input: str = "") -> Printout:
        # Files, since a pipe would block on a script that reads nothing or on a child that outlives it.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
            given.write(standard_input.encode())
            given.seek(0)
            environment = {"PYTHONIOENCODING": "utf-8", **os.environ}
            process = start_process(words, stdin=given, stdout=out, stderr=log, env=environment)
            try:
                self._wait(process, timeout, (out, log))
            finally:
                end_process_tree(process)
            out.seek(0)
            text = out.read(MAX_OUTPUT_BYTES).decode("utf-8", "replace").replace(os.linesep, "\n")
            return Printout(process.returncode, text, last_words(log if _size(log) else out))

    def _wait(self, process: subprocess.Popen[bytes], timeout: float, outputs: Sequence[IO[bytes]]) -> None:
        deadline = time.monotonic() + timeout
        while True:
            try:
                process.wait(_POLL_SECONDS)
            except subprocess.TimeoutExpired:
                if time.monotonic() > deadline:
                    raise EngineLost(f"{self.target} did not end within {timeout:g} s; raise --timeout.") from None
            if sum(map(_size, outputs)) > MAX_OUTPUT_BYTES:
                raise EngineLost(
                    f"{self.target} printed over {MAX_OUTPUT_BYTES // 2**20} MB; limit its tokens or its log."
                )
            if process.returncode is not None:
                return


def _for_bash(word: str) -> str:
    """Without a space in it, since the launcher would put its own quotes round such a word."""
    return (
        "$'" + "".join(f"\\x{byte:02x}" for byte in word.encode()) + "'" if re.search(r"[^\w./=-]|^$", word) else word
    )


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size
