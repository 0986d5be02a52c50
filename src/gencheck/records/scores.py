"""What the reference thinks at each position of one reply."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from gencheck.records.image import ProcessorInput

Floats = NDArray[np.floating]
Ints = NDArray[np.integer]
Mask = NDArray[np.bool_]

NO_TOKEN = -1
UNROUNDED = "none"
"""As a precision to simulate: float32 arithmetic, whatever the reference's own type."""
OWN_WEIGHTS = "own"
"""As a precision to simulate: the weights are quantised already, so only the activations are rounded."""


@dataclass(frozen=True)
class Replay:
    """Tokens to score after a prompt."""

    prompt: tuple[int, ...]
    output: tuple[int, ...]
    whole_distribution: bool = False
    """Sampled tokens need the tail as well as the top."""
    images: ProcessorInput | None = None


Part = Literal["attention", "mlp", "recurrent", "convolution", "router"]
Pairing = Literal["pairing", "inverse pairing", "whole head pairing"]
Routing = Literal["no bias", "biased weights", "scoring"]
BlockKind = Literal["gain", "sharpness", "no rope", "rope", "groups"] | Pairing | Routing


class BlockChange(NamedTuple):
    """Another output of one part of a layer."""

    layer: int
    part: Part
    kind: BlockKind = "gain"
    gain: float = 1.0
    """On its output. For `sharpness` and for a router, on the scores from which it takes a softmax."""


class CacheFormat(NamedTuple):
    """How the keys, or the values, are rounded in a KV cache."""

    name: str
    """A GGUF type such as `q4_0`; `fp8`; or `int4` and the like, with one scale for a whole head."""
    is_rotated: bool = False
    """By a Hadamard matrix, before they are rounded."""
    is_interleaved: bool = False
    """The two halves of a head lie in pairs, as in a GGUF file of Llama."""


FieldValue = bool | int | float | str | tuple[str, ...] | None


class RopeChange(NamedTuple):
    name: str
    """A key of the config's rope_parameters, or one of these four.

    `scale` divides the positions, and `magnitude` multiplies the cosines and sines. `yarn` is the factor of a YaRN
    scaling that is not declared. `long` uses LongRoPE's long factors at every length.
    """
    value: FieldValue
    layer_type: str | None = None
    """None for every layer."""


class DeclaredField(NamedTuple):
    """One of the model's config."""

    name: str
    value: FieldValue
    default: FieldValue
    """transformers' own, for this architecture."""


@dataclass(frozen=True)
class ModelChange:
    """A change to the reference's arithmetic."""

    rope: tuple[RopeChange, ...] = ()
    window: int | None = None
    """Each token sees this many tokens, itself included. 0 lifts the model's own window."""
    rounding: str | None = None
    """A precision to simulate."""
    dither: int = 0
    """Each gives other rounding errors of the same size."""
    blocks: tuple[BlockChange, ...] = ()
    swapped: tuple[int, int] | None = None
    """Two layers that run in each other's place."""
    fields: tuple[tuple[str, FieldValue], ...] = ()
    """Other values in the model's config."""
    keys: CacheFormat | None = None
    values: CacheFormat | None = None

    @property
    def has_fitted_rope(self) -> bool:
        """Its error grows with the position. A kind of scaling that is turned on or off has none."""
        return any(isinstance(change.value, float) for change in self.rope)

    @property
    def shared_part(self) -> "ModelChange":
        """What has to be the same for all the replays in one pack."""
        return ModelChange(rounding=self.rounding, dither=self.dither, swapped=self.swapped, fields=self.fields)

    @property
    def first_layer(self) -> int:
        """Below it, the layers give what they give under `without_layers`."""
        return min((*(block.layer for block in self.blocks), *(self.swapped or ())), default=0)

    @property
    def without_layers(self) -> "ModelChange":
        return replace(self, blocks=(), swapped=None)


Job = tuple[Replay, ModelChange]


@dataclass(frozen=True)
class Scores:
    """One row for each token of the reply, and a last row (NO_TOKEN) for what would have come next."""

    prompt: tuple[int, ...]
    tokens: Ints
    chosen: Floats
    """The logit of the engine's token."""
    top_ids: Ints
    top_logits: Floats
    """Best first."""
    log_total: Floats
    end_logit: Floats
    """The best logit among the model's end tokens."""
    usable: Mask
    """False where the engine's token is not known for sure."""
    tail_logits: Floats | None = None
    tail_counts: Floats | None = None
    """The rest of the vocabulary, as a histogram."""
    hidden: tuple[int, ...] = ()
    """Rows whose special token the text did not show, and which were inferred."""
    known_rows: int | None = None
    """A baseline knows nothing past a fork: the rows from here on only fill the place."""
    known_rivals: int | None = None
    """Under one of its causes, a baseline knows only so many of the best tokens."""
    logprob_ids: Ints | None = None
    logprobs: Floats | None = None
    """The engine's own, for its best tokens. NaN where it gave none."""
    chosen_logprobs: Floats | None = None
    """Likewise for its own token, if it gave no others."""
    temperature: float = 0.0
    """The highest at which a healthy engine may have drawn these tokens."""

    @property
    def count(self) -> int:
        return len(self.tokens) - 1

    @property
    def length(self) -> int:
        return len(self.prompt) + self.count

    @property
    def output(self) -> list[int]:
        return self.tokens[:-1].tolist()

    @property
    def margins(self) -> Floats:
        return np.maximum(self.top_logits[:, 0] - self.chosen, 0)

    @property
    def end_probability(self) -> Floats:
        return np.exp(self.end_logit - self.log_total)

    @property
    def end_lead(self) -> Floats:
        """How far ending leads going on, in logits. Negative where the reference would go on."""
        goes_on = np.where(self.top_logits == self.end_logit[:, None], -np.inf, self.top_logits).max(axis=1)
        return self.end_logit - goes_on

    def knows(self, row: int) -> bool:
        return self.known_rows is None or row < self.known_rows

    def logits_of(self, ids: Ints) -> Floats:
        """For one row of ids a position. A token outside the stored top gets the lowest stored logit."""
        matches = ids[:, :, None] == self.top_ids[:, None, :]
        stored = np.take_along_axis(self.top_logits, matches.argmax(axis=2), axis=1)
        stored = np.where(matches.any(axis=2), stored, self.top_logits[:, -1:])
        return np.where(ids == self.tokens[:, None], self.chosen[:, None], stored)

    def choosing(self, tokens: Ints) -> Self:
        """The same contexts, had these tokens been picked."""
        return replace(self, tokens=tokens, chosen=self.logits_of(tokens[:, None])[:, 0])

    def as_answered_by(self, other: Self) -> Self:
        """The same contexts, had a greedy engine computed the other's logits."""
        answered = replace(self.choosing(other.top_ids[:, 0]), temperature=0.0)
        if self.chosen_logprobs is not None:
            return replace(
                answered, chosen_logprobs=other.top_logits[:, 0] - other.log_total + 0 * self.chosen_logprobs
            )
        if self.logprobs is None:
            return answered
        top = np.s_[:, : self.logprobs.shape[1]]
        return replace(answered, logprob_ids=other.top_ids[top], logprobs=other.top_logits[top] + 0 * self.logprobs)

    def with_logits(self, top_logits: Floats, chosen: Floats) -> Self:
        """New logits for the same tokens, put in order again."""
        order = np.argsort(-top_logits, axis=1, kind="stable")
        was_end = self.top_logits == self.end_logit[:, None]
        moved_end = np.take_along_axis(top_logits, was_end.argmax(axis=1)[:, None], axis=1)[:, 0]
        return replace(
            self,
            top_ids=np.take_along_axis(self.top_ids, order, axis=1),
            top_logits=np.take_along_axis(top_logits, order, axis=1),
            chosen=chosen,
            end_logit=np.where(was_end.any(axis=1), moved_end, self.end_logit),
        )

    def only(self, rows: Mask) -> Self:
        return replace(self, usable=self.usable & rows)
