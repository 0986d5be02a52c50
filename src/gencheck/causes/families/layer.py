"""A part of one layer or of every layer is wrong, or two layers are in each other's place."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations

from gencheck.causes.cause import Cause, Dial, Family
from gencheck.causes.trials import Trials
from gencheck.records.scores import BlockChange
from gencheck.scorers.hypothesis import changed_model

ID = "layer"
_PARAMETERS_FOR_SWAPS = 1e11  # Each pair takes a pass of its own.
_GAINS = (0.0, 1.7)
_PARTS = {"mlp": "MLP", "recurrent": "recurrent block", "convolution": "convolutional block"}
_PAIRED = "pairs the dimensions of Q and K wrongly for RoPE"
_KINDS = {
    "pairing": ("pairing", _PAIRED),
    "inverse pairing": ("pairing", _PAIRED),
    "whole head pairing": ("pairing", _PAIRED),
    "no rope": ("no-rope", "leaves RoPE out"),
    "rope": ("rope", "applies RoPE, which the model leaves out there"),
    "no bias": ("no-bias", "chooses the experts without their bias"),
    "biased weights": ("biased-weights", "adds the bias to the experts' weights, where it should only choose them"),
    "scoring": ("scoring", "takes a softmax of the experts' scores where the model takes a sigmoid, or the reverse"),
    "groups": ("groups", "gives the groups to the heads in turn, and not each to a run of heads"),
}
# They are raced in every layer, and not in each.
_OF_A_PORT = ("inverse pairing", "whole head pairing", "scoring", "biased weights")


def _cause(changes: Sequence[BlockChange], gain: float = 1.0) -> Cause:
    """The changes are of one kind."""
    first, parts, shown = changes[0], {change.part for change in changes}, round(gain, 2)
    layer, part = None if changes[1:] else first.layer, first.part if len(parts) == 1 else "block"
    block = f"every {_PARTS.get(part, part)}" if layer is None else f"the {_PARTS.get(part, part)} of layer {layer}"
    if first.kind in _KINDS:
        kind, summary = _KINDS[first.kind][0], f"In {block}, the engine {_KINDS[first.kind][1]}."
    elif first.kind == "sharpness" or part == "router":
        kind, summary = "sharpened", f"The engine scales the scores of {block} by about {shown:g}."
    elif shown:
        kind, summary = "scaled", f"The engine scales the output of {block} by about {shown:g}."
    else:
        kind, summary = "missing", f"The engine gets no output from {block}."
    change = changed_model(blocks=tuple(change._replace(gain=gain) for change in changes))
    if layer is None and kind == "pairing":
        return Cause("rope-pairing", f"In every layer, the engine {_PAIRED}.", change)
    params = {"layer": layer, "part": part, "value": shown, "kind": kind}
    return Cause(ID, summary + " Layers count from 0." * (layer is not None), change, params)


def _in_every_layer(changes: Sequence[BlockChange]) -> list[list[BlockChange]]:
    groups = [[change for change in changes if change[1:] == kind] for kind in dict.fromkeys(c[1:] for c in changes)]
    return [group for group in groups if group[1:]]


def _dials(trials: Trials) -> Iterator[Dial]:
    changes = trials.inputs.reference.block_changes

    def siblings(block: BlockChange) -> Iterator[Cause]:
        yield from [_cause([block._replace(kind="gain")], 0.0)] * (block.part != "router")
        yield from (_cause([other]) for other in changes if other[:2] == block[:2] and other.kind in _KINDS)

    gains = [change for change in changes if change.kind == "gain"]
    for block in (change for change in changes if change.kind in ("gain", "sharpness")):
        is_output = block.kind == "gain" and block.part != "router"
        at, coarse, kind = partial(_cause, [block]), _GAINS * is_output, ID if is_output else None
        yield Dial(repr(block), (1.0,), at, coarse, kind=kind, siblings=partial(siblings, block))
    outputs = [change for change in gains if change.part != "router"]
    for number, group in enumerate([*_in_every_layer(gains), *[outputs] * (len(outputs) > 1)]):
        yield Dial(f"every layer {number}", (1.0,), partial(_cause, group), (0.5, 2.0))


def _forms(trials: Trials) -> Iterator[Cause]:
    changes = [change for change in trials.inputs.reference.block_changes if change.kind in _KINDS]
    yield from map(_cause, _in_every_layer(changes))
    yield from (_cause([change]) for change in changes if change.kind not in _OF_A_PORT)


def _swaps(trials: Trials) -> Iterator[Cause]:
    """The nearest pairs first."""
    reference = trials.inputs.reference
    layers = sorted({change.layer for change in reference.block_changes})
    pairs = sorted(combinations(layers, 2), key=lambda pair: pair[1] - pair[0])
    is_a_miniature = reference.card and reference.card.miniature  # Its passes cost far more than its size says.
    for first, second in pairs[
        : max(len(layers), 0 if is_a_miniature else int(_PARAMETERS_FOR_SWAPS / reference.parameters))
    ]:
        summary = f"The engine runs layers {first} and {second} in each other's place. Layers count from 0."
        params = {"layer": first, "other_layer": second, "part": None, "value": None, "kind": "swapped"}
        yield Cause(ID, summary, changed_model(swapped=(first, second)), params)


FAMILY = Family("the blocks of each layer", (ID, "rope-pairing"), dials=_dials, forms=_forms)
SWAPS = Family("two layers swapped", (ID,), forms=_swaps, wave=2, is_tried_once=True)
