"""What the engine's count of prompt tokens says, which costs no replay."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gencheck.causes.cause import Cause
from gencheck.causes.trials import Trials, unit_of
from gencheck.model.image_files import UnusableImage
from gencheck.model.processor import Processor
from gencheck.records.exchange import Exchange
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, prompt_with_images
from gencheck.scorers.image_prompts import Dropped

NO_IMAGE = Hypothesis(image_swap=Dropped())
_SLACK_FOR_AN_IMAGE = 4  # Tokens: a blank line on either side.


def length(trials: Trials, exchange: Exchange, change: Hypothesis = NO_FAULT) -> int | None:
    """Of the prompt. None if the processor refuses the change."""
    assert trials.card
    try:
        return len(prompt_with_images(trials.card, exchange, trials.current + change)[0])
    except UnusableImage:
        return None


def surplus(trials: Trials, exchange: Exchange, change: Hypothesis = NO_FAULT) -> int | None:
    """How many more tokens the engine counts than the prompt has under the change."""
    counted, expected = exchange.reply.prompt_tokens, length(trials, exchange, change)
    return counted - expected if counted and expected and trials.inputs.engine.counts_are_exact else None


def slack(exchange: Exchange) -> int:
    return _SLACK_FOR_AN_IMAGE * len(exchange.request.images)


def fits(trials: Trials, exchange: Exchange, change: Hypothesis = NO_FAULT) -> bool:
    more = surplus(trials, exchange, change)
    return more is not None and abs(more) <= slack(exchange)


def is_miscounted(trials: Trials, exchange: Exchange) -> bool:
    """Some engines count only the text, which says nothing of the image."""
    is_counted = surplus(trials, exchange) is not None
    return is_counted and not fits(trials, exchange) and not fits(trials, exchange, NO_IMAGE)


def image_length(trials: Trials, exchange: Exchange, change: Hypothesis = NO_FAULT) -> int:
    """The tokens that its images bring."""
    return (length(trials, exchange, change) or 0) - (length(trials, exchange, NO_IMAGE) or 0)


def says_something(trials: Trials, exchange: Exchange) -> bool:
    """Whether a candidate has to give the engine's count."""
    return fits(trials, exchange) or is_miscounted(trials, exchange)


def processor_of(trials: Trials) -> Processor:
    assert trials.card
    assert trials.card.processor
    return trials.card.processor


def shown_by(trials: Trials, cause: Cause, ids: Collection[str]) -> Iterator[Cause]:
    """For a symptom. It takes two replies, to other images, that are both clearly not the model's."""
    off = [exchange for exchange in trials.off if exchange.id in ids and exchange in trials.inputs.measured]
    level = trials.inputs.budget.level("images", tests=2 * len(trials.replies))
    if off and trials.excess_over(trials.inputs.calibration.warn_at, off).is_over(level):
        is_alone = len(set(map(unit_of, off))) == 1
        yield replace(cause, excludes=frozenset(exchange.id for exchange in off), is_unconfirmed=is_alone)
