"""The precisions at which an engine can run a model."""

import re
from collections.abc import Mapping
from typing import Any, Literal, cast, get_args

Precision = Literal["32", "fp16", "bf16", "fp8", "8", "7", "6", "5", "4", "fp4", "3", "2"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
OTHER_KERNELS = "kernels"
"""What a limit allows for, if an engine is compared with itself."""

_DTYPES: dict[str, Precision] = {"float32": "32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
_FINEST_FIRST = ("32", "fp16", "bf16", "8", "7", "6", "5", "fp8", "4", "fp4", "3", "2")
_BYTE = 8


def is_coarser(precision: Precision, other: Precision) -> bool:
    return _FINEST_FIRST.index(precision) > _FINEST_FIRST.index(other)


def is_quantised(precision: Precision) -> bool:
    return is_coarser(precision, "bf16")


def describe_precision(precision: str) -> str:
    names = {"32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "8-bit floats", "own": "its own weights"}
    names |= {"fp4": "4-bit weights and activations", OTHER_KERNELS: "other kernels"}
    return names.get(precision, f"{precision}-bit weights")


def precision_of_dtype(dtype: object) -> Precision | None:
    return _DTYPES.get(str(dtype).removeprefix("torch."))


def precision_of_scheme(scheme: str | Mapping[str, Any]) -> Precision | None:
    """From a `quantization_config`, or an engine's name for a quantisation method."""
    config: Mapping[str, Any] = {"quant_method": scheme} if isinstance(scheme, str) else scheme
    groups = [group for group in (config.get("config_groups") or {}).values() if isinstance(group, Mapping)]
    parts = [part for group in groups for name in ("weights", "input_activations") if (part := group.get(name))]
    name = f"{config.get('quant_method')} {config.get('quant_algo')}".lower()
    bits = [part.get("num_bits") for part in parts] or [config.get("bits") or config.get("w_bit")]
    fewest = min((count for count in bits if isinstance(count, int)), default=None)
    if re.search("nvfp4|modelopt_fp4|w4a4", name) and "a16" not in name and "a8" not in name:
        return "fp4"
    if any((group.get("input_activations") or {}).get("num_bits") == _BYTE / 2 for group in groups):
        return "fp4"
    if fewest and fewest < _BYTE:
        return cast(Precision, str(max(2, fewest)))
    if config.get("load_in_4bit") or re.search("fp4|awq|int4|w4a", name):
        return "4"
    # One scale for a whole row of 8-bit activations is about as coarse as FP8.
    rounds_activations = config.get("load_in_8bit") or any(group.get("input_activations") for group in groups)
    if rounds_activations or re.search("fp8|w8a8", name) or any(part.get("type") == "float" for part in parts):
        return "fp8"
    return "8" if fewest == _BYTE else None


def precision_of_bits(average_bits: float) -> Precision:
    """From a file's bits a weight, which count block scales and the finer embeddings too."""
    if average_bits > 24:
        return "32"
    if average_bits > 12:
        return "bf16"  # Size cannot tell the two 16-bit types apart, so allow the coarser.
    if average_bits >= 8.4:
        return "8"
    return cast(Precision, str(max(2, int(average_bits - 0.45))))
