"""Where two replies to one request fork, and whether noise can explain that."""

import numpy as np

from gencheck.records.exchange import Exchange
from gencheck.records.scores import Scores
from gencheck.scorers.observations import Observations


def row_at(inputs: Observations, exchange: Exchange, scores: Scores, character: int) -> int:
    """The token that writes this character of the reply, or the row after the last."""
    pieces = [inputs.reference.piece(token) for token in scores.output]
    text = exchange.reply.text
    stripped = max(0, b"".join(pieces).find(text[:8].encode("utf-8", "replace")))
    offset = stripped + len(text[:character].encode("utf-8", "replace"))
    return int(np.searchsorted(np.cumsum([len(piece) for piece in pieces]), offset, side="right"))


def is_decided_at(inputs: Observations, exchange: Exchange, character: int) -> bool:
    """Whether the model leaves no doubt about this character, so that no healthy engine writes another."""
    scores = inputs.scores(exchange)
    if scores is None:
        return False
    first, last = (min(row_at(inputs, exchange, scores, character + step), scores.count) for step in (0, 1))
    rows = slice(first, max(first + 1, last))
    leads = scores.top_logits[rows, 0] - scores.top_logits[rows, 1]
    return scores.knows(last) and bool(
        (leads > inputs.calibration.decisive_margin).all() and (scores.margins[rows] == 0).all()
    )
