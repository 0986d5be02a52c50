"""One layer's attention or MLP is wrong, or two layers are in each other's place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from gencheck.causes.rankings import ranked_for
from gencheck.causes.scan import Scan
from gencheck.causes.search_round import Cause, SearchRound
from gencheck.records.scores import BlockChange, Scores
from gencheck.scorers.hypothesis import Hypothesis, changed_model
from gencheck.stats import thresholds

_TRIED, _SUSPECTS_OF_A_LOSS, _SUSPECTS_OF_A_SWAP = 3, 4, 6
_PARAMETERS_FOR_SWAPS, _TOKENS_FOR_A_SWAP, _PLAINLY_RIGHT = 1e11, 6, 0.9
_SIFTED_GAIN = 1.7
_TOLERANCE, _NEARLY_MISSING = 0.015, 0.2
_PARTS = {"attention": "attention", "mlp": "MLP"}
_PAIRED = "pairs the dimensions of Q and K wrongly for RoPE"
_KINDS = {
    "pairing": ("pairing", _PAIRED),
    "inverse pairing": ("pairing", _PAIRED),
    "no rope": ("no-rope", "leaves RoPE out"),
    "rope": ("rope", "applies RoPE, which the model leaves out there"),
}

Shares = Mapping[BlockChange, float]


def _assume(*changes: BlockChange) -> Hypothesis:
    return changed_model(blocks=changes)


def _by_layer(shares: Shares) -> dict[str, list[float]]:
    plot: dict[str, list[float]] = {
        change.part: [0.0] * (1 + max(other.layer for other in shares)) for change in shares
    }
    for change, share in shares.items():
        plot[change.part][change.layer] = max(plot[change.part][change.layer], round(min(1.0, share), 3))
    return plot


def _cause(change: BlockChange, shares: Shares) -> Cause:
    block, gain = f"the {_PARTS[change.part]} of layer {change.layer}", round(change.gain, 2)
    if change.kind != "gain":
        kind, summary = _KINDS[change.kind][0], f"In {block}, the engine {_KINDS[change.kind][1]}."
    elif gain:
        kind, summary = "scaled", f"The engine scales the output of {block} by about {gain:g}."
    else:
        kind, summary = "missing", f"The engine gets no output from {block}."
    params = {"layer": change.layer, "part": change.part, "value": gain, "kind": kind}
    return Cause("layer", f"{summary} Layers count from 0.", _assume(change), params, by_layer=_by_layer(shares))


def _gains(search: SearchRound, changes: Sequence[BlockChange]) -> list[float]:
    hypotheses = [search.current + _assume(change) for change in changes]
    return [found.gain for found in search.compare(hypotheses, search.choosing)]


def _fitted(search: SearchRound, change: BlockChange) -> BlockChange:
    scan = Scan(search, lambda x: search.current + _assume(change._replace(gain=1 + x)), search.choosing, reach=2)
    scan.replay([change.gain - 1])
    scan.refine(3, _TOLERANCE)
    if abs(1 + scan.best) < _NEARLY_MISSING:
        scan.replay([-1.0])
    is_missing = scan.gains.get(-1.0, -np.inf) > 0.95 * scan.gains[scan.best]
    return change._replace(gain=0.0 if is_missing else 1 + scan.best)


def _best(search: SearchRound, trials: Sequence[BlockChange], shares: Shares) -> list[Cause]:
    taken = {(change.layer, change.part) for change in search.current.model_change.blocks}
    trials = [change for change in dict.fromkeys(trials) if (change.layer, change.part) not in taken]
    if not trials:
        return []
    best = trials[int(np.argmax(_gains(search, trials)))]
    if best.part == "attention":  # Any fault in an attention looks a little like the others.
        kinds = [c for c in search.inputs.reference.block_changes if c[:2] == best[:2] and c.kind != "gain"]
        trials = [best, *kinds]
        best = trials[int(np.argmax(_gains(search, trials)))]
    if best.kind == "gain" and abs((best := _fitted(search, best)).gain - 1) < thresholds.LEAST_GAIN_CHANGE:
        return []
    return [_cause(best, shares)]


def ranked(search: SearchRound) -> list[Cause]:
    if not search.is_far_off or not (found := search.ranked(search.choosing)):
        return []
    # Slopes say little of a whole missing block, but those beside it stand out.
    layers = _layers_by(found.by_change)[:_SUSPECTS_OF_A_LOSS]
    losses = _sifted(search, [change for change in _without_each_block(search) if change.layer in layers])
    likely = [change for change in _best_of(losses, 1) if losses[change] > found.best_share]
    return _best(search, found.trials(_TRIED) + likely, found.by_change | {c: losses[c] for c in likely})


def refit(search: SearchRound, cause: Cause) -> Cause:
    (change,) = cause.change.model_change.blocks
    if change.kind != "gain" or not change.gain or search.current == Hypothesis():
        return cause
    return replace(_cause(_fitted(search, change), {change: 0}), by_layer=cause.by_layer)


def share_by_rounding(search: SearchRound, rounded: Hypothesis) -> float:
    """What the luckiest block explains of a simulated precision's noise."""
    exact, simulated = search.scores([search.current, rounded], search.choosing)
    answers: list[Scores] = [scores.as_answered_by(other) for scores, other in zip(exact, simulated, strict=True)]
    return found.best_share if (found := ranked_for(search.inputs, search.choosing, answers)) else 0.0


def _is_large(search: SearchRound) -> bool:
    """The logits may then be far from linear in a gain, so that slopes mislead."""
    limits = search.inputs.calibration
    is_large = search.noise > min(thresholds.FAR_OVER_THE_LIMIT * limits.warn_at, limits.fail_at)
    return bool(search.inputs.reference.block_changes) and (is_large or search.rankings.has_failed)


def _sifted(search: SearchRound, changes: Sequence[BlockChange]) -> dict[BlockChange, float]:
    """The share that each change explains on a few tokens."""
    found = search.compare([search.current + _assume(change) for change in changes], search.sample)
    return {change: each.promise for change, each in zip(changes, found, strict=True)}


def _best_of(shares: Shares, count: int) -> list[BlockChange]:
    return [change for change in sorted(shares, key=lambda change: -shares[change])[:count] if shares[change] > 0]


def _layers_by(shares: Shares) -> list[int]:
    return list(dict.fromkeys(change.layer for change in sorted(shares, key=lambda change: -shares[change])))


def _without_each_block(search: SearchRound) -> list[BlockChange]:
    return [change._replace(gain=0.0) for change in search.inputs.reference.block_changes if change.kind == "gain"]


def missing(search: SearchRound) -> list[Cause]:
    shares = _sifted(search, _without_each_block(search))
    return _best(search, _best_of(shares, _TRIED - 1), shares)


def by_trial(search: SearchRound) -> list[Cause]:
    if not _is_large(search):
        return []
    changes = (change for change in search.inputs.reference.block_changes if change.kind != "inverse pairing")
    shares = _sifted(search, [c._replace(gain=_SIFTED_GAIN) if c.kind == "gain" else c for c in changes])
    return _best(search, _best_of(shares, _TRIED), shares)


def every_pairing(search: SearchRound) -> list[Cause]:
    if search.shows_noise and not search.is_over_the_limit:
        return []
    summary, changes = f"In every layer, the engine {_PAIRED}.", search.inputs.reference.block_changes
    groups = [[change for change in changes if change.kind == kind] for kind in ("pairing", "inverse pairing")]
    return search.best_of([Cause("rope-pairing", summary, _assume(*group)) for group in groups if group])


def _pairs(search: SearchRound, shares: Shares) -> list[tuple[int, int]]:
    """Those of the layers that stand out first, then the nearest. Each takes a pass over the weights."""
    suspects = _layers_by(shares)[:_SUSPECTS_OF_A_SWAP]
    layers = range(1 + max(change.layer for change in search.inputs.reference.block_changes))
    pairs = sorted(combinations(layers, 2), key=lambda pair: pair[1] - pair[0])
    likely = [(a, b) for a, b in pairs if (a in suspects) + (b in suspects) + (b == a + 1) > 1]
    affordable = int(_PARAMETERS_FOR_SWAPS / search.inputs.reference.parameters)
    return list(dict.fromkeys(likely + pairs[:affordable] * _is_large(search)))


def swapped(search: SearchRound) -> list[Cause]:
    if not search.inputs.reference.block_changes or not search.can(changed_model(swapped=(0, 1))):
        return []
    ranking = search.ranked(search.choosing)
    shares = ranking.by_change if ranking else {}
    sample = (
        [search.head(search.sample[0], _TOKENS_FOR_A_SWAP)]
        if search.has_logprobs and _is_large(search)
        else search.sample
    )
    explained: dict[tuple[int, int], float] = {}
    for pair in _pairs(search, shares):
        explained[pair] = search.compare([search.current + changed_model(swapped=pair)], sample)[0].promise
        if explained[pair] > _PLAINLY_RIGHT:
            break
    causes = []
    for first, second in sorted(explained, key=lambda pair: -explained[pair])[:_TRIED]:
        summary = f"The engine runs layers {first} and {second} in each other's place. Layers count from 0."
        params = {"layer": first, "other_layer": second, "part": None, "value": None, "kind": "swapped"}
        causes.append(
            Cause("layer", summary, changed_model(swapped=(first, second)), params, by_layer=_by_layer(shares))
        )
    return search.best_of(causes)
