"""The precisions at which an engine can run a model."""

from typing import Literal, cast, get_args

Precision = Literal["32", "fp16", "bf16", "fp8", "8", "7", "6", "5", "4", "3", "2"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)

_DTYPES: dict[str, Precision] = {"float32": "32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def describe_precision(precision: str) -> str:
    names = {"32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "8-bit floats", "own": "its own weights"}
    return names.get(precision, f"{precision}-bit weights")


def precision_of_dtype(dtype: object) -> Precision | None:
    return _DTYPES.get(str(dtype).removeprefix("torch."))


def precision_of_bits(average_bits: float) -> Precision:
    """From a file's bits a weight, which count block scales and the finer embeddings too."""
    if average_bits > 24:
        return "32"
    if average_bits > 12:
        return "bf16"  # Size cannot tell the two 16-bit types apart, so allow the coarser.
    if average_bits >= 8.4:
        return "8"
    return cast(Precision, str(max(2, int(average_bits - 0.45))))
