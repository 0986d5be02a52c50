"""How far two healthy computations of one model may lie apart, with no model to simulate that on."""

import math
from typing import NamedTuple

from gencheck.records.precision import is_quantised
from gencheck.records.setup import Setup
from gencheck.stats.thresholds import HEADROOM, NOISE_FLOOR, UNSIMULATED_NOISE, USUAL_HEADROOM


class Allowance(NamedTuple):
    noise: float
    """What other kernels usually give."""
    limit: float


def _of_the_activations(setup: Setup) -> float:
    """Any kernel may round to 16 bits, and those for quantised weights to 8. An unknown engine may use 8-bit floats."""
    if setup.precision in (None, "fp8", "fp4") or setup.quantises_its_cache:
        # The weights make the other half of that variance.
        return UNSIMULATED_NOISE["fp4" if setup.precision == "fp4" else "fp8"] / math.sqrt(2)
    return UNSIMULATED_NOISE["8" if setup.precision and is_quantised(setup.precision) else "bf16"]


def allowance_between(first: Setup, second: Setup) -> Allowance:
    setups = [first, second]
    if first.has_the_weights_of(second):
        known = first.precision or second.precision
        each = [_of_the_activations(setup.model_copy(update={"precision": known})) for setup in setups]
    else:
        each = [max(_of_the_activations(setup), UNSIMULATED_NOISE[setup.precision or "4"]) for setup in setups]
    headroom = HEADROOM["bf16"] if max(each) <= UNSIMULATED_NOISE["bf16"] else USUAL_HEADROOM
    return Allowance(noise := math.hypot(*each), headroom * noise + NOISE_FLOOR)
