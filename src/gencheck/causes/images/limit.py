"""The noise limit for replies to prompts with images."""

import math
from collections.abc import Sequence

from gencheck.causes.images.preprocessing import with_settings
from gencheck.records.exchange import Exchange
from gencheck.records.image import ImageChange
from gencheck.records.precision import Precision
from gencheck.scorers.honesty import why_unusable
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.scorers.judge_input import JudgeInput, distinct
from gencheck.stats.thresholds import IMAGE_HEADROOM, IMAGE_NOISE_FLOOR

_BILINEAR, _BICUBIC = 2, 3  # Pillow's numbers.
_SIMULATED_ON = 2


def first_limit(text: JudgeInput, promised: Precision | None) -> JudgeInput:
    """That of the prompts without images, which needs no replay. Most healthy engines are within it."""
    inputs = text.on_images
    replies = [(e, inputs.reference.noise_rows(s)) for e, s in inputs.scored(distinct(inputs.main_replies))]
    inputs = inputs.knowing(why_no_logprobs=why_unusable(replies), smallest_gain=None)
    return allowing(inputs if text.scored(text.main_replies) else _simulated(inputs, promised), IMAGE_NOISE_FLOOR)


def full_limit(inputs: JudgeInput, promised: Precision | None, exchanges: Sequence[Exchange]) -> JudgeInput:
    """Simulated on these replies: the engine's precision, another resampler, and a vision tower of 8 bits."""
    inputs = _simulated(inputs.with_exchanges(exchanges), promised).with_exchanges(inputs.exchanges)
    return allowing(inputs, IMAGE_HEADROOM * _tower_noise(inputs, exchanges, "fp8" if promised == "fp8" else "8"))


def allowing_for_a_coarse_tower(inputs: JudgeInput, exchanges: Sequence[Exchange]) -> JudgeInput:
    """Some quantisers round the vision tower as they do the rest. That leaves a doubt, and is no proof of a fault."""
    noise = IMAGE_HEADROOM * _tower_noise(inputs, exchanges, "4")
    return inputs.knowing(four_bit_limit=math.hypot(inputs.calibration.four_bit_limit, noise))


def _simulated(inputs: JudgeInput, promised: Precision | None) -> JudgeInput:
    known, own = inputs.calibration, inputs.calibrated(promised).calibration
    limits = {name: max(getattr(known, name), getattr(own, name)) for name in ("precision_limit", "four_bit_limit")}
    return inputs.knowing(expected=own.expected, **limits)


def _tower_noise(inputs: JudgeInput, exchanges: Sequence[Exchange], precision: str) -> float:
    assert inputs.card
    assert inputs.card.processor
    change = Hypothesis(images=ImageChange(rounding=precision))
    if (declared := inputs.card.processor.settings.get("resample")) is not None:
        change += with_settings(resample=_BICUBIC if declared == _BILINEAR else _BILINEAR)
    return max(
        (inputs.reference.added_noise(change, [exchange]) or 0 for exchange in exchanges[:_SIMULATED_ON]), default=0
    )


def allowing(inputs: JudgeInput, noise: float) -> JudgeInput:
    known = inputs.calibration
    return inputs.knowing(
        precision_limit=math.hypot(known.precision_limit, noise), four_bit_limit=math.hypot(known.four_bit_limit, noise)
    )
