"""The prompt that the model really saw: from the engine's own report where there is one, else by replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gencheck.causes.prompt_forms import bos_forms, template_forms, tokenizer_forms
from gencheck.causes.reported_prompt import as_reported, difference
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, edited_prompt
from gencheck.scorers.prompt_edits import FirstToken, Truncated, with_edits
from gencheck.stats import thresholds

_LIKELIEST = 3
_SIFTED_TOKENS, _DROPPED_BELOW_NATS = 12, -3
_FEWEST_CHATS = 3
_KEPT_AT_THE_START = (0, 4)
_INFERRED = "The engine's prompt is inferred: it is the closest of those tried, and the real wording may differ."


def _ids(card: ModelCard, exchange: Exchange, hypothesis: Hypothesis) -> list[int]:
    return with_edits(hypothesis.edits, card, exchange, card.prompt_ids(exchange.request))


def _plain(search: SearchRound) -> list[Exchange]:
    """The checks of tools and reasoning judge the prompts of the others."""
    return [exchange for exchange in search.exchanges if exchange.request.is_plain]


def _forms(search: SearchRound, card: ModelCard, limit: int | None = None) -> list[Cause]:
    """Those that change some prompt, each with the difference that it makes."""
    causes, seen = [], {tuple(tuple(_ids(card, e, search.current)) for e in _plain(search))}
    for family in (template_forms, bos_forms, tokenizer_forms):
        kept = []
        for cause in family(card):
            pairs = [
                (_ids(card, e, search.current), _ids(card, e, search.current + cause.change)) for e in _plain(search)
            ]
            if (prompts := tuple(tuple(after) for _, after in pairs)) not in seen:
                seen.add(prompts)
                expected, found = min((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: len(pair[0]))
                kept.append(replace(cause, prompts=difference(card, expected, found), notes=(_INFERRED,)))
        causes += kept[:limit]
    return causes


def _miscounted(search: SearchRound, card: ModelCard, hypothesis: Hypothesis) -> list[Exchange] | None:
    """The exchanges whose prompt the engine counts differently. None if it gives no counts to go by."""
    counted = [exchange for exchange in _plain(search) if exchange.reply.prompt_tokens]
    if not search.inputs.engine.counts_are_exact or len(counted) < max(2, len(_plain(search)) / 2):
        return None
    return [e for e in counted if e.reply.prompt_tokens != len(_ids(card, e, hypothesis))]


def reported(search: SearchRound) -> list[Cause]:
    card = search.card
    if not card:
        return []
    differing = [
        e for e in _plain(search) if e.reply.prompt_ids and e.reply.prompt_ids != _ids(card, e, search.current)
    ]
    if differing:
        return [replace(_from_ids(search, card, differing), is_reported=True)]
    if len(_miscounted(search, card, search.current) or []) <= 1:
        return []
    matching = [cause for cause in _forms(search, card) if not _miscounted(search, card, search.current + cause.change)]
    return [replace(cause, is_reported=True) for cause in search.best_of(matching)]


def _from_ids(search: SearchRound, card: ModelCard, differing: list[Exchange]) -> Cause:
    reporting = [exchange for exchange in _plain(search) if exchange.reply.prompt_ids]
    for cause in _forms(search, card):
        if all(_ids(card, e, search.current + cause.change) == e.reply.prompt_ids for e in reporting):
            return replace(cause, notes=())
    return as_reported(card, differing, [_ids(card, exchange, search.current) for exchange in differing])


def replayed(search: SearchRound) -> list[Cause]:
    card = search.card
    if not card or all(exchange.reply.prompt_ids or exchange.request.prompt_ids for exchange in _plain(search)):
        return []
    miscounted = _miscounted(search, card, search.current)
    if miscounted == [] and not search.is_far_off:
        return []
    causes = _forms(search, card, None if search.is_far_off else _LIKELIEST)
    if miscounted == []:
        causes = [cause for cause in causes if not _miscounted(search, card, search.current + cause.change)]
    # A wrong prompt shows most in a reply's first tokens, so the many forms are sifted on those.
    heads = [search.head(exchange, _SIFTED_TOKENS) for exchange in search.choosing]
    gains = [c.gain for c in search.compare([search.current + cause.change for cause in causes], heads)]
    ranked = sorted(zip(gains, range(len(causes)), strict=True), reverse=True)
    return search.best_of([causes[index] for gain, index in ranked[:_LIKELIEST] if gain > _DROPPED_BELOW_NATS])


def extra_bos(card: ModelCard) -> list[Cause]:
    if (bos := card.bos_id) is None:
        return []
    params = {"value": bos, "should_add": str(card.adds_bos).lower()}
    summary = "The engine puts an extra BOS token before the prompt."
    return [Cause("bos", summary, edited_prompt(FirstToken(bos, "add")), params)]


def truncations(card: ModelCard, length: int, sizes: Sequence[int]) -> Iterator[Cause]:
    for size in sizes:
        summary = f"The engine silently keeps only about {size:,} tokens of a longer prompt."
        for head in _KEPT_AT_THE_START:
            yield Cause("prompt-truncated", summary, edited_prompt(Truncated(size, head)), {"value": size})


def unknown_template(search: SearchRound, found: Sequence[Cause]) -> list[Cause]:
    """Chats are counted differently and disagree, raw prompts are fine, and no known form fits."""
    card, inputs = search.card, search.inputs
    if not all(exchange.greedy for exchange in search.exchanges) or any(c.id == "chat-template" for c in found):
        return []
    chats = [exchange for exchange in _plain(search) if exchange.request.messages]
    raw = [exchange for exchange in search.exchanges if not exchange.request.messages]
    miscounted = _miscounted(search, card, search.current) if card else None
    if (
        not card
        or len(chats) < _FEWEST_CHATS
        or len(inputs.choices(raw))
        < (thresholds.FEWEST_TOKENS if search.has_logprobs else thresholds.TOKENS_TO_SEARCH_ON_GREEDY)
        or any(e.reply.prompt_ids for e in chats)
    ):
        return []
    on_raw, on_chats = (search.compare([search.current], group)[0].before for group in (raw, chats))
    by_count = (
        miscounted is not None and len(miscounted) >= len(chats) / 2 and all(e.request.messages for e in miscounted)
    )
    by_noise = on_chats > inputs.calibration.warn_at and on_chats > thresholds.CHAT_NOISE_RATIO * on_raw + 0.1
    if on_raw > inputs.calibration.warn_at or not (
        by_noise or (by_count and on_chats > thresholds.MISCOUNTED_CHAT_NOISE_RATIO * on_raw + 0.03)
    ):
        return []
    summary = "The engine follows the model on raw prompts but not on chats, so it renders them differently."
    params: dict[str, object] = {"kind": "unknown"}
    if by_count and miscounted:
        counted, expected = miscounted[0].reply.prompt_tokens, len(_ids(card, miscounted[0], search.current))
        summary = (
            f"The engine renders chats differently from the model's template: {counted} prompt tokens for {expected}."
        )
        params |= {"value": counted, "expected": expected}
    return [Cause("chat-template", summary, NO_FAULT, params, excludes=frozenset(e.id for e in chats))]
