"""The causes that a baseline can name: those recorded in it, and chats that the engine counts otherwise."""

from functools import partial

from gencheck.diagnosis.trial import Cause, Trial
from gencheck.records.exchange import Exchange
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


def wrong_starts(trial: Trial) -> list[Cause]:
    scorer = trial.evidence.reference
    if not isinstance(scorer, BaselineScorer):
        return []
    firsts = [exchange for exchange in trial.evidence.ordinary if exchange.notes["row"] == 0]

    def starts_wrongly(exchange: Exchange) -> bool:
        path, reply = scorer.baseline.paths[exchange.notes["path"]], exchange.reply
        if reply.token_ids:
            return reply.token_ids[0] in path.wrong_starts
        is_right = reply.text.startswith(scorer.text(path.top_ids[0][:1]))
        return not is_right and any(reply.text.startswith(scorer.text([token]) or "\0") for token in path.wrong_starts)

    if len(firsts) < 6 or sum(map(starts_wrongly, firsts)) < 0.7 * len(firsts):
        return []
    summary = "The engine picks tokens from the logits of a padding slot or a neighbour, not of the last real token."
    return [
        Cause("wrong-position", summary, lambda base: base, sets_aside=frozenset(e.id for e in trial.evidence.ordinary))
    ]
