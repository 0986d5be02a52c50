"""Excerpts of a reply, with the place marked that shows a fault."""

import codecs
from collections.abc import Sequence

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.finding import Spot
from gencheck.records.scores import NO_TOKEN, Scores
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.scorers.observations import Observations

_CONTEXT_CHARACTERS = 120
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def spot_at(inputs: Observations, exchange: Exchange, scores: Scores, row: int) -> Spot:
    piece, output, best = inputs.reference.piece, scores.output, int(scores.top_ids[row, 0])
    before, marked, after = (b"".join(map(piece, part)) for part in (output[:row], output[row:][:1], output[row:][1:]))
    # A token may be a part of a character, so the mark widens to whole ones.
    before, begun = _without_unfinished_character(before)
    rest = after.lstrip(_CONTINUATION_BYTES)
    marked = begun + marked + after[: len(after) - len(rest)]
    differs = best != scores.tokens[row] or scores.tokens[row] == NO_TOKEN
    return Spot(
        exchange=exchange.id,
        before=before.decode("utf-8", "replace")[-_CONTEXT_CHARACTERS:],
        marked=marked.decode("utf-8", "backslashreplace"),
        after=rest.decode("utf-8", "replace")[:_CONTEXT_CHARACTERS],
        expected=(begun + piece(best)).decode("utf-8", "backslashreplace") if differs else None,
    )


def worst_spot(
    inputs: Observations, exchanges: Sequence[Exchange], hypothesis: Hypothesis | None = None
) -> Spot | None:
    """Where the clearest disagreement starts."""
    spots = []
    for exchange, scores in inputs.scored(exchanges, hypothesis):
        margins = np.where(inputs.reference.noise_rows(scores).usable, scores.margins, 0)
        row = int(np.argmax(margins >= 0.7 * margins.max()))
        spots.append((float(margins[row]), exchange, scores, row))
    worst = max(spots, key=lambda spot: spot[0], default=None)
    return spot_at(inputs, *worst[1:]) if worst and worst[0] > 0 else None


def _without_unfinished_character(data: bytes) -> tuple[bytes, bytes]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(data)
    unfinished, _ = decoder.getstate()
    return data.removesuffix(unfinished), unfinished


def text_spot(exchange: Exchange, start: int, end: int, expected: str | None = None, text: str | None = None) -> Spot:
    """`text` is another part of the reply than its content."""
    text = exchange.reply.text if text is None else text
    shown_end = min(end, start + _CONTEXT_CHARACTERS)
    return Spot(
        exchange=exchange.id,
        before=text[:start][-_CONTEXT_CHARACTERS:],
        marked=text[start:shown_end],
        after=text[shown_end:][:_CONTEXT_CHARACTERS],
        expected=expected,
    )
