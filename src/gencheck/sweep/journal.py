"""What a matrix has tried so far, so that an interrupted one can go on. It is deleted when the matrix ends."""

import hashlib
import json
import tempfile
from pathlib import Path

from gencheck.records.files import save_record
from gencheck.sweep.trying import Attempt


class Journal:
    def __init__(self, matrix_path: str, settings: str) -> None:
        place = Path(matrix_path).resolve()
        self.folder = place.with_name(f".{place.name}.{_digest(settings)}.resume")
        try:
            self.folder.mkdir(exist_ok=True)
        except OSError:  # The matrix file lies in a folder that cannot be written.
            self.folder = Path(tempfile.mkdtemp(prefix="gencheck-matrix-"))

    def get(self, key: object) -> Attempt | None:
        try:
            return Attempt.model_validate(json.loads(self._file(key).read_text()))
        except (OSError, ValueError):
            return None

    def put(self, key: object, attempt: Attempt) -> None:
        save_record(attempt, self._file(key))

    def discard(self) -> None:
        for file in self.folder.iterdir():
            file.unlink()
        self.folder.rmdir()

    def _file(self, key: object) -> Path:
        return self.folder / f"{_digest(repr(key))}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
