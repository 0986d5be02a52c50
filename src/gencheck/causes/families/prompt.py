"""The prompt that the model really saw: from the engine's own report where there is one, else by replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from gencheck.causes.cause import Cause, Family
from gencheck.causes.families.prompt_forms import bos_forms, template_forms, tokenizer_forms
from gencheck.causes.families.reported_prompt import as_reported, difference
from gencheck.causes.fitting import best_of
from gencheck.causes.trials import Trials
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.scorers.calibration import headroom_for
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, edited_prompt
from gencheck.scorers.measuring import noise_of
from gencheck.scorers.prompt_edits import FirstToken, Truncated, has_engines_prompt, with_edits
from gencheck.stats.budget import LIKELIER
from gencheck.stats.thresholds import DATE_TOKENS, FEWEST_TOKENS, NOISE_FLOOR, TOKENS_TO_SEARCH_ON_GREEDY

_LIKELIEST = 3
_MOST_PROMPTS = 64
_KEPT_AT_THE_START = (0, 4)
_INFERRED = "The engine's prompt is inferred: it is the closest of those tried, and the real wording may differ."


def _ids(card: ModelCard, exchange: Exchange, hypothesis: Hypothesis) -> list[int]:
    return with_edits(hypothesis.edits, card, exchange, card.prompt_ids(exchange.request))


def _plain(trials: Trials) -> list[Exchange]:
    """The checks of tools and reasoning judge the prompts of the others."""
    replies = trials.replies if trials.inputs.knows_the_model else trials.given
    return [e for e in replies if e.request.is_plain and not has_engines_prompt(e)][:_MOST_PROMPTS]


def _forms(trials: Trials, card: ModelCard, limit: int | None = None) -> list[Cause]:
    """Those that change some prompt, each with the difference that it makes."""
    causes, seen = [], {tuple(tuple(_ids(card, e, trials.current)) for e in _plain(trials))}
    for family in (template_forms, bos_forms, tokenizer_forms):
        kept = []
        for cause in family(card):
            pairs = [
                (_ids(card, e, trials.current), _ids(card, e, trials.current + cause.change)) for e in _plain(trials)
            ]
            if (prompts := tuple(tuple(after) for _, after in pairs)) not in seen:
                seen.add(prompts)
                expected, found = min((pair for pair in pairs if pair[0] != pair[1]), key=lambda pair: len(pair[0]))
                kept.append(replace(cause, prompts=difference(card, expected, found), notes=(_INFERRED,)))
        causes += kept[:limit]
    return causes


def _miscounted(trials: Trials, card: ModelCard, hypothesis: Hypothesis) -> list[Exchange] | None:
    """The exchanges whose prompt the engine counts differently. None if it gives no counts to go by."""
    counted = [exchange for exchange in _plain(trials) if exchange.reply.prompt_tokens]
    if not trials.inputs.engine.counts_are_exact or len(counted) < max(2, len(_plain(trials)) / 2):
        return None
    return [e for e in counted if e.reply.prompt_tokens != len(_ids(card, e, hypothesis))]


def _fitting_the_report(trials: Trials, card: ModelCard) -> tuple[list[Cause], bool]:
    """And whether that is of the tokens, and not only of their number."""
    reporting = [exchange for exchange in _plain(trials) if exchange.reply.prompt_ids]
    if differing := [e for e in reporting if e.reply.prompt_ids != _ids(card, e, trials.current)]:
        return [_from_ids(trials, card, differing)], True
    forms = _forms(trials, card) if len(_miscounted(trials, card, trials.current) or []) > 1 else []
    return [cause for cause in forms if not _miscounted(trials, card, trials.current + cause.change)], False


def _reported(trials: Trials) -> Iterator[Cause]:
    """Unless the replay contradicts it."""
    causes, has_the_ids = _fitting_the_report(trials, trials.card) if trials.card else ([], False)
    if cause := best_of(trials, causes):
        gain = trials.compare(cause, trials.replies).gain
        if gain > (-trials.inputs.budget.level("cause", tests=1).nats if has_the_ids else 0):
            yield replace(cause, is_reported=True)


def by_its_report_alone(trials: Trials) -> Cause | None:
    """With no replay. A count that is a little off may be another way to count, or another date."""
    if not (card := trials.card):
        return None
    causes, has_the_ids = _fitting_the_report(trials, card)
    if has_the_ids:
        return causes[0]
    miscounted = _miscounted(trials, card, trials.current) or []
    chats = [e for e in miscounted if abs((e.reply.prompt_tokens or 0) - len(_ids(card, e, NO_FAULT))) > DATE_TOKENS]
    if len(chats) < 2 or not all(exchange.request.messages for exchange in chats):
        return None
    return next(iter(causes), _by_count(card, chats[0], NO_FAULT))


def _by_count(card: ModelCard, exchange: Exchange, hypothesis: Hypothesis) -> Cause:
    counted, expected = exchange.reply.prompt_tokens, len(_ids(card, exchange, hypothesis))
    summary = f"The engine renders chats differently from the model's template: {counted} prompt tokens for {expected}."
    return Cause("chat-template", summary, params={"kind": "unknown", "value": counted, "expected": expected})


def _from_ids(trials: Trials, card: ModelCard, differing: list[Exchange]) -> Cause:
    reporting = [exchange for exchange in _plain(trials) if exchange.reply.prompt_ids]
    for cause in _forms(trials, card):
        if all(_ids(card, e, trials.current + cause.change) == e.reply.prompt_ids for e in reporting):
            return replace(cause, notes=())
    return as_reported(card, differing, [_ids(card, exchange, trials.current) for exchange in differing])


def _unreported(trials: Trials, *, are_all_tried: bool) -> list[Cause]:
    card = trials.card
    if not card or all(exchange.reply.prompt_ids or exchange.request.prompt_ids for exchange in _plain(trials)):
        return []
    if _miscounted(trials, card, trials.current) != []:
        return _forms(trials, card, None if are_all_tried else _LIKELIEST)
    causes = _forms(trials, card) if are_all_tried else []
    return [cause for cause in causes if not _miscounted(trials, card, trials.current + cause.change)]


def extra_bos(card: ModelCard) -> list[Cause]:
    if (bos := card.bos_id) is None:
        return []
    params = {"value": bos, "should_add": str(card.adds_bos).lower()}
    summary = "The engine puts an extra BOS token before the prompt."
    return [Cause("bos", summary, edited_prompt(FirstToken(bos, "add")), params)]


def truncations(sizes: Sequence[int]) -> Iterator[Cause]:
    for size in sizes:
        summary = f"The engine silently keeps only about {size:,} tokens of a longer prompt."
        for head in _KEPT_AT_THE_START:
            yield Cause("prompt-truncated", summary, edited_prompt(Truncated(size, head)), {"value": size})


def _unknown_template(trials: Trials, found: Sequence[Cause]) -> Iterator[Cause]:
    """Chats disagree, raw prompts are fine, and no known form fits."""
    card, inputs = trials.card, trials.inputs
    measured = [exchange for exchange in trials.replies if exchange in inputs.measured and exchange.request.is_plain]
    chats, raw = ([e for e in measured if bool(e.request.messages) == is_chat] for is_chat in (True, False))
    if not card or any(cause.id == "chat-template" for cause in found) or any(e.reply.prompt_ids for e in chats):
        return
    if len(inputs.choices(raw)) < (FEWEST_TOKENS if inputs.calibration.uses_logprobs else TOKENS_TO_SEARCH_ON_GREEDY):
        return
    miscounted, limit = _miscounted(trials, card, trials.current) or [], inputs.calibration.warn_at
    by_count = 2 * len(miscounted) >= len(chats) and all(exchange.request.messages for exchange in miscounted)
    # Rounding may move chats further than raw prompts.
    usual = headroom_for("8") * (on_raw := noise_of(inputs, raw)) + NOISE_FLOOR
    on_chats = trials.excess_over(on_raw + NOISE_FLOOR if by_count else max(limit, usual), chats)
    is_most = on_chats.is_off.sum() > max(1, len(chats) / 2)
    if on_raw > limit or not is_most or not on_chats.is_over(LIKELIER if by_count else inputs.budget.level("cause", 1)):
        return
    summary = "The engine follows the model on raw prompts but not on chats, so it renders them differently."
    cause = Cause("chat-template", summary, params={"kind": "unknown"})
    cause = _by_count(card, miscounted[0], trials.current) if by_count and miscounted else cause
    yield replace(cause, excludes=frozenset(exchange.id for exchange in chats))


FAMILY = Family(
    "BOS, template and tokenizer",
    ("bos", "chat-template", "tokenizer", "prompt-truncated"),
    facts=_reported,
    likely=partial(_unreported, are_all_tried=False),
    forms=partial(_unreported, are_all_tried=True),
    symptoms=_unknown_template,
)
