"""The replies that a search works on, under the causes found so far, and further causes tried on them."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gencheck.causes.cause import Cause
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange
from gencheck.records.scores import OWN_WEIGHTS, Floats, Scores
from gencheck.scorers.calibration import headroom_for
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis, changed_model, changes_the_input
from gencheck.scorers.measuring import break_point, under
from gencheck.scorers.observations import Observations, prompt_key
from gencheck.stats.budget import LIKELIER
from gencheck.stats.comparison import Comparison, best_step, compare
from gencheck.stats.excess import Excess, excess
from gencheck.stats.likelihood import Observed, Rounding

# These only size the work. Tokens count with their prompts.
_MOST_TOKENS, _TOKENS_FOR_A_LOGPROB, _TELLING_ROWS = 6000, 3, 16
_PLENTY_OF_NATS, _PLENTY_OF_PROMPTS, _FEWEST_PROMPTS, _PLENTY_OF_TOKENS = 200, 8, 3, 1000
_SHARES_OF_A_TWIN = (0, 0.2, 0.4, 0.7, 1)


class OutOfTime(Exception):
    pass


class Table(NamedTuple):
    """Some replies under several hypotheses, the current one first."""

    exchanges: list[Exchange]
    observed: Observed
    logits: list[Floats]


@dataclass(frozen=True)
class Trials:
    inputs: Observations
    given: Sequence[Exchange]
    deadline: float = math.inf

    @property
    def current(self) -> Hypothesis:
        return self.inputs.hypothesis

    @property
    def card(self) -> ModelCard | None:
        return self.inputs.reference.card

    def can(self, change: Hypothesis) -> bool:
        return self.inputs.reference.can(change)

    def under(self, cause: Cause, exchanges: Sequence[Exchange]) -> "Trials":
        cause = (cause.noise and cause.refit and cause.refit(self)) or cause  # Only then is its noise known.
        inputs = under(self.inputs.with_exchanges(exchanges), self.current + cause.change, self.inputs.excluded)
        return Trials(inputs, exchanges)

    @cached_property
    def rows(self) -> dict[str, Scores]:
        """By the exchange's id."""
        return {exchange.id: self.inputs.rows_to_judge(scores) for exchange, scores in self.inputs.scored(self.given)}

    def excess_over(self, limit: float, exchanges: Sequence[Exchange] | None = None) -> Excess:
        return excess(list(self.rows.values()) if exchanges is None else [self.rows[e.id] for e in exchanges], limit)

    @cached_property
    def excess(self) -> Excess:
        return self.excess_over(self.inputs.calibration.warn_at)

    @cached_property
    def replies(self) -> list[Exchange]:
        """Those that can be scored. The worst for their length come first, and then those with the most rows."""
        nats = dict(zip(self.rows, self.excess.by_reply, strict=True))
        worth = {}
        for name, rows in self.rows.items():  # With logprobs, the start of a reply will do.
            count = min(rows.count, _TELLING_ROWS if rows.logprobs is not None else rows.count)
            worth[name] = (nats[name] + min(count, rows.usable.sum()) / 100) / (len(rows.prompt) + count)
        return sorted((e for e in self.given if e.id in worth), key=lambda exchange: -worth[exchange.id])

    @cached_property
    def break_point(self) -> int | None:
        return None if self.inputs.is_about_images else break_point(self.inputs, self.replies)

    @property
    def is_over(self) -> bool:
        return self.excess.is_over(LIKELIER) or bool(self.break_point)

    @cached_property
    def off(self) -> list[Exchange]:
        """The replies that are over the limit."""
        is_off = dict(zip(self.rows, self.excess.is_off, strict=True))
        return [e for e in self.replies if is_off[e.id] or self.break_point] if self.is_over else []

    @property
    def is_mostly_over(self) -> bool:
        return 2 * len(self.off) > len(self.replies)

    @cached_property
    def is_suspect(self) -> bool:
        """Where the precision is not known, noise within the limit may be a large fault of a finer engine."""
        calibration = self.inputs.calibration
        if self.is_over or calibration.basis != "assumed" or self.inputs.is_about_images:
            return self.is_over
        return self.excess_over(headroom_for("8") * calibration.usual_noise).is_over(LIKELIER)

    @property
    def is_explained(self) -> bool:
        """No more noise is left than a healthy engine has."""
        calibration = self.inputs.calibration
        usual = calibration.warn_at if self.inputs.is_about_images else calibration.usual_noise
        # Routing ties leave a few replies over it.
        if self.inputs.reference.has_experts and calibration.noise <= usual:
            return not self.is_over
        return not self.is_over and not self.excess_over(usual).is_over(LIKELIER)

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """Those on which causes are compared. A large fault needs few."""
        with_logprobs = [exchange for exchange in self.replies if self.rows[exchange.id].logprobs is not None]
        nats, taken, tokens = dict(zip(self.rows, self.excess.by_reply, strict=True)), list[Exchange](), 0
        for exchange in self.off or with_logprobs or self.replies:
            prompts = len(set(map(unit_of, taken)))
            is_plenty = sum(nats[each.id] for each in taken) > _PLENTY_OF_NATS and (
                prompts >= _PLENTY_OF_PROMPTS or tokens > _PLENTY_OF_TOKENS
            )
            if prompts >= _FEWEST_PROMPTS and (is_plenty or tokens > _MOST_TOKENS):
                break
            if self.rows[exchange.id].usable.any():
                taken.append(exchange)
                tokens += self.rows[exchange.id].length
        return taken

    def changes(self, cause: Cause, exchange: Exchange) -> bool:
        change = cause.replayed
        if not self.card or not (change.edits or change.image_swap or change.images != NO_FAULT.images):
            return True
        return changes_the_input(self.card, exchange, self.current, self.current + change)

    def changed_by(self, cause: Cause) -> list[Exchange]:
        return [e for e in (self.replies if shows_in_tokens(cause) else self.exchanges) if self.changes(cause, e)]

    def sample(self, cause: Cause, tokens: float) -> list[Exchange]:
        """The first of the replies that it changes, cut short where that loses nothing."""
        if shows_in_tokens(cause):  # It costs no replay.
            return self.replies
        sample = []
        # One or two images fill a sample. Where most are off, the worst may have a further fault of their own kind.
        worst = len(self.exchanges) // 3 if self.inputs.is_about_images and self.is_mostly_over else 0
        for exchange in (*self.exchanges[worst:], *self.exchanges[:worst]):
            if tokens > 0 and self.changes(cause, exchange):
                rows = self.rows[exchange.id]
                weight = _TOKENS_FOR_A_LOGPROB if rows.logprobs is None else 1
                kept = max(weight * tokens / 2, len(rows.prompt) / 2)
                can_cut = self.is_suspect and not self.break_point and self.card and rows.count > 1.5 * kept
                sample.append(_head(exchange, rows, int(kept)) if can_cut else exchange)
                tokens -= rows.length / weight
        return sample

    def prepare(self, trials: Sequence[tuple[Sequence[Exchange], Hypothesis]]) -> None:
        """One sweep for all these changes."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        wanted = [(exchanges, self.current + change) for exchanges, change in trials]
        self.inputs.reference.prepare([*wanted, *((exchanges, self.current) for exchanges, _ in trials)])

    def table(self, exchanges: Sequence[Exchange], *changes: Hypothesis, by_tokens: bool = False) -> Table:
        hypotheses = [self.current, *(self.current + change for change in changes)]
        # The twin also makes up for the current replay's routing ties. Any change flips those, and would lose by it.
        flips_ties = bool(changes) and self.inputs.reference.has_experts
        is_twinned = not (by_tokens or flips_ties) and bool(self._share_of_the_twin)
        scored = self.inputs.reference.score_under(exchanges, hypotheses + [self._twin] * is_twinned)
        kept = [place for place in range(len(exchanges)) if all(row[place] for row in scored)]
        rows = [[self.inputs.rows_to_judge(scores) for place in kept if (scores := row[place])] for row in scored]
        rounding = Rounding(rows[0], rows.pop(), self._share_of_the_twin) if is_twinned else None
        observed = Observed(*rows, rounding=rounding, by_tokens=by_tokens)
        return Table([exchanges[place] for place in kept], observed, list(map(observed.logits, rows)))

    def compare(self, cause: Cause, exchanges: Sequence[Exchange], *, in_part: bool = False) -> Comparison:
        """`in_part` goes only as far towards the cause as fits best, which shows whether it is on the way."""
        scored, observed, (before, after) = self.table(exchanges, cause.replayed, by_tokens=shows_in_tokens(cause))
        found = compare(observed, before, after)
        if len(observed) and (in_part or cause.noise):
            (length,) = best_step(observed, before, [after - before], 0, 1, steps=2 if in_part else 8).lengths
            found = max(found, compare(observed, before, before + length * (after - before)), key=lambda c: c.share)
        by_id = dict(zip((exchange.id for exchange in scored), found.by_reply, strict=True))
        return found._replace(by_reply=np.array([by_id.get(exchange.id, 0.0) for exchange in exchanges]))

    @property
    def _twin(self) -> Hypothesis:
        return self.current + changed_model(rounding=OWN_WEIGHTS)

    @cached_property
    def _share_of_the_twin(self) -> float:
        """With its own weights, the engine makes a part of the very errors that are simulated. That is no noise."""
        if self.inputs.calibration.precision != OWN_WEIGHTS or self.is_over or self.inputs.is_about_images:
            return 0.0
        exact, twin = (self.inputs.noise_rows(self.exchanges, each) for each in (self.current, self._twin))
        if len(exact) != len(twin):
            return 0.0
        observed = Observed(exact)
        before, after = observed.logits(exact), observed.logits(twin)
        return max(_SHARES_OF_A_TWIN, key=lambda s: observed.likelihood(before + s * (after - before)).values.sum())


def shows_in_tokens(cause: Cause) -> bool:
    """A penalty changes which token is chosen, and need not change the logprobs."""
    return cause.change.hidden_penalty is not None


def unit_of(exchange: Exchange) -> object:
    """Replies to one prompt, or about one image, do not confirm each other."""
    return exchange.request.images or prompt_key(exchange)


def by_unit(exchanges: Sequence[Exchange], values: Floats) -> Floats:
    """Sums the rows of `values`."""
    units = list(dict.fromkeys(map(unit_of, exchanges)))
    sums = np.zeros((len(units), *values.shape[1:]))
    np.add.at(sums, np.array([units.index(unit_of(exchange)) for exchange in exchanges], int), values)
    return sums


def _head(exchange: Exchange, rows: Scores, tokens: int) -> Exchange:
    return exchange.model_copy(update={"reply": exchange.reply.model_copy(update={"token_ids": rows.output[:tokens]})})
