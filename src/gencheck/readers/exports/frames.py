"""A table that was saved column by column, as pandas and datasets do."""

from collections.abc import Iterator

from gencheck.readers.exports.base import Export, Record
from gencheck.readers.field_names import part_named


def _is_split(record: Record) -> bool:
    return isinstance(record.get("columns"), list) and isinstance(record.get("data"), list)


def _has_columns(record: Record) -> bool:
    """Each maps the same row labels to its cells. The labels are no field names."""
    first = next(iter(record.values()), None)
    if not isinstance(first, dict) or not first or any(map(part_named, first)):
        return False
    return all(isinstance(column, dict) and column.keys() == first.keys() for column in record.values()) and (
        any(map(part_named, record)) or all(str(label).isdecimal() for label in first)
    )


def _rows(record: Record) -> Iterator[Record]:
    if _is_split(record):
        return (dict(zip(record["columns"], row, strict=True)) for row in record["data"])
    return ({name: column[label] for name, column in record.items()} for label in next(iter(record.values())))


BY_ROWS = Export(["columns"], _is_split, _rows)
BY_COLUMNS = Export([], _has_columns, _rows)
