"""What the light install leaves out."""

from importlib.util import find_spec

from gencheck.records.errors import GencheckError

LEFT_OUT = ("torch", "accelerate", "nvidia-ml-py", "pyarrow")


def has_torch() -> bool:
    return find_spec("torch") is not None


def lacks(package: str) -> GencheckError:
    if package == "pyarrow":
        return GencheckError("Parquet needs pyarrow, which the light install leaves out; pip install pyarrow.")
    return GencheckError(
        "This runs the model here, and the light install has no torch; pip install torch accelerate, "
        "or judge with --baseline or --reference."
    )
