"""The prompt that the model really saw: from the engine's own report where there is one, else by replay."""

import re
from dataclasses import replace
from difflib import SequenceMatcher

from gencheck.diagnosis.prompt_forms import bos_cause, bos_forms, template_forms, tokenizer_forms
from gencheck.diagnosis.trial import Cause, Trial
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.finding import PromptDifference
from gencheck.scorers.assumption import Assumption, PromptEdit

_DATE_WORD = re.compile(r"[\d\s,./:-]+|\b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*|\b[A-Z][a-z]+day\b")
_AS_REPORTED = PromptEdit("as reported", lambda exchange, ids: exchange.reply.prompt_ids or ids, 2)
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
                kept.append(replace(cause, prompts=_difference(card, expected, found)))
        causes += kept[:limit]
    return causes


def _difference(card: ModelCard, expected: list[int], seen: list[int]) -> PromptDifference:
    decode = card.vocabulary.decode
    if decode(expected) != decode(seen):
        return PromptDifference(expected=decode(expected), seen=decode(seen))
    return PromptDifference(expected="¦".join(decode([t]) for t in expected), seen="¦".join(decode([t]) for t in seen))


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
    pairs = [(_ids(card, e, trial.current), e.reply.prompt_ids or []) for e in differing]
    for cause in _forms(trial, card):
        if all(
            _ids(card, e, cause.assume(trial.current)) == e.reply.prompt_ids
            for e in trial.exchanges
            if e.reply.prompt_ids
        ):
            return cause
    (expected, seen), decode = min(pairs, key=lambda pair: len(pair[0])), card.vocabulary.decode
    difference = _difference(card, expected, seen)

    def cause_of(finding_id: str, summary: str, **fields: object) -> Cause:
        made = Cause(
            finding_id, summary, lambda base: base.editing(_AS_REPORTED), {"kind": "as reported"}, prompts=difference
        )
        return replace(made, **fields)  # type: ignore[arg-type]

    if all(ours in (theirs[1:], [ours[0], *theirs]) or ours[1:] == theirs[1:] for ours, theirs in pairs):
        kind = "missing" if len(seen) < len(expected) else "replaced" if len(seen) == len(expected) else "added"
        token = expected[0] if kind == "missing" else seen[0]
        return replace(
            bos_cause(card, "doubled" if seen[:2] == [token] * 2 else kind, token, _AS_REPORTED), prompts=difference
        )
    texts = [(decode(ours), decode(theirs)) for ours, theirs in pairs]
    if all(ours.replace(" ", "") == theirs.replace(" ", "") for ours, theirs in texts):
        if not card.gguf and all(
            _is_auto_tokenizers(card, e, theirs) for e, (_, theirs) in zip(differing, pairs, strict=True)
        ):
            summary = (
                "The engine tokenises as transformers' AutoTokenizer does, which differs from tokenizer.json here."
            )
            return cause_of("tokenizer", summary, severity="info", blame="model")
        # A tokenizer rebuilt from a GGUF header may itself be off, and sound ones disagree on spaces at special tokens.
        only_spaces = any(ours != theirs for ours, theirs in texts)
        severity = "info" if card.gguf else "warning" if only_spaces or len(differing) == 1 else "error"
        summary = "The engine splits the prompt into other tokens than the model's tokenizer."
        return cause_of("tokenizer", summary, severity=severity)
    if (
        card.template
        and card.template.is_dated
        and all(_DATE_WORD.sub("", a) == _DATE_WORD.sub("", b) for a, b in texts)
    ):
        summary = "The engine writes another date into the chat template, which is harmless."
        return cause_of("chat-template", summary, severity="info", blame="settings")
    if (
        all(len(theirs) < len(ours) and len(theirs) > 64 and ours[-32:] == theirs[-32:] for ours, theirs in pairs)
        and len({len(t) for _, t in pairs}) == 1
    ):
        summary = f"The engine silently cuts a prompt of {len(expected):,} tokens down to {len(seen):,}."
        return cause_of("prompt-truncated", summary, blame="settings", params={"value": len(seen)})
    if not any(exchange.request.messages for exchange in differing):
        is_wrapped = all(ours.strip() in theirs and len(theirs) > len(ours) + 16 for ours, theirs in texts)
        return cause_of(
            "chat-template" if is_wrapped else "tokenizer", "The engine changes raw prompts before the model sees them."
        )
    alike = SequenceMatcher(None, *texts[0], autojunk=False).ratio() > 0.6
    what = "otherwise than the model's own template" if alike else "with another template than the model's own"
    return cause_of("chat-template", f"The engine renders chats {what}.")


def _is_auto_tokenizers(card: ModelCard, exchange: Exchange, ids: list[int]) -> bool:
    request = exchange.request
    text = card.render(request.messages) if request.messages else request.prompt
    try:
        return bool(card.auto_tokenizer()(text, add_special_tokens=not request.messages)["input_ids"] == ids)
    except Exception:  # Then it is not what the engine uses either.
        return False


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
