"""The causes that a baseline can name: those recorded in it, and prompts that the engine reports differently."""

from collections.abc import Sequence
from statistics import mode

from gencheck.causes.cause import Cause, Family
from gencheck.causes.families.position import is_most
from gencheck.causes.families.prompt_forms import BOS_SUMMARIES, first_token_change
from gencheck.causes.trials import Trials
from gencheck.records.exchange import Exchange
from gencheck.records.finding import PromptDifference
from gencheck.scorers.baseline import BaselineScorer
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.stats import thresholds


def _recorded(trials: Trials) -> list[Cause]:
    scorer = trials.inputs.reference
    if not isinstance(scorer, BaselineScorer) or trials.current.recorded:
        return []
    return [
        Cause(c.id, c.summary, Hypothesis(recorded=c.name), c.params, is_likeness=True) for c in scorer.baseline.causes
    ]


def _symptoms(trials: Trials, found: Sequence[Cause]) -> list[Cause]:
    if not isinstance(scorer := trials.inputs.reference, BaselineScorer):
        return []
    causes = _changed_chats(trials, scorer) + _wrong_starts(trials, scorer)
    return causes if any(cause.id == "bos" for cause in found) else causes + _changed_first_token(trials, scorer)


def _changed_first_token(trials: Trials, scorer: BaselineScorer) -> list[Cause]:
    """It may move the logits too little for the replay to show it."""
    firsts = [e for e in trials.inputs.main_replies if e.notes.get("row") == 0 and e.reply.prompt_ids]
    pairs = [(e, scorer.paths[e.notes["path"]].prompt_ids, e.reply.prompt_ids or []) for e in firsts]
    changes = {e.id: change for e, ids, seen in pairs if ids and (change := first_token_change(ids, seen))}
    if len(changes) < 2:
        return []
    kind, token = mode(changes.values())
    name = scorer.text([token]) if token in scorer.baseline.pieces else f"token {token}"
    params = {
        "kind": kind,
        "value": token,
        "token": name,
        "should_add": {"added": "false", "missing": "true"}.get(kind),
    }
    return [Cause("bos", BOS_SUMMARIES[kind].format(name), NO_FAULT, params, excludes=frozenset(changes))]


def _changed_chats(trials: Trials, scorer: BaselineScorer) -> list[Cause]:
    if not trials.inputs.engine.counts_are_exact:
        return []
    plain = [e for e in trials.inputs.main_replies if e.request.messages and e.request.is_plain and "path" in e.notes]
    chats = [(e, scorer.paths[e.notes["path"]]) for e in plain]
    counted = [(e, path) for e, path in chats if e.reply.prompt_tokens and path.prompt_ids]
    other = [
        (e, path)
        for e, path in counted
        if abs((e.reply.prompt_tokens or 0) - len(path.prompt_ids or [])) > thresholds.DATE_TOKENS
    ]
    if len(other) < max(2, len(counted) / 2):
        return []
    exchange, path = other[0]
    seen, expected = exchange.reply.prompt_tokens, len(path.prompt_ids or [])
    summary = f"The engine renders chats differently from the model's template: {seen} prompt tokens for {expected}."
    ids = exchange.reply.prompt_ids or []
    text = scorer.text(ids) if scorer.baseline.pieces.keys() >= set(ids) else ""
    return [
        Cause(
            "chat-template",
            summary,
            NO_FAULT,
            {"value": seen, "expected": expected},
            prompts=PromptDifference(expected=path.prompt or "", seen=text) if text else None,
            excludes=frozenset(e.id for e, _ in other),
        )
    ]


def _wrong_starts(trials: Trials, scorer: BaselineScorer) -> list[Cause]:
    firsts = [exchange for exchange in trials.inputs.main_replies if exchange.notes.get("row") == 0]

    def starts_wrongly(exchange: Exchange) -> bool:
        path, reply = scorer.paths[exchange.notes["path"]], exchange.reply
        if reply.token_ids:
            return reply.token_ids[0] in path.wrong_starts
        is_right = reply.text.startswith(scorer.text(path.top_ids[0][:1]))
        return not is_right and any(reply.text.startswith(scorer.text([token]) or "\0") for token in path.wrong_starts)

    if not is_most(sum(map(starts_wrongly, firsts)), len(firsts)):
        return []
    summary = "The engine picks tokens from the logits of a padding slot or a neighbour, not of the last real token."
    return [Cause("wrong-position", summary, NO_FAULT, excludes=frozenset(e.id for e in trials.inputs.main_replies))]


_IDS = ("bos", "rope-base", "rope-scale", "chat-template", "wrong-position")
FAMILY = Family("a cause in the baseline", _IDS, likely=_recorded, symptoms=_symptoms)
