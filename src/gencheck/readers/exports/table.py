"""Every export. The first that recognises a record reads it."""

from functools import lru_cache

from gencheck.readers.exports import frames, harnesses, opentelemetry, tracers
from gencheck.readers.exports.base import Export, Record

EXPORTS = (
    harnesses.LM_EVAL,
    harnesses.MT_BENCH,
    harnesses.CHAT_TREE,
    harnesses.BFCL,
    harnesses.VLLM_BENCHMARK,
    tracers.LANGFUSE_TRACE,
    tracers.LANGFUSE,
    tracers.LITELLM,
    tracers.UNFINISHED_IN_A_BATCH,
    opentelemetry.OTLP,
    opentelemetry.SPAN,
    frames.BY_ROWS,
    frames.BY_COLUMNS,
)


@lru_cache(maxsize=256)
def _possible(names: tuple[object, ...]) -> list[Export]:
    return [export for export in EXPORTS if not export.signs or any(sign in names for sign in export.signs)]


def export_of(record: Record) -> Export | None:
    for export in _possible(tuple(record)):
        if export.recognises(record):
            return export
    return None
