"""The causes that a baseline can name: those recorded in it, and a prompt that the engine reports otherwise."""

from functools import partial

from gencheck.diagnosis.trial import Cause, Trial
from gencheck.records.finding import PromptDifference
from gencheck.scorers.recorded import BaselineScorer


def propose(trial: Trial) -> list[Cause]:
    scorer = trial.evidence.reference
    if not isinstance(scorer, BaselineScorer):
        return []
    causes = [
        Cause(
            c.id, c.summary, partial(lambda name, base: base.but(recorded=name), c.name), c.params, is_approximate=True
        )
        for c in scorer.baseline.causes
    ]
    return trial.best_of(causes)


def changed_chats(trial: Trial) -> list[Cause]:
    scorer = trial.evidence.reference
    if not isinstance(scorer, BaselineScorer) or not trial.evidence.engine.counts_are_exact:
        return []
    chats = [(e, scorer.baseline.paths[e.notes["path"]]) for e in trial.evidence.ordinary if e.request.messages]
    counted = [(e, path) for e, path in chats if e.reply.prompt_tokens and path.prompt_ids]
    # A date in the template may take a token more or less.
    other = [(e, path) for e, path in counted if abs((e.reply.prompt_tokens or 0) - len(path.prompt_ids or [])) > 2]
    if len(other) < max(2, len(counted) / 2):
        return []
    exchange, path = other[0]
    seen, expected = exchange.reply.prompt_tokens, len(path.prompt_ids or [])
    summary = f"The engine renders chats otherwise than the model's template: {seen} prompt tokens for {expected}."
    text = exchange.reply.prompt_ids and scorer.text(exchange.reply.prompt_ids)
    return [
        Cause(
            "chat-template",
            summary,
            lambda base: base,
            {"value": seen, "expected": expected},
            prompts=PromptDifference(expected=path.prompt or "", seen=text) if text else None,
            sets_aside=frozenset(e.id for e, _ in other),
        )
    ]
