"""A ladder of prompts that generate across the lengths at which things change."""

from bisect import bisect_right
from collections import defaultdict
from typing import Any

import numpy as np

from gencheck.checks.base import Check, Judgement, Skip, answered_by, finding, require_sound_basics
from gencheck.checks.probing import Probe, Probing
from gencheck.checks.recall import Recall
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Blame, Finding, Measure
from gencheck.records.request import Request
from gencheck.scorers.assumption import Assumption, PromptEdit
from gencheck.scorers.evidence import Evidence
from gencheck.stats.noise import overall_noise

NAME = "length"

_REACH = {"standard": 2048, "deep": 8192}
# Seconds. On a slow engine the ladder ends before a rung that would take longer, or time out.
_SLOWEST_RUNG = {"standard": 120, "deep": 240}
_TOKENS, _BEFORE_THE_MARK = 36, 12
_SHORTEST = 128
_STORY = "\n\nAfter all that, the most surprising thing was"


def ask(probing: Probing) -> None:
    card, info = probing.card, probing.info
    if not card or not info.can("prompt"):
        raise Skip("it needs raw prompts and the model's tokenizer")
    reach, recall = _REACH.get(probing.depth, _REACH["standard"]), Recall(probing.random(NAME))
    room = card.context_length or 2 * reach
    special = [card.window, card.rope and card.rope.trained_length, info.context_limit]
    marks = {512 * 2**step for step in range(8) if 512 * 2**step <= reach}
    marks |= {mark for mark in special if isinstance(mark, int) and _SHORTEST <= mark <= 2 * reach}
    if (limit := info.context_limit) and limit in marks:  # And one prompt that is plainly too long for the engine.
        marks = {mark for mark in marks if mark <= limit} | {int(1.15 * limit) + 64}
    taken, seconds = _SHORTEST, 0.0
    for mark in sorted({min(mark, room - _TOKENS) for mark in marks}):
        if seconds * (mark / taken) ** 2 > _SLOWEST_RUNG.get(probing.depth, _SLOWEST_RUNG["standard"]):
            break
        rung = _rung(probing, recall, mark)
        if not all(exchange.answered for exchange in rung):
            if not limit:
                _rung(probing, recall, _find_limit(probing, recall, taken, mark))
            break
        taken, seconds = mark, rung[0].reply.seconds or 0.0


def _prompt(probing: Probing, recall: Recall, length: int, ending: str) -> str:
    def size(sentences: int) -> int:
        return probing.token_count(recall.body(sentences) + ending)

    return recall.body(max(0, bisect_right(range(length // 6), length, key=size) - 1)) + ending


def _rung(probing: Probing, recall: Recall, mark: int) -> list[Exchange]:
    """Nothing is sent that would turn truncation off."""
    probes = []
    for name, ending in (("recall", recall.question), ("story", _STORY)):
        text = _prompt(probing, recall, mark - _BEFORE_THE_MARK // 3, ending)
        request = probing.spelled_out(Request.raw(text, temperature=0, max_tokens=_TOKENS))
        probes.append(Probe(name, request, {"mark": mark}))
    is_too_long = mark > (probing.info.context_limit or mark)
    return probing.send(NAME, probes[:1] if is_too_long else probes)


def _find_limit(probing: Probing, recall: Recall, taken: int, refused: int) -> int:
    while refused - taken > 2 * _BEFORE_THE_MARK:
        middle = (taken + refused) // 2
        request = Request.raw(_prompt(probing, recall, middle, _STORY), temperature=0, max_tokens=1)
        taken, refused = (middle, refused) if probing.send_one(NAME, "fits", request).answered else (taken, middle)
    return taken


def judge(evidence: Evidence) -> Judgement:
    rungs: dict[int, list[Exchange]] = defaultdict(list)
    for exchange in answered_by(evidence, NAME):
        if "mark" in exchange.notes:
            rungs[exchange.notes["mark"]].append(exchange)
    require_sound_basics(evidence)
    sound, findings = 0, list[Finding]()
    for mark, rung in sorted(rungs.items()):
        found = _counted_short(evidence, rung) or _shifted(evidence, rung)
        if not found and evidence.misfits(rung):
            if findings:
                break
            found = _explained(evidence, rung, sound)
        if found:
            findings.append(found)
        elif not findings:
            sound = mark
    refused = [e.notes["mark"] for e in evidence.exchanges if e.check == NAME and e.reply.refused and "mark" in e.notes]
    checked = f"up to {max(rungs, default=0):,} tokens" + (f"; {min(refused):,} was openly refused" if refused else "")
    return Judgement(checked, findings)


def _counted_short(evidence: Evidence, rung: list[Exchange]) -> Finding | None:
    """Only the first of a rung: a later one may be counted without its cached part."""
    for exchange, scores in evidence.scored(rung[:1]):
        counted, sent = exchange.reply.prompt_tokens, len(scores.prompt)
        is_short = counted and counted < 0.97 * sent - 8 and evidence.engine.counts_are_exact
        at_limit = counted and abs(counted - (evidence.engine.context_limit or 0)) <= 2
        if is_short and (at_limit or evidence.misfits(rung)):
            summary = f"The engine silently cuts a prompt of {sent:,} tokens down to {counted:,}."
            return _finding(evidence, "prompt-truncated", summary, rung, counted or 0, sent=sent)
    return None


def _shifted(evidence: Evidence, rung: list[Exchange]) -> Finding | None:
    limit, scored = evidence.engine.context_limit, evidence.scored(rung)
    if not limit or not scored or any(len(scores.prompt) > limit for _, scores in scored):
        return None
    # Output beyond the context can only come from dropping part of it.
    beyond = [exchange for exchange, scores in scored if len(scores.prompt) + scores.count > limit + 4]
    if not beyond:
        return None
    summary = f"At position {limit:,} the engine silently drops part of the context and goes on."
    made = _finding(evidence, "context-shift", summary, beyond, limit)
    does_harm = evidence.misfits(beyond) or evidence.choices(beyond).margins.max(initial=0) > evidence.firm
    return made if does_harm else made.model_copy(update={"severity": "warning"})


def _finding(evidence: Evidence, name: str, summary: str, rung: list[Exchange], value: int, **params: Any) -> Finding:
    measure = Measure(name="noise there", value=overall_noise(evidence.choices(rung)), limit=evidence.tolerance)
    blame: Blame = "settings" if name in ("prompt-truncated", "context-shift") else "engine"
    return finding(
        name, summary, rung, blame=blame, spot=evidence.worst_spot(rung), measures=[measure], value=value, **params
    )


def _keeping_last(count: int, head: int) -> PromptEdit:
    return PromptEdit(
        f"keep {head} and {count}", lambda _, ids: ids[:head] + ids[max(head, len(ids) - count + head) :], 3
    )


def _explained(evidence: Evidence, rung: list[Exchange], sound: int) -> Finding:
    """Candidates are fitted on the recall prompt, and count only if the whole rung then fits."""
    base, card, scored = evidence.assumption, evidence.reference.card, evidence.scored(rung)
    length = min(len(scores.prompt) for _, scores in scored)
    sizes = [size for size in (64 * 2**step for step in range(8)) if sound / 4 <= size < length]
    candidates: list[tuple[str, int, str, Assumption]] = []
    if card and card.window and card.window < length + _TOKENS:
        summary = f"The engine does not apply the model's attention window of {card.window:,} tokens."
        candidates.append(("attention-window", 0, summary, base.altering(window=0)))
    if card and card.rope and card.rope.scaling:
        summary = f"The engine does not apply the model's {card.rope.scaling} RoPE scaling."
        candidates.append(("rope-scale", 1, summary, base.altering(rope_scaling="none")))
    for size in sizes:
        summary = f"The engine attends only to about the last {size:,} tokens."
        candidates.append(("attention-window", size, summary, base.altering(window=size)))
        summary = f"The engine silently keeps only about {size:,} tokens of a longer prompt."
        candidates += [("prompt-truncated", size, summary, base.editing(_keeping_last(size, head))) for head in (0, 4)]
    candidates = [candidate for candidate in candidates if evidence.reference.can(candidate[3])]
    evidence.reference.score_under(rung, [candidate[3] for candidate in candidates])
    if candidates:
        name, value, summary, best = min(candidates, key=lambda c: overall_noise(evidence.choices(rung, c[3])))
        if not evidence.misfits(rung, best):
            return _finding(evidence, name, summary, rung, value)
    wild = [len(s.prompt) + np.flatnonzero(s.usable & (s.margins > evidence.firm)) for _, s in scored]
    start = int(min(np.concatenate(wild), default=length))
    mark = rung[0].notes["mark"]
    if start >= mark - 1 and len(np.concatenate(wild)) >= 3 and evidence.engine.context_limit is None:
        refused_later = any(e.check == NAME and e.reply.refused for e in evidence.exchanges)
        if refused_later:
            summary = f"Near position {start:,}, at its limit, the engine silently drops context and goes on."
            return _finding(evidence, "context-shift", summary, rung, start)
    held = f"holds up to {sound:,} tokens" if sound else "holds on short prompts"
    summary = f"Agreement with the model {held}, and has broken by position {start:,}."
    return _finding(evidence, "unexplained", summary, rung, start, position=start)


CHECK = Check(NAME, ("prompt-truncated", "context-shift", "attention-window", "rope-scale"), judge, ask)
