"""The bytes of a growing file, through rotation and truncation."""

import os
import time
from contextlib import suppress
from pathlib import Path

from gencheck.records.errors import GencheckError

_POLL_SECONDS, _POLLS_BEFORE_LEAVING = 0.1, 5
_REMEMBERED_BYTES = 256


class GrowingFile:
    """It is read from its start, and never ends."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        try:
            self._file = self._path.open("rb", buffering=0)
        except OSError as error:
            raise GencheckError(f"Cannot read {path} ({error.strerror}); check the path.") from None
        self._latest = b""

    def read1(self, size: int) -> bytes:
        """Waits for more. A line that a rotation cut off gets its line end, so that it spoils no other."""
        polls_since_rotation = 0
        while True:
            if self._was_truncated():
                self._file.seek(0)
            elif data := self._file.read(size):
                self._latest = (self._latest + data)[-_REMEMBERED_BYTES:]
                return data
            elif polls_since_rotation < _POLLS_BEFORE_LEAVING:  # The writer may still finish a line in the old file.
                polls_since_rotation += self._was_replaced()
                time.sleep(_POLL_SECONDS)
                continue
            else:
                polls_since_rotation = 0
                with suppress(OSError):
                    old, self._file = self._file, self._path.open("rb", buffering=0)
                    old.close()
            latest, self._latest = self._latest, b""
            if latest and not latest.endswith(b"\n"):
                return b"\n"

    def _was_truncated(self) -> bool:
        """By its content, since it may have grown past the old place again."""
        if not self._latest or not self._file.seekable():
            return False
        place = self._file.tell()
        self._file.seek(place - len(self._latest))
        there = self._file.read(len(self._latest))
        self._file.seek(place)
        return there != self._latest

    def _was_replaced(self) -> bool:
        """Once the writer has moved on to the new file."""
        try:
            now = self._path.stat()
        except OSError:
            return False
        return now.st_size > 0 and not os.path.samestat(now, os.fstat(self._file.fileno()))
