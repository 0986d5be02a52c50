"""The prompt that the model really saw: from the engine's own report where there is one, else by replay."""

from dataclasses import replace

from gencheck.diagnosis.prompt_forms import bos_forms, template_forms, tokenizer_forms
from gencheck.diagnosis.reported_prompt import as_reported, difference
from gencheck.diagnosis.trial import Cause, Trial
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.scorers.assumption import Assumption

_LIKELIEST = 3


def _ids(card: ModelCard, exchange: Exchange, assumption: Assumption) -> list[int]:
    ids = card.prompt_ids(exchange.request)
    for edit in assumption.edits:
        ids = edit.apply(exchange, ids) or ids
    return ids


def _forms(trial: Trial, card: ModelCard, limit: int | None = None) -> list[Cause]:
    """Those that change some prompt, each with the difference that it makes."""
    causes, seen = [], {tuple(tuple(_ids(card, e, trial.current)) for e in trial.exchanges)}
    for family in (template_forms, bos_forms, tokenizer_forms):
        kept = []
        for cause in family(card):
            pairs = [
                (_ids(card, e, trial.current), _ids(card, e, cause.assume(trial.current))) for e in trial.exchanges
            ]
            if (prompts := tuple(tuple(after) for _, after in pairs)) not in seen:
                seen.add(prompts)
                expected, found = min((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: len(pair[0]))
                kept.append(replace(cause, prompts=difference(card, expected, found)))
        causes += kept[:limit]
    return causes


def _miscounted(trial: Trial, card: ModelCard, assumption: Assumption) -> list[Exchange] | None:
    """The exchanges whose prompt the engine counts otherwise. None if it gives no counts to go by."""
    counted = [exchange for exchange in trial.exchanges if exchange.reply.prompt_tokens]
    if not trial.evidence.engine.counts_are_exact or len(counted) < max(2, len(trial.exchanges) / 2):
        return None
    return [e for e in counted if e.reply.prompt_tokens != len(_ids(card, e, assumption))]


def reported(trial: Trial) -> list[Cause]:
    card = trial.card
    if not card:
        return []
    differing = [
        e for e in trial.exchanges if e.reply.prompt_ids and e.reply.prompt_ids != _ids(card, e, trial.current)
    ]
    if differing:
        return [replace(_from_ids(trial, card, differing), is_reported=True)]
    if len(_miscounted(trial, card, trial.current) or []) < 2:
        return []
    matching = [cause for cause in _forms(trial, card) if not _miscounted(trial, card, cause.assume(trial.current))]
    return [replace(cause, is_reported=True) for cause in trial.best_of(matching)]


def _from_ids(trial: Trial, card: ModelCard, differing: list[Exchange]) -> Cause:
    reporting = [exchange for exchange in trial.exchanges if exchange.reply.prompt_ids]
    for cause in _forms(trial, card):
        if all(_ids(card, e, cause.assume(trial.current)) == e.reply.prompt_ids for e in reporting):
            return cause
    return as_reported(card, differing, [_ids(card, exchange, trial.current) for exchange in differing])


def replayed(trial: Trial) -> list[Cause]:
    card = trial.card
    if not card or all(exchange.reply.prompt_ids or exchange.request.prompt_ids for exchange in trial.exchanges):
        return []
    miscounted = _miscounted(trial, card, trial.current)
    if miscounted == [] and not trial.is_blatant:
        return []
    causes = _forms(trial, card, None if trial.is_blatant else _LIKELIEST)
    if miscounted == []:
        causes = [cause for cause in causes if not _miscounted(trial, card, cause.assume(trial.current))]
    # A wrong prompt shows most in a reply's first tokens, so the many forms are sifted on those.
    heads = [_head(trial, exchange) for exchange in trial.choosing]
    gains = [c.gain for c in trial.compare([cause.assume(trial.current) for cause in causes], heads)]
    ranked = sorted(zip(gains, range(len(causes)), strict=True), reverse=True)
    return trial.best_of([causes[index] for gain, index in ranked[:_LIKELIEST] if gain > -3])


def _head(trial: Trial, exchange: Exchange) -> Exchange:
    scores = trial.evidence.scores(exchange)
    ids = scores.output[:12] if scores else None
    return exchange.model_copy(update={"reply": exchange.reply.model_copy(update={"token_ids": ids})})


def unknown_template(trial: Trial) -> list[Cause]:
    """Chats are counted otherwise and disagree, raw prompts are fine, and no known form fits."""
    card, evidence = trial.card, trial.evidence
    chats = [exchange for exchange in trial.exchanges if exchange.request.messages]
    raw = [exchange for exchange in trial.exchanges if not exchange.request.messages]
    miscounted = _miscounted(trial, card, trial.current) if card else None
    if not card or len(chats) < 3 or len(evidence.choices(raw)) < 100 or any(e.reply.prompt_ids for e in chats):
        return []
    on_raw, on_chats = (trial.compare([trial.current], group)[0].before for group in (raw, chats))
    by_count = (
        miscounted is not None and len(miscounted) >= len(chats) / 2 and all(e.request.messages for e in miscounted)
    )
    by_noise = on_chats > evidence.allowance.limit and on_chats > 3 * on_raw + 0.1
    if on_raw > evidence.allowance.limit or not (by_noise or (by_count and on_chats > 1.5 * on_raw + 0.03)):
        return []
    summary = "The engine follows the model on raw prompts but not on chats, so it renders them otherwise."
    params: dict[str, object] = {"kind": "unknown"}
    if by_count and miscounted:
        counted, expected = miscounted[0].reply.prompt_tokens, len(_ids(card, miscounted[0], trial.current))
        summary = (
            f"The engine renders chats otherwise than the model's template: {counted} prompt tokens for {expected}."
        )
        params |= {"value": counted, "expected": expected}
    return [Cause("chat-template", summary, lambda base: base, params, sets_aside=frozenset(e.id for e in chats))]
