"""Longer and longer prompts, which generate across the lengths at which an engine changes its behaviour."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np

from gencheck.causes.diagnosis import cause_on_long_prompts
from gencheck.causes.table import IDS_ON_LONG_PROMPTS
from gencheck.checks import crossings, cut_context
from gencheck.checks.base import Check, Judgement, answered_by, finding, require_low_noise
from gencheck.checks.cut_context import COUNT_SLACK, LEAST_COUNTED_SHARE
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.checks.recall import Recall
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, Finding, Measure
from gencheck.records.request import Request
from gencheck.records.scores import Scores
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.measuring import exceeds_noise
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import worst_spot
from gencheck.stats.budget import Level
from gencheck.stats.mismatch import mismatch_of
from gencheck.stats.noise import overall_noise

NAME = "length"

_REACH = {"standard": 2048, "deep": 8192}
# Seconds. On a slow engine the check ends before a prompt that would take longer, or time out.
_SLOWEST_PROMPT = {"standard": 120, "deep": 240}
_TOKENS, _BEFORE_THE_MARK = 36, 12
_SHORTEST = 128
_FEWEST_OUTLIERS = 3
_STORY = "\n\nAfter all that, the most surprising thing was"


def _marks(card: ModelCard | None, depth: str, limit: int | None = None) -> list[int]:
    """`limit` is the engine's context size."""
    reach = _REACH.get(depth, _REACH["standard"])
    special = [card.window, card.rope and card.rope.trained_length, limit] if card else [limit]
    marks = {512 * 2**step for step in range(8) if 512 * 2**step <= reach}
    marks |= {mark for mark in special if isinstance(mark, int) and _SHORTEST <= mark <= 2 * reach}
    if limit and limit in marks:  # And one prompt that is plainly too long for the engine.
        marks = {mark for mark in marks if mark <= limit} | {int((1.15 if card else 1.4) * limit) + 64}
    if not card:  # From the engine's count of one prompt, that of a slightly longer one can be foreseen.
        return sorted(marks | {_SHORTEST} | ({limit - limit // 8} if limit and limit in marks else set()))
    return sorted({min(mark, (card.context_length or 2 * reach) - _TOKENS) for mark in marks})


def probes(recipe: Recipe) -> list[Probe]:
    card, recall = recipe.card, Recall(recipe.random)
    marks = _marks(card, recipe.plan.depth)
    return [probe for mark in marks for probe in _pair(card.count_tokens, recall, mark)] if card else []


def ask(prober: Prober) -> None:
    card, limit, recall = prober.card, prober.info.context_limit, Recall(prober.random(NAME))
    if not (prober.has_no_reference or ((card or prober.recorded) and prober.info.can("prompt"))):
        raise Skip("it needs raw prompts and the model's tokenizer")
    if card and card.miniature:
        crossings.ask(prober, NAME, card)
        return
    if card or prober.has_no_reference:
        pairs = (_pair(prober.token_counter(NAME), recall, mark) for mark in _marks(card, prober.plan.depth, limit))
    else:
        pairs = (list(pair) for _, pair in groupby(prober.planned(NAME, probes), lambda probe: probe.notes["mark"]))
    taken, seconds = _SHORTEST, 0.0
    for pair in pairs:
        mark = pair[0].notes["mark"]
        if seconds * (mark / taken) ** 2 > _SLOWEST_PROMPT.get(prober.plan.depth, _SLOWEST_PROMPT["standard"]):
            break
        sent = _send(prober, pair)
        if not all(exchange.answered for exchange in sent):
            if card and not limit:
                _send(prober, _pair(card.count_tokens, recall, _find_limit(prober, recall, taken, mark)))
            break
        taken, seconds = mark, sent[0].reply.seconds or 0.0


def _prompt(count_tokens: Callable[[str], int], recall: Recall, length: int, ending: str) -> str:
    return recall.body(recall.sentences_within(count_tokens, length, ending)) + ending


def _pair(count_tokens: Callable[[str], int], recall: Recall, mark: int) -> list[Probe]:
    endings, length = {"recall": recall.question, "story": _STORY}, mark - _BEFORE_THE_MARK // 3
    texts = {name: _prompt(count_tokens, recall, length, ending) for name, ending in endings.items()}
    return [
        Probe(name, Request.raw(text, temperature=0, max_tokens=_TOKENS), {"mark": mark} | recall.notes)
        for name, text in texts.items()
    ]


def _send(prober: Prober, pair: list[Probe]) -> list[Exchange]:
    """Nothing is sent that would turn truncation off."""
    pair = [crossings.as_sent(prober, probe) for probe in pair]
    if pair[0].notes["mark"] <= (prober.info.context_limit or math.inf):
        return prober.send(NAME, pair, alone=True)
    first = prober.send(NAME, pair[:1])  # It is too long, so the second would most likely be refused too.
    return first + (prober.send(NAME, pair[1:]) if first[0].answered else [])


def _find_limit(prober: Prober, recall: Recall, taken: int, refused: int) -> int:
    while refused - taken > 2 * _BEFORE_THE_MARK:
        middle = (taken + refused) // 2
        request = Request.raw(_prompt(prober.token_count, recall, middle, _STORY), temperature=0, max_tokens=1)
        taken, refused = (middle, refused) if prober.send_one(NAME, "fits", request).answered else (taken, middle)
    return taken


def judge(inputs: Observations) -> Judgement:
    by_length: dict[int, list[Exchange]] = defaultdict(list)
    for exchange in answered_by(inputs, NAME):
        if "mark" in exchange.notes:
            by_length[exchange.notes["mark"]].append(exchange)
    if not by_length:
        raise Skip("the engine answered no long prompt")
    if not inputs.knows_the_model:
        return _by_its_counts(inputs, [exchange for pair in by_length.values() for exchange in pair])
    require_low_noise(inputs)
    agrees_up_to, findings, level = 0, list[Finding](), inputs.budget.level(NAME, tests=len(by_length))
    for mark, pair in sorted(by_length.items()):
        found = _counted_short(inputs, pair, level) or _shifted(inputs, pair, level)
        if not found and exceeds_noise(inputs, pair, level):
            if findings:
                break
            if inputs.hypothesis.model_change.has_fitted_rope:
                # The error of a fitted RoPE value grows with the position, and would pass for a second fault.
                raise Inconclusive("the RoPE fault that was found is not fitted closely enough for long prompts")
            found = _named(inputs, pair, agrees_up_to, inputs.calibration.tolerance, level)
            found = found or _unexplained(inputs, pair, agrees_up_to)
        elif not found and not findings and (limit := crossings.finer_limit(inputs, pair, level)):
            found = _named(inputs, pair, agrees_up_to, limit, level)  # So small a step is a fault only with its cause.
        elif not found and not findings and crossings.is_at_the_window(inputs, pair):
            found = _named(inputs, pair, agrees_up_to, inputs.calibration.tolerance, level)
        if found:
            findings.append(found)
        elif not findings:
            agrees_up_to = mark
    refused = [e.notes["mark"] for e in inputs.exchanges if e.check == NAME and e.reply.refused and "mark" in e.notes]
    reached = max((_reached(inputs, pair) for pair in by_length.values()), default=0)
    if refused and inputs.card and inputs.card.miniature and not findings:
        raise Inconclusive(f"the engine refused a prompt of about {min(refused):,} tokens; give it a longer context")
    checked = f"up to {reached:,} tokens" + (f"; {min(refused):,} was refused" if refused else "")
    return Judgement(checked, findings).unless_shown(reached, "no long prompt was both taken whole and replayed")


def _by_its_counts(inputs: Observations, exchanges: list[Exchange]) -> Judgement:
    longest = max(exchange.reply.prompt_tokens or 0 for exchange in exchanges) * inputs.engine.counts_are_exact
    checked = f"by the engine's own counts, no prompt of up to {longest:,} tokens was cut"
    judgement = Judgement(checked, cut_context.findings(inputs, exchanges))
    return judgement.unless_shown(longest, "the engine does not count the tokens of a prompt")


def _reached(inputs: Observations, pair: list[Exchange]) -> int:
    """The furthest position whose token was replayed, unless the engine's count shows that it took less."""
    scored = inputs.scored(pair)
    if not scored or _is_counted_short(inputs, *scored[0]):
        return 0
    return max(len(scores.prompt) + min(scores.count, scores.known_rows or scores.count) for _, scores in scored)


def _is_counted_short(inputs: Observations, exchange: Exchange, scores: Scores) -> bool:
    counted = inputs.engine.counts_are_exact and exchange.reply.prompt_tokens
    return bool(counted and counted < LEAST_COUNTED_SHARE * len(scores.prompt) - 2 * COUNT_SLACK)


def _counted_short(inputs: Observations, pair: list[Exchange], level: Level) -> Finding | None:
    """Only the first prompt of each length: a later one may be counted without its cached part."""
    for exchange, scores in inputs.scored(pair[:1]):
        counted, sent = exchange.reply.prompt_tokens, len(scores.prompt)
        at_limit = counted and abs(counted - (inputs.engine.context_limit or 0)) <= COUNT_SLACK / 2
        if _is_counted_short(inputs, exchange, scores) and (at_limit or exceeds_noise(inputs, pair, level)):
            summary = cut_context.truncated(sent, counted or 0)
            return _finding(inputs, "prompt-truncated", summary, pair, counted or 0, sent=sent)
    return None


def _shifted(inputs: Observations, pair: list[Exchange], level: Level) -> Finding | None:
    limit, scored = inputs.engine.context_limit, inputs.scored(pair)
    if not limit or not scored or any(len(scores.prompt) > limit for _, scores in scored):
        return None
    # Output beyond the context can only come from dropping part of it.
    beyond = [exchange for exchange, scores in scored if len(scores.prompt) + scores.count > limit + COUNT_SLACK]
    if not beyond:
        return None
    made = _finding(inputs, "context-shift", cut_context.shifted(limit), beyond, limit)
    does_harm = (
        exceeds_noise(inputs, beyond, level)
        or inputs.choices(beyond).margins.max(initial=0) > inputs.calibration.decisive_margin
    )
    return made if does_harm else made.model_copy(update={"severity": "warning"})


def _finding(
    inputs: Observations, name: str, summary: str, pair: list[Exchange], value: int, limit: float = 0, **params: Any
) -> Finding:
    noise = max(overall_noise(inputs.choices(pair)), *(mismatch_of(inputs.noise_rows([e])).noise for e in pair))
    measure = Measure(name="noise there", value=noise, limit=limit or inputs.calibration.tolerance)
    blame: Blame = "settings" if name in ("prompt-truncated", "context-shift") else "engine"
    return finding(
        name, summary, pair, blame=blame, spot=worst_spot(inputs, pair), measures=[measure], value=value, **params
    )


def _named(inputs: Observations, pair: list[Exchange], agrees_up_to: int, limit: float, level: Level) -> Finding | None:
    length = min(len(scores.prompt) for _, scores in inputs.scored(pair))
    sizes = [size for size in (64 * 2**step for step in range(8)) if agrees_up_to / 4 <= size < length]
    cause = cause_on_long_prompts(inputs, pair, sizes, limit, level)
    return _finding(inputs, cause.id, cause.summary, pair, limit=limit, **cause.params) if cause else None


def _unexplained(inputs: Observations, pair: list[Exchange], agrees_up_to: int) -> Finding:
    scored = inputs.scored(pair)
    length = min(len(scores.prompt) for _, scores in scored)
    outliers = [
        len(s.prompt) + np.flatnonzero(s.usable & (s.margins > inputs.calibration.decisive_margin)) for _, s in scored
    ]
    start = int(min(np.concatenate(outliers), default=length))
    mark = pair[0].notes["mark"]
    if start >= mark - 1 and len(np.concatenate(outliers)) >= _FEWEST_OUTLIERS and inputs.engine.context_limit is None:
        refused_later = any(e.check == NAME and e.reply.refused for e in inputs.exchanges)
        if refused_later:
            summary = f"Near position {start:,}, at its limit, the engine silently drops context and goes on."
            return _finding(inputs, "context-shift", summary, pair, start)
    held = f"holds up to {agrees_up_to:,} tokens" if agrees_up_to else "holds on short prompts"
    summary = f"Agreement with the model {held}, and is lost by position {start:,}."
    return _finding(inputs, "unexplained", summary, pair, start, position=start)


CHECK = Check(NAME, ("context-shift", *IDS_ON_LONG_PROMPTS), judge, ask, probes=probes)
