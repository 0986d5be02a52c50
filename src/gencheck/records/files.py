"""Reading and writing the files that gencheck owns, and the text files that users bring."""

import json
import math
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import webencodings
from pydantic import ValidationError

from gencheck.records.base import Record
from gencheck.records.coverage import JUDGED, SAVED_REPLIES, Coverage, group_of, reason_of_error
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.image_table import with_image_table, without_image_table
from gencheck.records.run import FORMAT, Run
from gencheck.records.secrets import without_keys_within

MAX_FILE_BYTES = 512 * 2**20
STANDARD_OUTPUT = "-"
LFS_POINTER = "version https://git-lfs.github.com/spec/"

Saved = TypeVar("Saved", bound=Record)


def read_text(path: str | Path, limit: int = MAX_FILE_BYTES) -> str:
    try:
        with Path(path).open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit
            content = b"" if too_large else file.read(limit + 1)
        if too_large or len(content) > limit:
            raise GencheckError(f"{path} is over the limit of {limit // 2**20} MB; split it.")
        if content.startswith(LFS_POINTER.encode()):
            raise GencheckError(f"{path} is a Git LFS pointer, not the file itself; run git lfs pull.")
        return webencodings.decode(content, "utf-8", "strict")[0].replace("\r\n", "\n")
    except OSError as error:
        raise GencheckError(f"Cannot read {path} ({error.strerror}); check the path.") from None
    except UnicodeDecodeError:
        raise GencheckError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8.") from None


def require_writable(path: str | Path) -> None:
    """Fails before a long run, not after it."""
    if (place := Path(path)) == Path(STANDARD_OUTPUT):
        return
    if place.is_dir() or not place.parent.is_dir() or not os.access(place if place.exists() else place.parent, os.W_OK):
        raise GencheckError(f"Cannot write {path}; name a file in a folder that exists and is writable.")


def write_atomically(path: str | Path, text: str) -> None:
    place = Path(path)
    content = text.encode("utf-8", "backslashreplace")
    if path == STANDARD_OUTPUT:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
        return
    try:
        if place.exists() and not place.is_file():  # A pipe or /dev/stdout must not be replaced.
            place.write_bytes(content)
            return
        place = place.resolve()
        draft = place.with_name(f".{place.name}.{os.getpid()}.tmp")
        try:
            draft.write_bytes(content)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GencheckError(f"Cannot write {path} ({error.strerror}); choose another place.") from None


def save_record(record: Record, path: str | Path, *, exclude_none: bool = False) -> None:
    # The json module escapes lone surrogates, on which pydantic's own writer raises.
    fields = _finite(without_keys_within(record.model_dump(exclude_none=exclude_none)))
    if isinstance(record, Run) and record.format_needed == FORMAT:
        fields = with_image_table(fields)
    lines = [f"{json.dumps(name)}: {_one_item_a_line(value)}" for name, value in fields.items()]
    write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def _one_item_a_line(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(json.dumps(item, separators=(",", ":")) for item in value) + "\n]"
    return json.dumps(value)


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else math.copysign(1e30, value)
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def parse_record(kind: type[Saved], fields: Any, *, source: object, what: str, marker: str, newest: int) -> Saved:
    """`marker` is a field that tells this kind of file from other JSON."""
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int) or marker not in fields:
        raise GencheckError(f"{source} is not a gencheck {what}; check the path.")
    if fields["format"] > newest:
        raise GencheckError(
            f"{source} has format {fields['format']}, newer than this gencheck reads; upgrade gencheck."
        )
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise GencheckError(f"{source} is a damaged {what} ({describe_invalid(error)}); write it again.") from None


def describe_invalid(error: ValidationError) -> str:
    problem = error.errors()[0]
    place, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
    return f"{place}: " * bool(place) + message[:1].lower() + message[1:]


def read_json(path: str | Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise GencheckError(f"{path} is not valid JSON ({first_line(error)}); check that it is whole.") from None


def parse_run(fields: Any, source: object) -> Run:
    fields = without_image_table(fields)
    run = parse_record(Run, fields, source=source, what="run file", marker="verdict", newest=FORMAT)
    for part in filter(None, (run, run.against)):
        if "coverage" not in part.model_fields_set:
            part.coverage = _coverage_of_an_earlier_release(part)
    return run


def _coverage_of_an_earlier_release(run: Run) -> Coverage:
    """Its file shows which requests were answered and which lines were unreadable, but not which were replayed."""
    counts = Counter((group_of(e), JUDGED if e.answered else reason_of_error(e.reply)) for e in run.exchanges)
    counts[SAVED_REPLIES, JUDGED] += max(0, run.replies - len(run.exchanges))
    more = re.fullmatch(r"and ([\d,]+) more", run.unreadable[-1]) if run.unreadable else None
    counts[SAVED_REPLIES, "unreadable"] += len(run.unreadable) + (int(more[1].replace(",", "")) - 1 if more else 0)
    return Coverage.of_counts(counts)


def load_run(path: str | Path) -> Run:
    return parse_run(read_json(path), path)
