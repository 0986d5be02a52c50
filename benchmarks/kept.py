"""Keeps a benchmark's results under the source that they measured, so that it can resume."""

import hashlib
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Self

from gencheck.records.base import Record
from gencheck.records.run import Run
from rig.paths import HOME

CHECKOUT = Path(__file__).parent.parent


def source_commit(checkout: Path = CHECKOUT) -> str:
    """The latest that changed gencheck's source, with a hash of any edits since."""

    def git(*words: str) -> bytes:
        return subprocess.run(["git", *words, "--", "src"], cwd=checkout, capture_output=True).stdout

    commit, edits = git("log", "-1", "--format=%h").decode().strip(), git("diff", "HEAD")
    return f"{commit}+{hashlib.sha256(edits).hexdigest()[:7]}" if edits else commit


def results_folder(section: str, seed: int) -> Path:
    (folder := HOME / section / source_commit() / str(seed)).mkdir(parents=True, exist_ok=True)
    return folder


class Outcome(Record):
    """A line of a benchmark's outcomes.jsonl, which is committed. Delete that file to start anew."""

    key: str
    commit: str

    @classmethod
    def kept_in(cls, file: Path) -> dict[str, Self]:
        lines = file.read_bytes().splitlines() if file.exists() else []
        return {each.key: each for each in map(cls.model_validate_json, lines)}

    def add_to(self, file: Path) -> None:
        with file.open("a") as lines:
            lines.write(self.model_dump_json(exclude_defaults=True).replace(f"{HOME}/", "") + "\n")


def kept_run(file: Path, make: Callable[[], Run]) -> Run:
    if not file.exists():
        file.write_text(make().model_dump_json())
    return Run.model_validate_json(file.read_text())
