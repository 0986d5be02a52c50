"""An attention window that the model does not declare, or its own window not applied."""

from gencheck.diagnosis.trial import Cause, Trial


def _limited(size: int) -> Cause:
    summary = f"The engine attends only to about the last {size} tokens."
    return Cause("attention-window", summary, lambda base: base.altering(window=size), {"value": size})


def propose(trial: Trial) -> list[Cause]:
    if not trial.is_blatant or not trial.card:
        return []
    scored = [scores for _, scores in trial.evidence.scored(trial.exchanges)]
    longest = max(len(scores.prompt) + scores.count for scores in scored)
    causes = []
    if (declared := trial.card.window) and declared < longest:
        summary = f"The engine does not apply the model's attention window of {declared} tokens."
        params = {"value": 0, "declared": declared}
        causes.append(Cause("attention-window", summary, lambda base: base.altering(window=0), params))
    # A window changes nothing before its own length, so the first clear disagreements bound it.
    clear = max(1.0, 5 * trial.evidence.allowance.limit if trial.evidence.allowance.is_known else 0)
    firsts = sorted(
        len(s.prompt) + int(rows.argmax()) for s in scored if (rows := s.usable & (s.margins > clear)).any()
    )
    bound = firsts[len(firsts) // 4] if firsts else 0
    sizes = [size for size in (2**power for power in range(3, 14)) if bound / 4 < size <= bound]
    best = trial.best_of([*causes, *map(_limited, sizes)])
    if not best or not (size := best[0].params["value"]):
        return best
    for step in (size // 4, size // 8, size // 16):
        if trial.compare([best[0].assume(trial.current)], trial.choosing)[0].after <= trial.evidence.allowance.limit:
            break
        size = best[0].params["value"]
        best = trial.best_of([_limited(size + change) for change in (0, -step, step, 2 * step) if size + change > 1])
    return best
