"""Some replies disagree with the model and others do not, as when one replica of several is broken."""

from collections.abc import Iterator, Sequence

from gencheck.causes.cause import Cause, Family
from gencheck.causes.trials import Trials, unit_of
from gencheck.records.exchange import Exchange
from gencheck.stats.budget import LIKELIER, ROUNDS_OF_PROBES

ID = "intermittent"


def are_alike(first: Exchange, second: Exchange) -> bool:
    """A bad replica is told from a bad prompt by a second reply to it. In a log, one to its like has to do."""
    if first.check:
        return unit_of(first) == unit_of(second)
    return bool(first.request.messages) == bool(second.request.messages)


def _symptoms(trials: Trials, found: Sequence[Cause]) -> Iterator[Cause]:
    inputs, level = trials.inputs, trials.inputs.budget.level("cause", tests=ROUNDS_OF_PROBES)
    # Where no temperature is known, tokens that stray may have been drawn at a low one.
    off = [e for e in trials.off if e.request.settings.greedy or trials.rows[e.id].logprobs is not None]
    sound = [exchange for exchange in trials.replies if exchange not in trials.off]
    if not off or trials.excess.uneven_nats < level.nats or any(cause.on_some_replies for cause in found):
        return
    if any(exchange.check for exchange in off):
        twice = [exchange for exchange in sound if any(are_alike(exchange, other) for other in off)]
        again = [exchange for exchange in off if any(are_alike(exchange, other) for other in twice)]
        is_shown = bool(twice) and not trials.excess_over(inputs.calibration.warn_at, twice).is_over(LIKELIER)
        is_shown = is_shown and trials.excess_over(inputs.calibration.warn_at, again).is_over(LIKELIER)
    else:
        alike = [exchange for exchange in off if any(_is_as_hard(trials, other, exchange) for other in sound)]
        is_shown = len(alike) > max(1, len(off) / 2)
        is_shown = is_shown and trials.excess_over(inputs.calibration.fail_at, off).is_over(level)
    if is_shown:
        summary = f"{len(off):,} of {len(trials.replies):,} replies disagree with the model, and the others do not."
        share = round(len(off) / len(trials.replies), 3)
        yield Cause(ID, summary, params={"value": share}, excludes=frozenset(exchange.id for exchange in off))


def _is_as_hard(trials: Trials, first: Exchange, second: Exchange) -> bool:
    return are_alike(first, second) and trials.rows[first.id].length >= trials.rows[second.id].length


FAMILY = Family("a fault in some replies", (ID,), symptoms=_symptoms)
