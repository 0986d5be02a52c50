"""The files that a run can be written to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from os import PathLike
from pathlib import Path

from gencheck.records.errors import EngineError, GencheckError
from gencheck.records.files import require_writable, save_record, write_atomically
from gencheck.records.run import Run
from gencheck.reports.redaction import redacted

# `out` is the run file. Each of the others is a module here with `render(run)`.
FORMATS = ("out", "html", "markdown", "junit")


@dataclass(frozen=True)
class Outputs:
    paths: dict[str, str] = field(default_factory=dict)
    redact: bool = False

    def __post_init__(self) -> None:
        for path in self.paths.values():
            require_writable(path)

    def refuse_to_replace(self, inputs: Sequence[str | PathLike[str] | None]) -> None:
        for path in self.paths.values():
            if any(Path(path).resolve() == Path(name).resolve() for name in inputs if name):
                raise GencheckError(f"{path} is also an input, and would be lost; write to another file.")

    def write(self, run: Run) -> None:
        shown = redacted(run) if self.redact else run
        for name, path in self.paths.items():
            if name == "out":
                save_record(shown, path)
            else:
                write_atomically(path, import_module(f"gencheck.reports.{name}").render(shown))

    def of(self, judge: Callable[[], Run]) -> Run:
        """Writes the run, or what had been collected when it could not go on."""
        try:
            run = judge()
        except GencheckError as error:
            if error.run:
                self.write(error.run)
            elif "junit" in self.paths and isinstance(error, EngineError):  # CI would show nothing, or an earlier pass.
                Outputs({"junit": self.paths["junit"]}).write(Run(reason=str(error)))
            raise
        self.write(run)
        return run
