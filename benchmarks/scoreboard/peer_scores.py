"""What each peer makes of the greedy replies of a run. It has the same weights as gencheck."""

import time
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.scoreboard import infer_check
from benchmarks.scoreboard.reference_replies import reference_replies
from benchmarks.scoreboard.results import PeerScore, tokens_of
from benchmarks.scoreboard.top_five import TopFive
from gencheck.checks.served_file import served_weights
from gencheck.engines.base import Engine
from gencheck.model.card import read_card
from gencheck.options import Options
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.request import NEUTRAL
from gencheck.records.run import Run
from gencheck.records.scores import Floats, Scores
from gencheck.reference.options import ReferenceOptions
from gencheck.reference.replay import Reference
from gencheck.scorers.local import LocalScorer, load_reference

PEERS = EXACT_MATCH, INFER_CHECK, TOP_FIVE, TOKEN_DIFR, KL = (
    "Exact match",
    "infer-check",
    "Top five",
    "Token-DiFR",
    "KL divergence",
)
_CLIPS = (0.5, 1, 2, 5, 10, float("inf"))
_USUAL_SETTINGS = {"temperature", "max_tokens", "stream", "logprobs", "top_logprobs"}

Scored = tuple[dict[str, dict[str, float]], float]
"""The statistics of some peers, and the seconds that their reference took."""


def score(engine: Engine, run: Run, options: Options, *, by_text: bool) -> dict[str, PeerScore]:
    if not (exchanges := list(filter(_is_for_the_peers, run.exchanges))):
        return {}
    card, tokens = read_card(str(run.model)), sum(map(tokens_of, exchanges))
    waited = sum(exchange.reply.seconds or 0 for exchange in exchanges)
    uses_the_source = run.finding("weights") or card.gguf or card.miniature  # A miniature's file is not quantised.
    weights = options.weights or (None if uses_the_source else served_weights(run.engine))
    wanted = ReferenceOptions(max_memory=options.max_memory, weights=str(weights) if weights else None)
    started = time.perf_counter()
    reference = load_reference(card, wanted, Listener())
    waited += time.perf_counter() - started
    scored = [by_replay(reference, exchanges)]
    if by_text:
        scored.append(_by_text(reference, TopFive(engine, card), exchanges))
    return {
        peer: PeerScore(
            statistics={name: float(f"{value:.4g}") for name, value in statistics.items()},
            tokens=tokens,
            seconds=round(waited + seconds, 1),
        )
        for peers, seconds in scored
        for peer, statistics in peers.items()
    }


def _is_for_the_peers(exchange: Exchange) -> bool:
    """Plain greedy requests that the report shows: the built-in probes, and those in which gencheck found a fault."""
    request = exchange.request
    unusual = {name for name, value in request.settings.given().items() if value != NEUTRAL.get(name)}
    is_plain = request.is_plain and not request.images and unusual <= _USUAL_SETTINGS
    return bool(exchange.tokens) and exchange.greedy and is_plain


def _by_text(reference: Reference, top_five: TopFive, exchanges: Sequence[Exchange]) -> Scored:
    references, seconds = reference_replies(reference, [exchange.request for exchange in exchanges])
    pairs = list(zip(exchanges, references, strict=True))
    decode = top_five.card.vocabulary.decode
    texts = [(decode(expected.ids, keep_special=False).strip(), e.reply.text.strip()) for e, expected in pairs]
    compared = infer_check.compare(texts)
    return {
        EXACT_MATCH: {"share of replies that differ": fmean(expected != seen for expected, seen in texts)},
        INFER_CHECK: {
            "failure rate": fmean(each.is_failure for each in compared),
            "flip rate": fmean(each.answer_flipped for each in compared),
            "mean similarity": -fmean(each.similarity for each in compared),
        },
        TOP_FIVE: {"share of far forks": fmean(not top_five.holds(*pair) for pair in pairs)},
    }, seconds


def by_replay(reference: Reference, exchanges: Sequence[Exchange]) -> Scored:
    started = time.perf_counter()
    replies = list(filter(None, LocalScorer(reference, Listener()).score(exchanges)))
    seconds = time.perf_counter() - started
    margins = [margin for reply in replies for margin in reply.margins[reply.usable].tolist()] or [0.0]
    peers = {TOKEN_DIFR: {f"clipped at {clip}": fmean(min(margin, clip) for margin in margins) for clip in _CLIPS}}
    if divergences := [value for reply in replies for value in _divergences(reply)]:
        peers[KL] = {"mean": fmean(divergences), "median": float(np.median(divergences))}
    return peers, seconds


def _divergences(reply: Scores) -> list[float]:
    if reply.logprobs is None or reply.logprob_ids is None:
        return []
    given = np.isfinite(reply.logprobs) & reply.usable[:, None]
    rows = zip(reply.logprobs, reply.logits_of(reply.logprob_ids), given, strict=True)
    return [divergence(engine[known], reference[known]) for engine, reference, known in rows if known.sum() > 1]


def divergence(engine: ArrayLike, reference: ArrayLike) -> float:
    """KL of the engine from the reference, each normalised over the tokens that are given."""

    def normalised(logits: ArrayLike) -> Floats:
        return np.asarray(logits, float) - np.logaddexp.reduce(np.asarray(logits, float))

    return float(np.exp(normalised(engine)) @ (normalised(engine) - normalised(reference)))
