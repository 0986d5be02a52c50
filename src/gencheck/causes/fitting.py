"""From many forms to a few, on more and more tokens; and their values. Each step is one sweep for all of them."""

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gencheck.causes.cause import Cause, Dial, Family, Values
from gencheck.causes.trials import Trials
from gencheck.records.exchange import Exchange
from gencheck.records.scores import Floats
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.stats.budget import LIKELIER
from gencheck.stats.comparison import Comparison, best_step
from gencheck.stats.thresholds import LEAST_EFFECT

# These only size the work.
_HEATS = ((32, 12), (160, 4))  # The tokens for each form, and the forms that go on.
_MOST_STEPS, _WORTH_A_REPLAY_NATS, _FAR_BEHIND = 7, 1.0, 0.5
_FURTHEST, _PROBE = 30, 0.04  # In multiples of the last step, and as a share of a value.
_ERRORS_TO_A_ROUND_VALUE = 1.5


@dataclass(frozen=True, eq=False)
class Suspect:
    cause: Cause
    family: Family
    dial: Dial | None = None
    values: Values = ()
    alike: Mapping[Dial, float] = field(default_factory=dict)
    """As `Sifted.alike`. A later sift is made under this cause, and no longer shows them."""
    leaves: Mapping[Dial, float] = field(default_factory=dict)
    """The share of the squared noise that each dial may explain only because these values are a little off."""

    @classmethod
    def at(cls, family: Family, dial: Dial, values: float | Values) -> "Suspect":
        values = values if isinstance(values, tuple) else (float(values),)
        return cls(dial.at(*values), family, dial, values)

    @property
    def same_effect(self) -> dict[Dial, float]:
        """The value at which each of the dials that are alike has it."""
        ratio = self.values[0] / self.dial.declared[0] if self.dial and self.alike else 0
        return {dial: dial.declared[0] * ratio**power for dial, power in self.alike.items() if ratio}


_Fit = Generator[tuple[list[Cause], float], None, Suspect]
"""It yields the causes that it needs replayed next, with the share of the noise that it expects to explain."""


def race(trials: Trials, suspects: Sequence[Suspect], least_share: float) -> list[Suspect]:
    """The best few, with one value for each dial. The first heat spares the best of each family."""
    for heat, (tokens, kept) in enumerate(_HEATS):
        if len(suspects) <= kept and len({each.dial or each for each in suspects}) == len(suspects):
            continue
        samples = {each: sample for each in suspects if (sample := trials.sample(each.cause, tokens))}
        trials.prepare([(sample, each.cause.replayed) for each, sample in samples.items()])
        found = {each: trials.compare(each.cause, sample, in_part=True) for each, sample in samples.items()}
        shares = {each: comparison.share for each, comparison in found.items()}
        ranked = sorted((each for each in samples if shares[each] > least_share), key=lambda each: -shares[each])
        ranked = list({each.dial or each: each for each in reversed(ranked)}.values())
        ranked.sort(key=lambda each: -shares[each])
        firsts = {each.family: each for each in reversed(ranked)}.values() if not heat else ()
        # Under the true cause, a reply may turn out to hide a special token, and then has no rows to compare.
        untold = [each for each in samples if not (heat or found[each].rows)]
        suspects = list(dict.fromkeys([*ranked[:kept], *firsts, *untold]))
    return list(suspects)


def helpful(trials: Trials, suspects: Sequence[Suspect]) -> list[Suspect]:
    """Those that do not make a few replies plainly less likely."""
    samples = {each: trials.sample(each.cause, _HEATS[-1][0]) for each in suspects}
    trials.prepare([(sample, each.cause.replayed) for each, sample in samples.items()])
    return [each for each, sample in samples.items() if trials.compare(each.cause, sample).gain > -LIKELIER.nats]


def best_of(trials: Trials, causes: Sequence[Cause]) -> Cause | None:
    """For forms of which the engine's own report leaves several. It takes little, so it has no deadline."""
    if len(causes) > 1:
        trials = replace(trials, deadline=math.inf)
        samples = {cause: trials.sample(cause, _HEATS[-1][0]) for cause in causes}
        trials.prepare([(sample, cause.replayed) for cause, sample in samples.items()])
        return max(causes, key=lambda cause: trials.compare(cause, samples[cause]).share)
    return next(iter(causes), None)


def fit(trials: Trials, suspects: Sequence[Suspect], tokens: float, least_share: float = 0.0) -> list[Suspect]:
    """Each at its best value, on so many tokens. Those that fall far behind are dropped."""
    samples = {each: sample for each in suspects if (sample := trials.sample(each.cause, tokens))}
    fits = {each: (_turned if each.dial else _climbed)(trials, each, sample) for each, sample in samples.items()}
    done: dict[Suspect, float] = {}
    while fits:
        wanted = {}
        for each, steps in fits.items():
            try:
                wanted[each] = next(steps)
            except StopIteration as end:
                done[end.value] = trials.compare(end.value.cause, samples[each]).share
        best = max([*done.values(), *(share for _, share in wanted.values() if share < math.inf)], default=0)
        fits = {
            each: fits[each] for each, (_, share) in wanted.items() if share >= max(least_share, _FAR_BEHIND * best)
        }
        trials.prepare([(samples[each], cause.replayed) for each in fits for cause in wanted[each][0]])
    return [each for each, share in done.items() if share > max(0, _FAR_BEHIND * max(done.values()))]


def _climbed(trials: Trials, suspect: Suspect, sample: list[Exchange]) -> _Fit:
    """From a form to the best of its neighbours, for as long as that helps."""
    yield [best := suspect.cause], math.inf
    share = trials.compare(best, sample).share
    for _ in range(_MOST_STEPS):
        neighbours = [cause for cause in best.neighbours() if trials.can(cause.replayed)]
        if not neighbours or (not best.noise and trials.under(best, sample).is_explained):
            break
        # Of rounding, a replay repeats only a part. So its share does not say how much it accounts for.
        yield neighbours, math.inf if best.noise else max(share, trials.compare(best, sample, in_part=True).share)
        shares = [trials.compare(cause, sample).share for cause in neighbours]
        if max(shares) <= share:
            break
        best, share = neighbours[int(np.argmax(shares))], max(shares)
    return replace(suspect, cause=best)


def _turned(trials: Trials, suspect: Suspect, sample: list[Exchange]) -> _Fit:
    """From values to better ones, for as long as a replay is worth it."""
    assert suspect.dial
    dial = suspect.dial
    causes: dict[Values, Cause] = {dial.declared: replace(suspect.cause, change=NO_FAULT)}
    found: dict[Values, Comparison] = {}
    values, hope, is_plain = suspect.values, math.inf, len(dial.declared) == 1
    for _ in range(_MOST_STEPS):
        probes = [] if is_plain else _probes(dial, values)
        causes |= {each: dial.at(*each) for each in (values, *probes) if each not in causes}
        yield [causes[each] for each in (values, *probes)], hope
        found |= {each: trials.compare(cause, sample) for each, cause in causes.items() if each not in found}
        origin = max(found, key=lambda each: found[each].share) if is_plain else values
        others = probes or sorted(found, key=lambda each: abs(dial.point_of(each) - dial.point_of(origin))[0])[1:2]
        _, observed, (_, start, *ends) = trials.table(sample, *(causes[each].change for each in (origin, *others)))
        if not (others and len(observed)):
            break
        # Between replayed values the logits are taken to move in a straight line.
        step = best_step(observed, start, [end - start for end in ends], -_FURTHEST, _FURTHEST)
        basis = np.array([dial.point_of(each) - dial.point_of(origin) for each in others])
        move, errors = step.lengths @ basis, np.sqrt(np.abs(np.diag(basis.T @ step.covariance @ basis)))
        gain, hope = step.gain, 1 - (1 - found[origin].share) * (1 - step.share)
        if is_plain and trials.inputs.reference.has_experts and origin != dial.declared and step.share < _FAR_BEHIND:
            move, gain = _to_the_peak(dial, origin, found)
            hope = max(hope, min(1, 2 * found[origin].share) * (gain == math.inf))
        errors = _ERRORS_TO_A_ROUND_VALUE * errors
        errors = np.minimum(errors, abs(move) / 4) if gain > LIKELIER.nats else errors  # Rounding must not undo a step.
        values = _roundest(dial, dial.point_of(origin) + move, errors)
        if values in found or (gain < _WORTH_A_REPLAY_NATS and len(repr(values)) >= len(repr(origin))):
            # Over a long way they do not. So while noise is left, the line to a value close by has the last word.
            nearby = (float(f"{_probes(dial, origin)[0][0]:.3g}"),)
            is_far = is_plain and abs(others[0][0] - origin[0]) > 2 * (nearby[0] - origin[0])
            is_a_lead = trials.is_over and found[origin].gain > LIKELIER.nats
            if not (is_far and is_a_lead) or trials.under(causes[origin], sample).is_explained:
                break
            values = nearby
    best = max(found, key=lambda each: found[each].share)
    is_as_good = values in found and found[values].gain > found[best].gain - _ERRORS_TO_A_ROUND_VALUE**2
    best = values if is_as_good and len(repr(values)) < len(repr(best)) else best
    curve = sorted((each[0], round(found[each].gain, 1)) for each in found) if is_plain else []
    return Suspect(replace(causes[best], curve=curve), suspect.family, dial, best)


def _to_the_peak(dial: Dial, best: Values, found: Mapping[Values, Comparison]) -> tuple[Floats, float]:
    """A move and its gain, by the replays alone. Any change flips routing ties, so a straight line falls short."""
    offsets = {each: float((dial.point_of(each) - dial.point_of(best))[0]) for each in found}
    sides = [[each for each in found if way * offsets[each] > 0] for way in (-1, 1)]
    if not all(sides):
        return np.array([-offsets[dial.declared]]), math.inf
    nearest = [best, *(min(side, key=lambda each: abs(offsets[each])) for side in sides)]
    bend, slope, _ = np.polyfit([offsets[each] for each in nearest], [found[each].share for each in nearest], 2)
    move = -slope / (2 * bend) if bend < 0 else 0.0
    is_far = abs(move) > LEAST_EFFECT * abs(offsets[dial.declared])
    return np.array([move * is_far]), is_far * _WORTH_A_REPLAY_NATS


def _probes(dial: Dial, values: Values) -> list[Values]:
    """One value at a time, a little further."""
    steps = _PROBE * np.maximum(values, dial.declared)
    return [tuple((values + step).tolist()) for step in np.diag(steps)]


def _roundest(dial: Dial, point: Floats, errors: Floats) -> Values:
    """The shortest numbers that the replies cannot tell from these."""

    def roundings(value: float) -> Iterator[float]:
        return (float(f"{value:.{digits}g}") for digits in range(1, 7))

    ranges = zip(*(dial.values_at(point + way * errors) for way in (0, -1, 1)), strict=True)
    return tuple(next((each for each in roundings(value) if low <= each <= high), value) for value, low, high in ranges)


def fitted_together(trials: Trials, suspects: Sequence[Suspect], tokens: float) -> list[Suspect]:
    """Each was fitted without those that were found after it. `trials` are under none of them."""
    dials = [each.dial for each in suspects if each.dial]
    ends = np.cumsum([0, *(len(dial.declared) for dial in dials)])

    def each_at(values: Values) -> list[Suspect]:
        parts = zip(suspects, dials, ends, ends[1:], strict=False)
        return [replace(each, cause=dial.at(*values[a:b]), values=values[a:b]) for each, dial, a, b in parts]

    def at(*values: float) -> Cause:
        return Cause("", "", sum((each.cause.change for each in each_at(values)), NO_FAULT))

    joint = Dial("together", sum((dial.declared for dial in dials), ()), at)
    start = Suspect.at(suspects[0].family, joint, sum((each.values for each in suspects), ()))
    return next((each_at(best.values) for best in fit(trials, [start], tokens)), list(suspects))
