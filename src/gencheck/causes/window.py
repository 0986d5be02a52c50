"""An attention window that the model does not declare, or its own window not applied."""

from collections.abc import Sequence

from gencheck.causes.search_round import Cause, SearchRound
from gencheck.model.card import ModelCard
from gencheck.scorers.hypothesis import changed_model


def _limited(size: int) -> Cause:
    summary = f"The engine attends only to about the last {size:,} tokens."
    return Cause("attention-window", summary, changed_model(window=size), {"value": size})


def on_long_prompts(card: ModelCard, length: int, sizes: Sequence[int]) -> list[Cause]:
    causes = list(map(_limited, sizes))
    if not card.window or card.window >= length:
        return causes
    summary = f"The engine does not apply the model's attention window of {card.window:,} tokens."
    return [Cause("attention-window", summary, changed_model(window=0), {"value": 0, "declared": card.window}), *causes]


def propose(search: SearchRound) -> list[Cause]:
    if not search.is_far_off or not search.card:
        return []
    if search.has_logprobs and not (search.is_over_the_limit or search.break_point):
        return []
    scored, calibration = [scores for _, scores in search.inputs.scored(search.exchanges)], search.inputs.calibration
    longest = max(len(scores.prompt) + scores.count for scores in scored)
    # A window changes nothing before its own length, so the first clear disagreements bound it.
    clear = max(1.0, 0 if calibration.basis == "assumed" else 5 * calibration.warn_at)
    firsts = sorted(
        len(s.prompt) + int(rows.argmax()) for s in scored if (rows := s.usable & (s.margins > clear)).any()
    )
    bound = search.break_point or (firsts[len(firsts) // 4] if firsts else 0)
    bound += bound // 4 * search.has_logprobs
    sizes = [size for size in (2**power for power in range(3, 14)) if bound / 4 < size <= bound]
    best = search.best_of(on_long_prompts(search.card, longest, sizes))
    if not best or not (size := best[0].params["value"]):
        return best
    for step in (size // 4, size // 8, size // 16):
        if search.compare([search.current + best[0].change], search.choosing)[0].after <= calibration.warn_at:
            break
        size = best[0].params["value"]
        best = search.best_of([_limited(size + change) for change in (0, -step, step, 2 * step) if size + change > 1])
    return best
