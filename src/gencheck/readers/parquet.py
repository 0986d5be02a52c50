"""Parquet, a few rows at a time."""

import io
from collections.abc import Iterator

from gencheck.readers.base import MAX_DOCUMENT_CHARS, Unreadable, Value
from gencheck.readers.text_files import Bytes
from gencheck.records.errors import first_line

MAGIC = b"PAR1"

_ROWS_AT_ONCE = 256


def rows_of(file: Bytes) -> Iterator[Value]:
    import pyarrow
    import pyarrow.parquet

    # Its index is at its end, which a pipe cannot reach.
    source = file if file.seekable() else io.BytesIO(file.read(MAX_DOCUMENT_CHARS))
    try:
        batches = pyarrow.parquet.ParquetFile(source, buffer_size=2**20).iter_batches(_ROWS_AT_ONCE, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from (Value(number, row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Unreadable(f"it is cut off or damaged: {first_line(error, 80)}") from None
