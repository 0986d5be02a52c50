"""Errors that reach the user as one sentence: the cause, then the next step."""

from typing import TYPE_CHECKING

from gencheck.records.secrets import without_keys

if TYPE_CHECKING:
    from gencheck.records.run import Run


class GencheckError(Exception):
    """gencheck could not run (exit status 2)."""

    run: "Run | None" = None
    """What had been collected by then."""

    def __init__(self, message: str) -> None:
        super().__init__(without_keys(message, words_too=True))


class NotWritten(GencheckError):
    """The run is whole, but one of its files could not be written."""

    run: "Run"

    def __init__(self, message: str, run: "Run") -> None:
        super().__init__(message)
        self.run = run


class NoSuchModel(GencheckError):
    """As against one that cannot be fetched just now."""


class EngineError(GencheckError):
    """This engine cannot be judged, though another version of it, or other flags, might be."""


class EngineLost(EngineError):
    """The engine cannot be reached, hangs, or no longer speaks its protocol."""


class UnreadableReply(EngineLost):
    """It was cut off, or has another shape. The engine may still answer a plainer request."""


class EngineDidNotStart(EngineError):
    """A server or library engine failed before it could take a request."""


def first_line(problem: object, limit: int = 200) -> str:
    """Someone else's message, cut down so that it fits inside one of our sentences."""
    lines = str(problem).strip().splitlines() or [type(problem).__name__]
    line = without_keys(lines[0], words_too=True).strip().rstrip(".")  # A key that is cut off could not be found.
    return line if len(line) <= limit else line[: limit - 1] + "…"
