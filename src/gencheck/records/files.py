"""Reading and writing the files that gencheck owns, and the text files that users bring."""

import errno
import json
import math
import os
import re
import stat
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import webencodings
from pydantic import ValidationError

from gencheck.records.base import Record
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.image_table import with_image_table, without_image_table
from gencheck.records.run import FORMAT, Run
from gencheck.records.secrets import without_keys_within
from gencheck.records.upgrade import upgraded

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


def require_readable(*paths: str | os.PathLike[str] | None) -> None:
    """Without opening them, since one may be a pipe."""
    for path in (path for path in paths if path and path != STANDARD_OUTPUT):
        if os.path.isdir(path) or not os.access(path, os.R_OK):  # noqa: PTH112 - never raises
            code = errno.EISDIR if os.path.isdir(path) else errno.EACCES if os.access(path, os.F_OK) else errno.ENOENT  # noqa: PTH112
            raise GencheckError(f"Cannot read {path} ({os.strerror(code)}); check the path.")


def require_writable(path: str | Path) -> None:
    """Fails before a long run, not after it."""
    if (place := Path(path)) == Path(STANDARD_OUTPUT):
        return
    needed = [place] if is_a_stream(path) else [place.resolve().parent, *[place] * place.exists()]
    if place.is_dir() or not place.parent.is_dir() or not all(os.access(each, os.W_OK) for each in needed):
        raise GencheckError(f"Cannot write {path}; name a file in a folder that exists and is writable.")


def is_a_stream(path: str | Path) -> bool:
    """It cannot be replaced. /dev/stdout is a regular file when the shell redirects it to one."""
    place = Path(path)
    is_named_so = re.fullmatch(r"-|/dev/(std(out|err)|fd/\d+)|/proc/\w+/fd/\d+", str(path))
    return bool(is_named_so or (place.exists() and not place.is_file()))


def open_privately(path: str, flags: int) -> int:
    """An opener by which a new file is its owner's alone."""
    return os.open(path, flags, 0o600)


def write_atomically(path: str | Path, text: str, *, is_private: bool = False) -> None:
    """A file that exists keeps its mode and its owner."""
    place, content = Path(path), text.encode("utf-8", "backslashreplace")
    if path == STANDARD_OUTPUT:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
        return
    try:
        if is_a_stream(path):
            with place.open("ab") as stream:
                stream.write(content)
            return
        place = place.resolve()
        draft, old = place.with_name(f".gencheck-{uuid.uuid4().hex}.tmp"), place.stat() if place.exists() else None
        try:
            with open(draft, "xb", opener=open_privately if is_private or old else None) as file:
                file.write(content)
            if old:
                with suppress(OSError, AttributeError):
                    os.chown(draft, old.st_uid, old.st_gid)
                draft.chmod(stat.S_IMODE(old.st_mode))
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GencheckError(f"Cannot write {path} ({error.strerror}); choose another place.") from None


def save_record(record: Record, path: str | Path, *, is_private: bool = False) -> None:
    # The json module escapes lone surrogates, on which pydantic's own writer raises.
    fields = _finite(without_keys_within(record.model_dump()))
    if isinstance(record, Run) and any(exchange.request.images for exchange in record.exchanges):
        fields = with_image_table(fields)
    lines = [f"{json.dumps(name)}: {_one_item_a_line(value)}" for name, value in fields.items()]
    write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n", is_private=is_private)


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
    return upgraded(parse_record(Run, fields, source=source, what="run file", marker="verdict", newest=FORMAT))


def load_run(path: str | Path) -> Run:
    return parse_run(read_json(path), path)
