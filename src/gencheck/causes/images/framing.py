"""Other tokens around an image, or the image in another place of its message."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from gencheck.causes.cause import Cause
from gencheck.causes.fitting import best_of
from gencheck.causes.images import counts
from gencheck.causes.trials import Trials
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, PromptDifference
from gencheck.scorers.hypothesis import Hypothesis, edited_prompt, prompt_with_images
from gencheck.scorers.image_prompts import AroundImages, Moved, WithoutMarkers

PART = "images"
_SPACES: dict[str | int, str] = {"": "", " ": "adds a space", "\n": "adds a line end", "\n\n": "adds a blank line"}
_SPACES |= {2: "leaves out the blank line", 1: "leaves out a space or line end"}
_SHORTEST_RUN = 4
FIX = (
    "Report it to the engine's maintainers, or give the engine a chat template that renders images as the model's does."
)


def _cause(summary: str, change: Hypothesis, *, is_minor: bool) -> Cause:
    return Cause("chat-template", summary, change, {"part": PART}, "warning" if is_minor else "error", fix=FIX)


def _forms() -> Iterator[Cause]:
    """The likeliest first."""
    for before, after in sorted(product(_SPACES, repeat=2), key=lambda pair: -pair.count(""))[1:]:
        sides = [f"{_SPACES[space]} {side}" for space, side in ((before, "before"), (after, "after")) if _SPACES[space]]
        summary = f"The engine {' and '.join(sides)} an image, unlike the model's template and processor."
        yield _cause(summary, edited_prompt(AroundImages(before, after)), is_minor=True)
    for is_start, side in ((True, "before"), (False, "after")):
        summary = f"The engine puts images {side} the text of their message, wherever they were sent."
        yield _cause(summary, Hypothesis(image_swap=Moved(is_start)), is_minor=True)
    for are_kept, which in ((True, "between the tiles of"), (False, "around")):
        summary = f"The engine leaves out the tokens that the model's processor puts {which} an image."
        yield _cause(summary, edited_prompt(WithoutMarkers(are_outer_kept=are_kept)), is_minor=False)


def forms_for(trials: Trials, exchange: Exchange) -> Iterator[Cause]:
    """Each that gives another prompt, and the engine's count if that is known."""
    assert trials.card
    seen = {prompt_with_images(trials.card, exchange, trials.current)[0]}
    is_counted = counts.says_something(trials, exchange)
    for cause in _forms():
        ids = prompt_with_images(trials.card, exchange, trials.current + cause.change)[0]
        if ids not in seen and not (is_counted and len(ids) != exchange.reply.prompt_tokens):
            seen.add(ids)
            yield cause


def by_count(trials: Trials) -> Iterator[Cause]:
    """Even within the limit. It stays only if the replay bears it out, once the other causes are known."""
    counted = next((e for e in trials.replies if counts.surplus(trials, e) and counts.fits(trials, e)), None)
    if counted and (cause := best_of(trials, list(forms_for(trials, counted)))):
        yield replace(cause, is_counted=True, refit=lambda others: next(by_count(others), None))


def illustrate(trials: Trials, exchange: Exchange, cause: Cause, evidence: Evidence) -> None:
    def shown(hypothesis: Hypothesis) -> str:
        assert trials.card
        text = trials.inputs.reference.text(prompt_with_images(trials.card, exchange, hypothesis)[0])
        return re.sub(
            rf"([<\[][^<\[]{{1,40}}?)\1{{{_SHORTEST_RUN},}}", lambda run: f"{run[1]}×{len(run[0]) // len(run[1])}", text
        )

    evidence.prompts = PromptDifference(expected=shown(trials.current), seen=shown(trials.current + cause.change))
