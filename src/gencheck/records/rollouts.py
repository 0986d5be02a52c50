"""How an engine's logprobs of its chosen tokens stand to the model's."""

from gencheck.records.base import Record

CLIPPED_AT = 0.2
"""PPO's usual range."""


class Ratios(Record):
    """The model's probability over the engine's: the least and the greatest."""

    tokens: tuple[float, float]
    sequences: tuple[float, float]
    outside: float
    """The share of tokens whose ratio is further than CLIPPED_AT from 1."""

    def pooled(self, other: "Ratios", weight: float) -> "Ratios":
        """`weight` is the other's share of the tokens."""
        tokens, sequences = (
            (min(a + b), max(a + b)) for a, b in ((self.tokens, other.tokens), (self.sequences, other.sequences))
        )
        return Ratios(
            tokens=tokens, sequences=sequences, outside=self.outside + weight * (other.outside - self.outside)
        )


class WorstToken(Record):
    exchange: str
    position: int
    text: str
    engine: float
    model: float


class Rollouts(Record):
    tokens: int
    logprobs_are: str
    """`raw`, `after temperature` or `after the sampler`. The model's are taken in the same form."""
    k3: float
    expected_k3: float | None = None
    """From a healthy engine of that precision, simulated on the same tokens."""
    ratios: Ratios
    expected_ratios: Ratios | None = None
    worst: list[WorstToken] = []  # noqa: RUF012 - pydantic copies it

    def __add__(self, other: "Rollouts") -> "Rollouts":
        weight, ours, theirs = other.tokens / (self.tokens + other.tokens), self.expected_ratios, other.expected_ratios
        expected = (
            self.expected_k3
            and other.expected_k3
            and self.expected_k3 + weight * (other.expected_k3 - self.expected_k3)
        )
        return Rollouts(
            tokens=self.tokens + other.tokens,
            logprobs_are=self.logprobs_are,
            k3=self.k3 + weight * (other.k3 - self.k3),
            expected_k3=expected,
            ratios=self.ratios.pooled(other.ratios, weight),
            expected_ratios=ours and theirs and ours.pooled(theirs, weight),
            worst=sorted(self.worst + other.worst, key=lambda each: -abs(each.engine - each.model))[: len(self.worst)],
        )
