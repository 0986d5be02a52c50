"""The files that a run can be written to. Every run leaves gencheck through here, so keys are hidden here."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from itertools import combinations

from gencheck.records.errors import GencheckError, NotWritten
from gencheck.records.files import STANDARD_OUTPUT, is_a_stream, require_writable, save_record, write_atomically
from gencheck.records.replacing import is_same_file, require_apart, require_replaceable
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

    @property
    def without_streams(self) -> "Outputs":
        """Those that can be written more than once."""
        return Outputs({name: path for name, path in self.paths.items() if not is_a_stream(path)}, self.redact)

    def of(self, judge: Callable[[], Run], inputs: Sequence[str | os.PathLike[str] | None] = ()) -> Run:
        """Writes the run, or why there is none. An earlier pass is gone even if gencheck is killed.

        No file is touched before this, so the arguments have to be checked first.
        """
        self.require_harmless(inputs)
        self._withdraw_earlier_reports()
        try:
            run = without_api_keys(judge())
        except GencheckError as error:
            with suppress(NotWritten):
                self.write(without_api_keys((error.run or _without_a_verdict(str(error))).ended_by(error)))
            raise
        self.write(run)
        return run

    def require_harmless(self, inputs: Sequence[str | os.PathLike[str] | None]) -> None:
        if list(self.paths.values()).count(STANDARD_OUTPUT) > 1:
            raise GencheckError("Two reports would be written to standard output; give one of them a file.")
        for first, second in combinations(self.without_streams.paths.values(), 2):
            if is_same_file(first, second):
                raise GencheckError(f"Two reports would be written to {first}; give each its own file.")
        for name, path in self.paths.items():
            require_writable(path)
            require_apart(path, inputs)
            require_replaceable(path, name)

    def _withdraw_earlier_reports(self) -> None:
        for name, path in self.without_streams.paths.items():
            if os.access(path, os.F_OK):
                try:
                    _write(_without_a_verdict(_UNFINISHED), name, path, is_private=False)
                except GencheckError:  # Even a full disk can empty a file.
                    with suppress(OSError):
                        os.truncate(path, 0)

    def write(self, run: Run) -> None:
        """One that fails does not keep the others from being written."""
        shown, problems = redacted(run) if self.redact else run, []
        for name, path in self.paths.items():
            try:
                _write(shown, name, path, is_private=run.holds_own_text and not self.redact)
            except GencheckError as error:
                problems.append(str(error))
            except OSError as error:
                problems.append(f"Cannot write to standard output ({error.strerror}); name a file.")
        if problems:
            raise NotWritten(" ".join(problems), run)


def _write(run: Run, name: str, path: str, *, is_private: bool) -> None:
    if name == "out":
        save_record(run, path, is_private=is_private)
    else:
        write_atomically(path, import_module(f"gencheck.reports.{name}").render(run), is_private=is_private)


def _without_a_verdict(reason: str) -> Run:
    return Run(
        reason=reason, checks=[CheckResult(name="coverage", status="skipped", inconclusive=True, note="0 of 0 judged")]
    )
