"""Keeps, with the replies that a report may show, the prompt and what the reference thought of each token."""

import codecs
from collections.abc import Sequence

import numpy as np

from gencheck.checks.chat.rendering import rendering_of
from gencheck.records.exchange import OWN_CASE, ScoredToken
from gencheck.records.finding import Finding
from gencheck.records.scores import Scores
from gencheck.scorers.base import Scorer
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.observations import Observations

_MOST_REPLIES, _PER_FINDING = 60, 8
_MOST_TOKENS = 2048
_ALTERNATIVES = 3


def annotate(findings: Sequence[Finding], inputs: Observations) -> None:
    for exchange in [exchange for exchange in inputs.exchanges if exchange.check == OWN_CASE][:_MOST_REPLIES]:
        exchange.rendering = rendering_of(inputs, exchange)
    for side in inputs.sides if inputs.knows_the_model else ():
        _add_tokens(findings, side)


def _add_tokens(findings: Sequence[Finding], inputs: Observations) -> None:
    scorer = inputs.reference
    named = [name for finding in findings for name in finding.exchanges[:_PER_FINDING]]
    wanted = list(dict.fromkeys([*named, *(exchange.id for exchange in inputs.main_replies)]))[:_MOST_REPLIES]
    shown = [e for e in inputs.exchanges if e.id in wanted and inputs.covers(e) and not e.is_redacted]
    for exchange, declared, assumed in zip(
        shown, *scorer.score_under(shown, [NO_FAULT, inputs.hypothesis]), strict=True
    ):
        if declared:
            exchange.tokens = _tokens(scorer, declared, assumed if inputs.hypothesis != NO_FAULT else None)


def _tokens(scorer: Scorer, declared: Scores, assumed: Scores | None) -> list[ScoredToken]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    margins, chances = declared.margins, np.exp(declared.top_logits[:, :_ALTERNATIVES] - declared.log_total[:, None])
    other_margins = assumed.margins if assumed else margins
    tokens = []
    for row, token in enumerate(declared.output[:_MOST_TOKENS]):
        is_known = bool(declared.usable[row])
        best = zip(declared.top_ids[row].tolist(), chances[row].tolist(), strict=False)
        tokens.append(
            ScoredToken(
                text=decoder.decode(scorer.piece(token)),
                margin=round(float(margins[row]), 2) if is_known else None,
                margin_under_cause=round(float(other_margins[row]), 2) if assumed and assumed.usable[row] else None,
                expected=[(scorer.text([rival]), round(chance, 3)) for rival, chance in best] if is_known else [],
                end=token in scorer.end_tokens,
            )
        )
    return tokens
