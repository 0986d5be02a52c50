"""Places at which the engine went wrong, and at which any healthy engine of its precision writes the same text."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gencheck.checks import end_token
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.records.scores import Scores
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.observations import Observations
from gencheck.stats.thresholds import SURE_FLOOR, SURE_LIMITS

_TOKENS_AFTER_THE_END, _LONGEST_LEAD_IN = 6, 8


class Place(NamedTuple):
    request: Request
    expected: str
    """Its whole reply."""
    lead: float
    """Of the expected token, in logits."""
    is_from_the_start: bool
    """Otherwise the request is a raw prompt that holds the reply so far."""


def sure_places(inputs: Observations, finding: Finding, exchange: Exchange) -> Iterator[Place]:
    scores, request = inputs.scores(exchange, NO_FAULT), exchange.request
    if not scores or not exchange.greedy or request.constrained or request.settings.penalised:
        return
    leads = scores.top_logits[:, 0] - scores.top_logits[:, 1]
    is_sure = leads > SURE_LIMITS * inputs.calibration.precision_limit + SURE_FLOOR
    is_right = is_sure & scores.usable & (scores.tokens == scores.top_ids[:, 0])
    for row in (row for row in _wrong_rows(inputs, finding, exchange, scores) if is_sure[row] and scores.knows(row)):
        first = int(max(np.flatnonzero(~is_right[:row]), default=-1)) + 1
        if first == 0 and exchange.reply.reasoning is None and not exchange.reply.calls:
            yield from _place(inputs, request, scores, slice(0, row), is_from_the_start=True)
        elif prompt := inputs.reference.prompt_up_to(exchange, scores, first := max(first, row - _LONGEST_LEAD_IN)):
            yield from _place(
                inputs, Request.raw(prompt, temperature=0), scores, slice(first, row), is_from_the_start=False
            )


def _wrong_rows(inputs: Observations, finding: Finding, exchange: Exchange, scores: Scores) -> list[int]:
    if CATALOGUE[finding.id].topic == "Stopping":
        problem = end_token.stop_problem(inputs, exchange, scores)
        return [problem.row] if problem and problem.id[:3] == finding.id[:3] else []
    wrong = inputs.reference.noise_rows(scores).usable & (scores.tokens != scores.top_ids[:, 0])
    if finding.is_cause and inputs.hypothesis != NO_FAULT and (assumed := inputs.scores(exchange)):
        wrong &= assumed.margins < scores.margins / 2
    return np.flatnonzero(wrong).tolist()


def _place(
    inputs: Observations, request: Request, scores: Scores, rows: slice, *, is_from_the_start: bool
) -> Iterator[Place]:
    best, tokens = int(scores.top_ids[rows.stop, 0]), scores.output[rows]
    ends = best in inputs.end_tokens
    expected = inputs.reference.text(tokens if ends else [*tokens, best])
    # Servers trim white space and hide special tokens.
    if (
        expected.strip()
        and "\ufffd" not in expected
        and "<" not in expected
        and (ends or inputs.reference.piece(best).strip())
    ):
        limit = len(tokens) + (_TOKENS_AFTER_THE_END if ends else 1)
        lead = float(scores.top_logits[rows.stop, 0] - scores.top_logits[rows.stop, 1])
        yield Place(request.but(max_tokens=limit, logprobs=None, top_logprobs=None), expected, lead, is_from_the_start)
