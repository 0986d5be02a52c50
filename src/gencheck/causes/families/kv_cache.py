"""A quantised KV cache. It is a setting, and its noise is allowed for.

Rounding turns on the last digits of each key, so a replay repeats only a part of the engine's errors.
"""

import re
from collections.abc import Iterator, Mapping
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
_BITS_OF_FP8 = 5  # It errs about as much as integers of that size.
_Formats = dict[str, CacheFormat]
"""For `keys` and `values`."""


def _simulation(formats: _Formats) -> Hypothesis:
    return Hypothesis(ModelChange(keys=formats.get("keys"), values=formats.get("values")))


def _with_its_noise(formats: _Formats, how: str, trials: Trials) -> Cause | None:
    simulation = _simulation(formats)
    noise = trials.inputs.reference.added_noise(simulation, trials.exchanges, trials.current)
    return _cause({part: each.name for part, each in formats.items()}, how, simulation, noise) if noise else None


def _cause(names: Mapping[str, str], how: str, simulation: Hypothesis, noise: float) -> Cause:
    stored = " and ".join(f"its {part} in {name}" for part, name in names.items())
    summary = f"The engine's KV cache {how} {stored}, which adds about {noise:.2f} logits of noise."
    allowance = Hypothesis(cache=simulation.model_change, cache_noise=noise)
    return Cause(ID, summary, allowance, {"value": round(noise, 3), **names}, "warning", "settings", noise=simulation)


def _bits(part: str, name: str) -> int:
    """Such as k8v4, or else the first digit."""
    found = re.search(rf"{part[0]}(\d)(?=v\d|_|$)", name) or re.search(r"(\d)", name)
    return int(found[1]) if found else _BITS_OF_FP8


def _declared(trials: Trials) -> Iterator[Cause]:
    """A type that is not known here is taken for the coarsest of its size."""
    names = {part: name for part, name in trials.inputs.engine.kv_cache.items() if name != "q8_0"}
    kinds = {p: "fp8" if "fp8" in n else n if n in _TYPES else f"int{_bits(p, n)}" for p, n in names.items()}
    if not names:
        return
    simulation, reference = (
        _simulation({part: CacheFormat(kind) for part, kind in kinds.items()}),
        trials.inputs.reference,
    )
    if not (noise := reference.added_noise(simulation, trials.exchanges, trials.current)):
        # Where it cannot be simulated: a cache does less harm than weights of one bit more.
        bits = min(_BITS_OF_FP8 if kind == "fp8" else _bits(part, kind) for part, kind in kinds.items())
        simulation, noise = Hypothesis(), reference.expected_noise(str(min(8, bits + 1)), trials.exchanges)
    yield replace(_cause(names, "is set to hold", simulation, noise), is_reported=True, noise=None)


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
