"""Tells whether an LLM inference engine generates what the model should, and if not, why."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gencheck.api import assert_passes, audit, check, conform, run
    from gencheck.records.errors import GencheckError
    from gencheck.records.files import load_run
    from gencheck.records.finding import Finding
    from gencheck.records.run import Run

__all__ = ["Finding", "GencheckError", "Run", "assert_passes", "audit", "check", "conform", "load_run", "run"]

_HOMES = {
    "Finding": "records.finding",
    "GencheckError": "records.errors",
    "Run": "records.run",
    "load_run": "records.files",
}


def __getattr__(name: str) -> Any:
    """Nothing is imported until it is used, so that --help and the pytest plugin cost nothing."""
    if name == "__version__":
        return import_module("importlib.metadata").version("gencheck")
    if name not in __all__:
        raise AttributeError(f"module 'gencheck' has no attribute {name!r}")
    return getattr(import_module(f"gencheck.{_HOMES.get(name, 'api')}"), name)
