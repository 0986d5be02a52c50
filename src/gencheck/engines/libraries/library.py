"""Library engines: in a worker process under their own interpreter, or an object that is already loaded."""

import contextlib
import json
import queue
import subprocess
import sys
import tempfile
import threading
import time
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gencheck.engines.base import Engine, EngineOptions
from gencheck.engines.libraries.echo import EchoRemover
from gencheck.engines.processes import end_process_tree, last_words, start_process
from gencheck.engines.worker.main import GREETING, answer_all
from gencheck.readers.openai_reply import finish_reason
from gencheck.records.engine_info import EngineInfo, declared_by
from gencheck.records.errors import EngineDidNotStart, EngineLost, GencheckError, first_line
from gencheck.records.exchange import Reply
from gencheck.records.files import describe_invalid
from gencheck.records.precision import precision_of_bits, precision_of_dtype, precision_of_scheme
from gencheck.records.request import Request

_WORKER = Path(__file__).parent.parent / "worker"
_START_SECONDS = 120.0
_LOAD_SECONDS = 3600.0
_POLL_SECONDS = 0.2


class LibraryEngine(Engine):
    takes_batches = True

    def __init__(self, kind: str, target: str, described: dict[str, Any]) -> None:
        """A backend may give `dtype`, `quantization` or average `bits` for `precision`, and `may_echo`."""
        bits = described.get("bits")
        dtype, scheme = precision_of_dtype(described.pop("dtype", None)), described.pop("quantization", None)
        precision = precision_of_bits(bits) if bits else precision_of_scheme(scheme) if scheme else dtype
        self.info = EngineInfo.model_validate({"kind": kind, "target": target, "precision": precision, **described})
        self._echoes = EchoRemover() if described.get("may_echo") else None

    @abstractmethod
    def ask(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]: ...

    def generate(self, request: Request) -> Reply:
        return self.generate_together([request])[0]

    def generate_together(self, requests: Sequence[Request]) -> list[Reply]:
        started = time.monotonic()
        answers = self.ask([request.model_dump(exclude_none=True) for request in requests])
        seconds = round(time.monotonic() - started, 3)
        try:
            replies = [_reply(answer, seconds) for answer in answers]
        except ValidationError as error:
            raise EngineLost(f"{self.info.name} gave a reply of the wrong form ({describe_invalid(error)}).") from None
        if self._echoes:
            for request, reply in zip(requests, replies, strict=True):
                self._echoes.remove(request, reply)
        return replies


def _reply(answer: dict[str, Any], seconds: float) -> Reply:
    reason = finish_reason(answer.get("finish_reason"))
    error = answer.get("error")
    return Reply.model_validate({**answer, "finish_reason": reason, "error": error, "seconds": seconds})


class LoadedEngine(LibraryEngine):
    def __init__(self, kind: str, backend: Any) -> None:
        self._backend = backend
        try:
            super().__init__(kind, f"a loaded {kind} object", backend.describe())
        except (TypeError, ValueError) as error:
            raise GencheckError(
                f"This object cannot be checked ({first_line(error)}); wrap it in a function."
            ) from None

    def ask(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return answer_all(self._backend, requests)


class WorkerEngine(LibraryEngine):
    def __init__(self, kind: str, backend: str, argument: str, options: EngineOptions) -> None:
        self._target, self._timeout = f"{kind}:{argument}", options.timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the worker
        python = options.python or sys.executable
        try:
            self._process = start_process(
                [python, str(_WORKER / "main.py")], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        except OSError as error:
            self._log.close()
            raise EngineDidNotStart(
                f"Cannot start {python} ({error.strerror}); give --python an interpreter."
            ) from None
        self._loss: EngineLost | None = None
        self._lines: queue.Queue[bytes] = queue.Queue()
        threading.Thread(target=self._read_answers, daemon=True).start()
        try:
            super().__init__(kind, self._target, self._load(backend, argument, options))
            self.info.constructor = [f"{n}={v!r}" for n, v in options.constructor.items()]
            self.info.kv_cache = declared_by(options.constructor).get("kv_cache", {})
        except BaseException:
            self.close()
            raise

    def _load(self, backend: str, argument: str, options: EngineOptions) -> dict[str, Any]:
        message = {"backend": backend, "argument": argument, "options": {**options.constructor}}
        if not self._greets():
            raise EngineDidNotStart(
                f"{options.python or sys.executable} cannot run the worker ({last_words(self._log)}); "
                "give --python an interpreter of Python 3.9 or later."
            )
        try:
            answer = self._exchange(message, _LOAD_SECONDS)
        except EngineLost as error:
            raise EngineDidNotStart(str(error)) from None
        if failure := answer.get("failed"):
            missing = failure.startswith("ModuleNotFoundError")
            step = "install it, or give --python the interpreter that has it" if missing else "check it and its options"
            raise EngineDidNotStart(f"{self._target} did not load ({first_line(failure)}); {step}.")
        return answer["info"]

    def _greets(self) -> bool:
        """What comes before the greeting was printed by the interpreter's start-up files or by a wrapper script."""
        with contextlib.suppress(TimeoutError):
            return any(
                line.strip().endswith(GREETING.encode()) for line in iter(lambda: self._next_line(_START_SECONDS), b"")
            )
        return False

    def ask(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if self._loss:
            raise self._loss
        try:
            return self._exchange(requests, self._timeout)["replies"]
        except EngineLost as loss:
            self._loss = loss  # A late answer must not pass for the next request's.
            raise

    def _read_answers(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            for line in answers:
                self._lines.put(line)
        self._lines.put(b"")

    def _exchange(self, message: object, timeout: float) -> dict[str, Any]:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # A dead worker shows below, as the end of its answers.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        try:
            return json.loads(self._next_line(timeout))
        except TimeoutError:
            raise EngineLost(f"{self._target} gave no reply within {timeout:g} s; raise --timeout.") from None
        except ValueError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            raise EngineLost(
                f"{self._target} crashed with status {self._process.returncode} ({last_words(self._log)}); "
                "run it on its own to see why."
            ) from None

    def _next_line(self, timeout: float) -> bytes:
        """Empty if the worker has gone. A child that it forked can hold the pipe open, so its end is not awaited."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            gone = self._process.poll() is not None
            with contextlib.suppress(queue.Empty):
                return self._lines.get(timeout=_POLL_SECONDS)
            if gone:
                return b""
        raise TimeoutError

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        end_process_tree(self._process)
        self._log.close()
