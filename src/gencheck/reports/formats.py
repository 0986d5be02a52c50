"""The files that a run can be written to. Every run leaves gencheck through here, so keys are hidden here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from os import PathLike
from pathlib import Path

from gencheck.records.errors import GencheckError
from gencheck.records.files import STANDARD_OUTPUT, require_writable, save_record, write_atomically
from gencheck.records.run import CheckResult, Run
from gencheck.reports.keys import without_api_keys
from gencheck.reports.redaction import redacted

# `out` is the run file. Each of the others is a module here with `render(run)`.
FORMATS = ("out", "html", "markdown", "junit")
_UNFINISHED = "gencheck did not finish."


@dataclass(frozen=True)
class Outputs:
    paths: dict[str, str] = field(default_factory=dict)
    redact: bool = False

    def __post_init__(self) -> None:
        for path in self.paths.values():
            require_writable(path)
        if list(self.paths.values()).count(STANDARD_OUTPUT) > 1:
            raise GencheckError("Two reports would be written to standard output; give one of them a file.")
        if twice := next((file for file in self._files if self._files.count(file) > 1), None):
            raise GencheckError(f"Two reports would be written to {twice}; give each its own file.")

    @property
    def _files(self) -> list[Path]:
        """Without pipes and devices."""
        named = (Path(path) for path in self.paths.values() if path != STANDARD_OUTPUT)
        return [path.resolve() for path in named if path.is_file() or not path.exists()]

    @property
    def without_streams(self) -> "Outputs":
        """Those that can be written more than once."""
        return Outputs({name: path for name, path in self.paths.items() if not _is_a_stream(path)}, self.redact)

    def refuse_to_replace(self, inputs: Sequence[str | PathLike[str] | None]) -> None:
        for name in inputs:
            if name and Path(name).resolve() in self._files:
                raise GencheckError(f"{name} is also an input or a log, and would be lost; write to another file.")

    def of(self, judge: Callable[[], Run]) -> Run:
        """Writes the run, or why there is none. An earlier pass is gone even if gencheck is killed."""
        files = {name: path for name, path in self.without_streams.paths.items() if Path(path).is_file()}
        Outputs(files).write(_without_a_verdict(_UNFINISHED))
        try:
            run = without_api_keys(judge())
        except GencheckError as error:
            self.write(without_api_keys((error.run or _without_a_verdict(str(error))).ended_by(error)))
            raise
        self.write(run)
        return run

    def write(self, run: Run) -> None:
        shown = redacted(run) if self.redact else run
        for name, path in self.paths.items():
            if name == "out":
                save_record(shown, path)
            else:
                write_atomically(path, import_module(f"gencheck.reports.{name}").render(shown))


def _is_a_stream(path: str) -> bool:
    """/dev/stdout is a regular file when the shell redirects it to one."""
    return path == STANDARD_OUTPUT or path.startswith(("/dev/", "/proc/"))


def _without_a_verdict(reason: str) -> Run:
    return Run(
        reason=reason, checks=[CheckResult(name="coverage", status="skipped", inconclusive=True, note="0 of 0 judged")]
    )
