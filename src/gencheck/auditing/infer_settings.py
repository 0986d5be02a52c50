"""What saved output does not say is estimated from the tokens, not assumed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gencheck.model.prompts import as_chat_if_plain
from gencheck.records.exchange import Exchange
from gencheck.scorers.base import Scorer
from gencheck.stats.budget import LIKELIER
from gencheck.stats.excess import excess
from gencheck.stats.noise import Choices, fit_noise

_SAMPLE = 8
# Below this, sampling cannot be told from rounding, and need not be.
_GREEDY_NOISE = 0.25


def infer_settings(exchanges: Sequence[Exchange], scorer: Scorer, *, raw: bool) -> None:
    card = scorer.card
    assert card
    for exchange in exchanges:
        if exchange.reply.token_ids and not exchange.reply.message.in_words:
            exchange.reply.text = card.vocabulary.decode(exchange.reply.token_ids, keep_special=False)
    if card.template and not raw:
        _infer_form([e for e in exchanges if e.request.prompt and not e.check], scorer)
    unknown = [e for e in exchanges if e.request.settings.temperature is None and not e.greedy and not e.check]
    if _are_all_greedy(scorer, unknown[:_SAMPLE]) and _are_all_greedy(scorer, unknown):
        for exchange in unknown:
            exchange.notes["seems_greedy"] = True


def _are_all_greedy(scorer: Scorer, exchanges: Sequence[Exchange]) -> bool:
    """In a mixture none counts as greedy, since a sampled reply may look it by chance."""
    replies = [scorer.noise_rows(scores) for scores in scorer.score(list(map(_as_greedy, exchanges))) if scores]
    if not len(pooled := Choices.of(replies)) or fit_noise(pooled).scale >= _GREEDY_NOISE:
        return False
    # It errs towards "sampled", under which no token is wrong for being second best.
    return bool(
        (excess([replace(reply, logprobs=None) for reply in replies], _GREEDY_NOISE).by_reply < LIKELIER.nats).all()
    )


def _as_greedy(exchange: Exchange) -> Exchange:
    """A copy that is scored without the costly tail."""
    return exchange.model_copy(update={"notes": {**exchange.notes, "seems_greedy": True}})


def _choices(scorer: Scorer, exchanges: Sequence[Exchange]) -> Choices:
    return Choices.of([scorer.noise_rows(scores) for scores in scorer.score(exchanges) if scores])


def _infer_form(exchanges: list[Exchange], scorer: Scorer) -> None:
    """A saved prompt may be what the model saw, or a user's message that the engine put in the template."""
    plain = [e for e in exchanges if as_chat_if_plain(e.request, scorer.card) is not e.request]
    plain = [exchange for exchange in plain if not exchange.notes.get("echoes_prompt")]
    as_raw = [_as_greedy(exchange) for exchange in plain[:_SAMPLE]]
    as_chat = [e.model_copy(update={"request": as_chat_if_plain(e.request, scorer.card)}) for e in as_raw]
    raw_cost, chat_cost = (np.minimum(_choices(scorer, form).margins, 8).sum() for form in (as_raw, as_chat))
    if chat_cost < raw_cost:
        for exchange in plain:
            exchange.request = as_chat_if_plain(exchange.request, scorer.card)
