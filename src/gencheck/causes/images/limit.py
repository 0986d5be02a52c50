"""The noise limit for replies to prompts with images."""

import math
from collections.abc import Sequence

from gencheck.causes.images.preprocessing import with_settings
from gencheck.records.exchange import Exchange
from gencheck.records.image import ImageChange
from gencheck.records.precision import Precision
from gencheck.scorers.honesty import why_unusable
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.scorers.measuring import calibrated
from gencheck.scorers.observations import Observations, distinct
from gencheck.stats.thresholds import IMAGE_HEADROOM, IMAGE_NOISE_FLOOR

_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers.
_SIMULATED_ON = 2


def first_limit(text: Observations, promised: Precision | None) -> Observations:
    """That of the prompts without images, which needs no replay. Most healthy engines are within it."""
    inputs = text.on_images
    replies = [(e, inputs.reference.noise_rows(s)) for e, s in inputs.scored(distinct(inputs.main_replies))]
    inputs = inputs.knowing(why_no_logprobs=why_unusable(replies))
    return allowing(inputs if text.scored(text.main_replies) else _simulated(inputs, promised), IMAGE_NOISE_FLOOR)


def full_limit(inputs: Observations, promised: Precision | None, exchanges: Sequence[Exchange]) -> Observations:
    """Simulated on these replies: the engine's precision, another resampler, and a vision tower of 8 bits."""
    inputs = _simulated(inputs.with_exchanges(exchanges), promised).with_exchanges(inputs.exchanges)
    return allowing(inputs, IMAGE_HEADROOM * _tower_noise(inputs, exchanges, "fp8" if promised == "fp8" else "8"))


def allowing_for_a_coarse_tower(inputs: Observations, exchanges: Sequence[Exchange]) -> Observations:
    """Some quantisers round the vision tower as they do the rest. That leaves a doubt, and is no proof of a fault."""
    noise = IMAGE_HEADROOM * _tower_noise(inputs, exchanges, "4")
    return inputs.knowing(failing_limit=math.hypot(inputs.calibration.failing_limit, noise))


def _simulated(inputs: Observations, promised: Precision | None) -> Observations:
    known, own = inputs.calibration, calibrated(inputs, promised).calibration
    limits = {name: max(getattr(known, name), getattr(own, name)) for name in ("precision_limit", "failing_limit")}
    return inputs.knowing(expected=own.expected, **limits)


def _tower_noise(inputs: Observations, exchanges: Sequence[Exchange], precision: str) -> float:
    assert inputs.card
    assert inputs.card.processor
    change = Hypothesis(images=ImageChange(rounding=precision))
    if (declared := inputs.card.processor.settings.get("resample")) is not None:
        change += with_settings(resample=_BICUBIC if declared == _BILINEAR else _BILINEAR)
    return max(
        (inputs.reference.added_noise(change, [exchange]) or 0 for exchange in exchanges[:_SIMULATED_ON]), default=0
    )


def allowing(inputs: Observations, noise: float) -> Observations:
    known = inputs.calibration
    return inputs.knowing(
        precision_limit=math.hypot(known.precision_limit, noise), failing_limit=math.hypot(known.failing_limit, noise)
    )
