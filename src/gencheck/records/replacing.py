"""Which of the user's files may be written over: only one of gencheck's own, by another of its kind."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gencheck.records.errors import GencheckError
from gencheck.records.files import STANDARD_OUTPUT, is_a_stream

_HEAD_BYTES = 2**16
_FORMAT = r'(?=.*"format"\s*:\s*\d)'
# By how each starts, also after an editor or jq has saved it again.
_KINDS = {
    "out": ("run file", rf'\{{{_FORMAT}(?=.*"verdict"\s*:)(?=.*"findings"\s*:)'),
    "html": ("HTML report", r"<!doctype html>.*<title>gencheck: "),
    "markdown": ("Markdown report", r"# (PASS|FAIL|INCONCLUSIVE): "),
    "junit": ("JUnit file", r'<\?xml[^>]*>\s*<testsuites>\s*<testsuite name="gencheck '),
    "baseline": ("baseline", rf'\{{{_FORMAT}(?=.*"is_chat_model"\s*:)'),
}


def head_of(path: str) -> str:
    """Empty if there is nothing to lose."""
    if is_a_stream(path) or not Path(path).exists():
        return ""
    try:
        with Path(path).open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise GencheckError(f"Cannot tell what {path} holds ({error.strerror}); write to another file.") from None
    return head.decode("utf-8-sig", "replace").lstrip() or "?" * (len(head) == _HEAD_BYTES)


def kind_of(path: str) -> str | None:
    head = head_of(path)
    return next((kind for kind, (_, start) in _KINDS.items() if re.match(start, head, re.S)), None)


def require_replaceable(path: str, kind: str | None) -> None:
    """With no kind it is a log, which is added to, and so may be anything but one of gencheck's files."""
    if head_of(path) and (found := kind_of(path)) != kind:
        what = f"is a gencheck {_KINDS[found][0]}" if found else f"is no gencheck {_KINDS[kind or ''][0]}"
        raise GencheckError(f"{path} {what}, and would be lost; write to another file, or delete it first.")


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Under any name, and whether or not it exists yet. `first` may be - for standard input."""
    with suppress(OSError, ValueError):
        status = os.fstat(sys.stdin.fileno()) if first == STANDARD_OUTPUT else Path(first).stat()
        return os.path.samestat(status, Path(second).stat())
    return first != STANDARD_OUTPUT and os.path.realpath(first) == os.path.realpath(second)


def require_apart(path: str, inputs: Iterable[str | os.PathLike[str] | None]) -> None:
    if not is_a_stream(path) and any(name and is_same_file(name, path) for name in inputs):
        raise GencheckError(f"{path} is also an input or a log, and would be lost; write to another file.")
