"""What the engine is taken to be doing when its output is scored. It is plain data, so it can be compared."""

from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from gencheck.model.card import ModelCard
from gencheck.model.image_files import UnusableImage
from gencheck.model.template import TemplateRefuses
from gencheck.records.exchange import Exchange
from gencheck.records.image import ImageChange, ProcessorInput
from gencheck.records.scores import ModelChange
from gencheck.scorers.image_prompts import ImageSwap
from gencheck.scorers.prompt_edits import PromptEdit, with_edits
from gencheck.stats.penalties import Penalty


@dataclass(frozen=True)
class WrongSlot:
    """The logits come from another position than the last real token's."""

    padding: tuple[int, ...]
    """Tokens that follow the real ones. Empty for the position before."""
    tokens: int
    """For how many of a reply's first tokens. With more than one, the later ones are not judged."""


@dataclass(frozen=True)
class Hypothesis:
    model_change: ModelChange = field(default_factory=ModelChange)
    edits: tuple[PromptEdit, ...] = ()
    hidden_penalty: Penalty | None = None
    """For requests that set none."""
    penalty_is_forced: bool = False
    """The hidden penalty holds even when a request turns it off."""
    obeys_penalties: bool = True
    slot: WrongSlot | None = None
    recorded: str | None = None
    """One of a baseline's own causes."""
    logprob_factor: float = 1.0
    """The engine's logprobs are the model's divided by this."""
    cache: ModelChange = field(default_factory=ModelChange)
    cache_noise: float = 0.0
    """A quantised KV cache, and the noise that it adds. It cannot be replayed exactly, so it is only allowed for."""
    images: ImageChange = field(default_factory=ImageChange)
    image_swap: ImageSwap | None = None

    def __add__(self, other: "Hypothesis") -> "Hypothesis":
        """Both at once. Where they differ on one value, the second holds."""
        edits = tuple(sorted((*self.edits, *other.edits), key=lambda edit: edit.stage))
        ours, theirs = self.model_change, other.model_change
        joined = {name: getattr(ours, name) + getattr(theirs, name) for name in ("rope", "blocks", "fields")}
        change = replace(_overlaid(ours, theirs), **joined)
        return _overlaid(self, other).but(model_change=change, edits=edits, images=self.images + other.images)

    def but(self, **changes: Any) -> "Hypothesis":
        return replace(self, **changes)


NO_FAULT = Hypothesis()

_Data = TypeVar("_Data", Hypothesis, ModelChange)


def _overlaid(under: _Data, over: _Data) -> _Data:
    values, default = {each.name: getattr(over, each.name) for each in fields(over)}, type(over)()
    return replace(under, **{name: value for name, value in values.items() if value != getattr(default, name)})


def changed_model(**changes: Any) -> Hypothesis:
    return Hypothesis(ModelChange(**changes))


def edited_prompt(edit: PromptEdit) -> Hypothesis:
    return Hypothesis(edits=(edit,))


def prompt_with_images(
    card: ModelCard, exchange: Exchange, hypothesis: Hypothesis
) -> tuple[tuple[int, ...], ProcessorInput | None]:
    """The tokens of a request, and what the processor gets. None if it has no image, or none is left."""
    request = hypothesis.image_swap.apply(exchange) if hypothesis.image_swap else exchange.request
    ids = card.prompt_ids(request, hypothesis.images)
    ids = with_edits(hypothesis.edits, card, exchange.model_copy(update={"request": request}), ids)
    if not request.images:
        return tuple(ids), None
    return tuple(ids), card.processor_input(request, hypothesis.images)


def changes_the_input(card: ModelCard, exchange: Exchange, before: Hypothesis, after: Hypothesis) -> bool:
    """Whether the model then gets other tokens or other pixels."""
    try:
        both = [prompt_with_images(card, exchange, each) for each in (before, after)]
    except (UnusableImage, TemplateRefuses):
        return False
    return len({(ids, given and card.processor and card.processor.digest(given)) for ids, given in both}) > 1
