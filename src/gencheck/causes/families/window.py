"""An attention window that the model does not declare, or its own window not applied, or a token off."""

from collections.abc import Iterator, Sequence

from gencheck.causes.cause import Cause, Family
from gencheck.causes.trials import Trials
from gencheck.scorers.hypothesis import changed_model

ID = "attention-window"
_SIZES = tuple(2**power for power in range(3, 14))


def _limited(size: int) -> Cause:
    def neighbours() -> Iterator[Cause]:
        steps = {size // 4, size // 8, size // 16, 1} - {0}
        return (_limited(size + way * step) for step in sorted(steps) for way in (-1, 1) if size + way * step > 1)

    summary = f"The engine attends only to about the last {size:,} tokens."
    return Cause(ID, summary, changed_model(window=size), {"value": size}, neighbours=neighbours)


def _longest(trials: Trials) -> int:
    return max(rows.length for rows in trials.rows.values())


def of_its_own_window(trials: Trials) -> Iterator[Cause]:
    if (own := trials.card and trials.card.window) and own < _longest(trials):
        summary = f"The engine does not apply the model's attention window of {own:,} tokens."
        yield Cause(ID, summary, changed_model(window=0), {"value": 0, "declared": own})
        for size in (own - 1, own + 1):  # Ports differ on whether a token counts in its own window.
            summary = f"The engine's attention window is {size:,} tokens; the model's is {own:,}."
            yield Cause(
                ID, summary, changed_model(fields=(("sliding_window", size),)), {"value": size, "declared": own}
            )


def forms(trials: Trials, sizes: Sequence[int] = _SIZES) -> Iterator[Cause]:
    yield from of_its_own_window(trials)
    yield from (_limited(size) for size in sizes if size < _longest(trials))


FAMILY = Family("an attention window", (ID,), forms=forms)
