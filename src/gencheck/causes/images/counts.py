"""What the engine's count of prompt tokens says, which costs no replay."""

from gencheck.causes.search_round import SearchRound
from gencheck.model.image_files import UnusableImage
from gencheck.model.processor import Processor
from gencheck.records.exchange import Exchange
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, prompt_with_images
from gencheck.scorers.image_prompts import Dropped

NO_IMAGE = Hypothesis(image_swap=Dropped())
_SLACK_FOR_AN_IMAGE = 4  # Tokens: a blank line on either side.


def length(search: SearchRound, exchange: Exchange, change: Hypothesis = NO_FAULT) -> int | None:
    """Of the prompt. None if the processor refuses the change."""
    assert search.card
    try:
        return len(prompt_with_images(search.card, exchange, search.current + change)[0])
    except UnusableImage:
        return None


def surplus(search: SearchRound, exchange: Exchange, change: Hypothesis = NO_FAULT) -> int | None:
    """How many more tokens the engine counts than the prompt has under the change."""
    counted, expected = exchange.reply.prompt_tokens, length(search, exchange, change)
    return counted - expected if counted and expected and search.inputs.engine.counts_are_exact else None


def slack(exchange: Exchange) -> int:
    return _SLACK_FOR_AN_IMAGE * len(exchange.request.images)


def fits(search: SearchRound, exchange: Exchange, change: Hypothesis = NO_FAULT) -> bool:
    more = surplus(search, exchange, change)
    return more is not None and abs(more) <= slack(exchange)


def is_miscounted(search: SearchRound, exchange: Exchange) -> bool:
    """Some engines count only the text, which says nothing of the image."""
    is_counted = surplus(search, exchange) is not None
    return is_counted and not fits(search, exchange) and not fits(search, exchange, NO_IMAGE)


def image_length(search: SearchRound, exchange: Exchange, change: Hypothesis = NO_FAULT) -> int:
    """The tokens that its images bring."""
    return (length(search, exchange, change) or 0) - (length(search, exchange, NO_IMAGE) or 0)


def says_something(search: SearchRound, exchange: Exchange) -> bool:
    """Whether a candidate has to give the engine's count."""
    return fits(search, exchange) or is_miscounted(search, exchange)


def processor_of(search: SearchRound) -> Processor:
    assert search.card
    assert search.card.processor
    return search.card.processor
