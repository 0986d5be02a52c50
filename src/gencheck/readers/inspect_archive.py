"""Inspect's .eval: a zip file with one JSON file for each sample."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator

from gencheck.readers.base import MAX_DOCUMENT_CHARS, Unreadable, Value
from gencheck.readers.text_files import Bytes
from gencheck.records.errors import first_line

MAGIC = b"PK\x03\x04"


def samples_of(file: Bytes) -> Iterator[Value]:
    try:
        with zipfile.ZipFile(file if file.seekable() else io.BytesIO(file.read(MAX_DOCUMENT_CHARS))) as archive:
            members = [
                each for each in archive.infolist() if each.filename.startswith("samples/") and not each.is_dir()
            ]
            if not members:
                raise Unreadable("it is a zip file with no samples; unpack it, or save it as JSONL, CSV or Parquet")
            for number, member in enumerate(members, 1):
                if member.file_size > MAX_DOCUMENT_CHARS:
                    raise Unreadable(f"a sample is over the limit of {MAX_DOCUMENT_CHARS // 2**20} MB")
                yield Value(number, json.loads(archive.read(member)))
    except (zipfile.BadZipFile, zlib.error, json.JSONDecodeError, UnicodeError, RuntimeError) as error:
        raise Unreadable(f"{first_line(error, 80)}; convert it with inspect log convert --to json") from None
