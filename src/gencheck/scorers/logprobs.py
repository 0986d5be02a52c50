"""Puts an engine's logprobs beside the rows of the reference's scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

import numpy as np

from gencheck.records.exchange import RAW_LOGPROBS, Exchange, TokenLogprob
from gencheck.records.request import NEUTRAL
from gencheck.records.scores import NO_TOKEN, Floats, Ints, Scores
from gencheck.stats.mismatch import compared_width, logprob_factor, with_factor

IdOf = Callable[[str], int | None]

# Engines write "no chance" as -9999, -3.4e38 and the like.
_LOWEST_LOGPROB = -1000


def has_rivals(exchange: Exchange) -> bool:
    return any(len(_known(entry)) > 1 for entry in exchange.reply.logprobs or ())


def _known(entry: TokenLogprob) -> list[tuple[str, float]]:
    return [(text, value) for text, value in entry.best if value > _LOWEST_LOGPROB]


def tokens_listed(exchange: Exchange, id_of: IdOf) -> list[int]:
    """Those of its logprobs that have a text."""
    return [token for entry in exchange.reply.logprobs or () if (token := id_of(entry.text)) is not None]


def _by_row(entries: Sequence[TokenLogprob], scores: Scores, id_of: IdOf) -> Iterator[tuple[int, TokenLogprob]]:
    """Engines leave out the entries of special tokens and of parts of a character."""
    matcher = SequenceMatcher(None, scores.output, [id_of(entry.text) for entry in entries], autojunk=False)
    for first_row, first_entry, count in matcher.get_matching_blocks():
        yield from enumerate(entries[first_entry : first_entry + count], first_row)


def table_of(entries: Sequence[TokenLogprob], scores: Scores, id_of: IdOf) -> tuple[Ints, Floats]:
    """Ids and logprobs for each row."""
    shape = len(scores.tokens), compared_width(scores.top_ids.shape[1])
    ids, values = np.full(shape, NO_TOKEN), np.full(shape, np.nan, np.float32)
    for row, entry in _by_row(entries, scores, id_of):
        best = [(id_of(text), value) for text, value in _known(entry)[: shape[1]]]
        listed = [token for token, _ in best]
        for column, (token, value) in enumerate(best):
            if token is not None and listed.count(token) == 1:  # Two tokens may print alike.
                ids[row, column], values[row, column] = token, value
    return ids, values


def chosen_by_row(scores: Scores, exchange: Exchange, id_of: IdOf) -> Floats:
    """NaN where there is none."""
    values = np.full(len(scores.tokens), np.nan, np.float32)
    for row, entry in _by_row(exchange.reply.logprobs or (), scores, id_of):
        if entry.logprob is not None and entry.logprob > _LOWEST_LOGPROB:
            values[row] = entry.logprob
    return values


def with_chosen_logprobs(scores: Scores, exchange: Exchange, id_of: IdOf) -> Scores:
    """Only where they are those before the sampler. A logprob of 0 is one after it."""
    settings = exchange.request.settings
    is_cut = any(getattr(settings, name) not in (None, NEUTRAL[name]) for name in ("top_k", "top_p", "min_p"))
    are_raw = exchange.notes.get(RAW_LOGPROBS) or (settings.temperature in (0, 1) and not is_cut)
    if not exchange.reply.logprobs or settings.penalised or not are_raw:
        return scores
    values = chosen_by_row(scores, exchange, id_of)
    return replace(scores, chosen_logprobs=np.where(values == 0, np.nan, values))


def with_logprobs(scores: Scores, exchange: Exchange, table: tuple[Ints, Floats]) -> Scores:
    """For a sampled reply, engines give them before the temperature or after it."""
    raw, temperature = replace(scores, logprob_ids=table[0], logprobs=table[1]), exchange.request.settings.temperature
    if temperature in (None, 0, 1):
        return raw
    return min(raw, with_factor(raw, temperature or 1), key=lambda form: abs(np.log(logprob_factor([form]) + 1e-9)))


def without_penalised(before: Scores, after: Scores) -> Scores:
    """Engines give logprobs before a penalty or after it, so the tokens that it lowers are not compared."""
    if before.logprobs is None or before.logprob_ids is None:
        return replace(after, chosen_logprobs=None)
    ids = before.logprob_ids
    is_kept = before.logits_of(ids) == after.logits_of(ids)
    return replace(after, logprobs=np.where(is_kept, before.logprobs, np.nan))
