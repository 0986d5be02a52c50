"""A quantised KV cache. It is a setting, and its noise is allowed for.

Rounding turns on the last digits of each key, so a replay repeats only a part of the engine's errors.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from gencheck.causes.cause import Cause, Family
from gencheck.causes.trials import Trials
from gencheck.records.scores import CacheFormat, ModelChange
from gencheck.scorers.calibration import headroom_for
from gencheck.scorers.hypothesis import Hypothesis

ID = "kv-cache"
_TYPES = ("q4_0", "q4_1", "q5_0", "q5_1", "fp8")  # q8_0 adds next to nothing.
_Formats = dict[str, CacheFormat]
"""For `keys` and `values`."""


def _simulation(formats: _Formats) -> Hypothesis:
    return Hypothesis(ModelChange(keys=formats.get("keys"), values=formats.get("values")))


def _with_its_noise(formats: _Formats, how: str, trials: Trials) -> Cause | None:
    simulation = _simulation(formats)
    if not (noise := trials.inputs.reference.added_noise(simulation, trials.exchanges, trials.current)):
        return None
    stored = " and ".join(f"its {part} in {format.name}" for part, format in formats.items())
    summary = f"The engine's KV cache {how} {stored}, which adds about {noise:.2f} logits of noise."
    params = {"value": round(noise, 3)} | {part: format.name for part, format in formats.items()}
    allowance = Hypothesis(cache=simulation.model_change, cache_noise=noise)
    return Cause(ID, summary, allowance, params, "warning", "settings", noise=simulation)


def _declared(trials: Trials) -> Iterator[Cause]:
    formats = {part: CacheFormat(name) for part, name in trials.inputs.engine.kv_cache.items() if name in _TYPES}
    if formats and (cause := _with_its_noise(formats, "is set to hold", trials)):
        yield replace(cause, is_reported=True, noise=None)


def _form(formats: _Formats) -> Cause:
    def neighbours() -> Iterator[Cause]:
        if list(formats) == ["keys"]:
            yield _form(formats | {"values": formats["keys"]._replace(is_interleaved=False)})

    refit = partial(_with_its_noise, formats, "behaves as if it held")
    return Cause(ID, "The KV cache is quantised.", noise=_simulation(formats), neighbours=neighbours, refit=refit)


def _forms(trials: Trials) -> Iterator[Cause]:
    calibration = trials.inputs.calibration
    if trials.current.cache_noise or not calibration.uses_logprobs:
        return
    if calibration.noise > headroom_for("4") * calibration.expected["4"]:  # Whatever its cause, so much must not pass.
        return
    for part, name, is_rotated, is_interleaved in product(("keys", "values"), _TYPES, (True, False), (True, False)):
        if not (is_interleaved and part == "values") and not (name == "fp8" and (is_rotated or is_interleaved)):
            yield _form({part: CacheFormat(name, is_rotated, is_interleaved)})


FAMILY = Family("a quantised KV cache", (ID,), facts=_declared, forms=_forms, wave=1)
