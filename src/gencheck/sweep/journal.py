"""What a sweep has judged so far, so that an interrupted one can go on. It is deleted when the sweep ends."""

import hashlib
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from gencheck.engines.processes import words_of
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.files import save_record
from gencheck.sweep.trying import Attempt


class Journal:
    def __init__(self, matrix_path: str) -> None:
        place = Path(matrix_path).resolve()
        self.folder, self._own = place.with_name(f".{place.name}.resume"), dict[str, Attempt]()
        try:
            self.folder.mkdir(exist_ok=True)
        except OSError:  # The matrix file lies in a folder that cannot be written.
            self.folder = Path(tempfile.gettempdir(), f"gencheck-matrix-{_digest(str(place))}")
            self.folder.mkdir(mode=0o700, exist_ok=True)

    def get(self, key: str) -> Attempt | None:
        if key in self._own:
            return self._own[key]
        try:
            return Attempt.model_validate(json.loads((self.folder / f"{key}.json").read_text("utf-8")))
        except (OSError, ValueError):
            return None

    def put(self, key: str, attempt: Attempt) -> None:
        self._own[key] = attempt
        save_record(attempt, self.folder / f"{key}.json")

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def discard_if_empty(self) -> None:
        with suppress(OSError):
            self.folder.rmdir()


def key_of(target: str | None, options: Options, is_repeat: bool) -> str:
    """A result holds only while the program, the model and the baseline are the same files."""
    argument = (target or "").partition(":")[2]
    names = [options.baseline, options.model, options.python, argument, *_program(options.launch), *_program(argument)]
    return _digest(repr((target, options, is_repeat, [_stamp(name) for name in names if name])))


def _program(command: str | None) -> list[str]:
    """The words that may name a program or a model. Other files, such as a log, change as it runs."""
    try:
        words = [shutil.which(word) or word for word in words_of(command or "")]
    except GencheckError:
        return []
    return [word for word in words if shutil.which(word) or word.endswith((".py", ".sh", ".gguf", ".safetensors"))]


def _stamp(name: str) -> tuple[int, int] | None:
    try:
        status = Path(name).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode("utf-8", "replace")).hexdigest()[:16]
