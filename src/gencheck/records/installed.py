"""What the light install leaves out, and what the reference needs."""

from importlib.metadata import requires, version
from importlib.util import find_spec

from packaging.requirements import Requirement

from gencheck.records.errors import GencheckError

LEFT_OUT = ("torch", "accelerate", "nvidia-ml-py", "pyarrow", "sentencepiece")


def has_torch() -> bool:
    return find_spec("torch") is not None


def lacks(package: str) -> GencheckError:
    if package == "pyarrow":
        return GencheckError("Parquet needs pyarrow, which the light install leaves out; pip install pyarrow.")
    return GencheckError(
        "This runs the model here, and the light install has no torch; pip install torch accelerate, "
        "or judge with --baseline or --reference."
    )


def require_a_sound_reference() -> None:
    """An engine that is installed later may bring an older release, on which the engine would get the blame."""
    for needed in map(Requirement, requires("gencheck") or ()):
        if needed.name in ("torch", "transformers") and not needed.specifier.contains(version(needed.name), True):
            raise GencheckError(
                f"The reference needs {needed}, and this is {version(needed.name)}, which runs some models wrongly; "
                "install gencheck in an environment of its own."
            )
