"""Everything that a user can say about a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from gencheck.engines.base import DEFAULT_TIMEOUT, EngineOptions
from gencheck.records.errors import GencheckError
from gencheck.records.precision import PRECISIONS, Precision
from gencheck.records.request import Request
from gencheck.records.run import Depth
from gencheck.reference.options import DTYPES, ReferenceOptions

MOST_CONCURRENCY = 64


@dataclass(frozen=True)
class Options:
    model: str | None = None
    """A Hugging Face name, a folder or a GGUF file."""
    weights: str | None = None
    precision: Precision | None = None
    baseline: str | None = None
    reference: str | None = None
    """The URL of a trusted vLLM or SGLang deployment that scores the tokens."""
    device: str | None = None
    dtype: str | None = None
    max_memory: int | None = None
    trust_remote_code: bool = False

    served_name: str | None = None
    python: str | None = None
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    timeout: float = DEFAULT_TIMEOUT
    launch: str | None = None
    launch_log: str | None = None

    requests: Sequence[Request] = ()
    """The user's own case."""
    raw: bool = False
    """Send the user's prompts as they are, even to a chat model."""
    repeat: int = 1
    depth: Depth = "standard"
    only: Sequence[str] = ()
    seed: int = 0
    concurrency: int = 4
    collect_only: bool = False
    against: object = None

    strict: bool = False
    time_budget: float | None = None
    shrink: bool = False
    """Look for the smallest request that shows each fault."""

    def __post_init__(self) -> None:
        for name, allowed in (("depth", get_args(Depth)), ("precision", PRECISIONS), ("dtype", DTYPES)):
            if getattr(self, name) not in (None, *allowed):
                raise GencheckError(f"{getattr(self, name)!r} is no {name}; choose from {', '.join(allowed)}.")
        if self.repeat < 1 or not 1 <= self.concurrency <= MOST_CONCURRENCY or not self.timeout > 0:
            raise GencheckError(f"repeat and timeout must be positive, and concurrency from 1 to {MOST_CONCURRENCY}.")
        for name in ("weights", "reference", "collect_only", "requests", "against"):
            if self.baseline and getattr(self, name):
                option = "--prompt" if name == "requests" else f"--{name.replace('_', '-')}"
                raise GencheckError(f"--baseline cannot be combined with {option}; use --model instead.")
        inputs = [Path(name).resolve() for name in (self.baseline, self.model, self.weights) if name]
        if self.launch_log and Path(self.launch_log).resolve() in inputs:
            raise GencheckError(f"{self.launch_log} is also an input, and would be lost; log to another file.")
        if self.weights and self.reference:
            raise GencheckError("--weights needs a reference on this machine; leave --reference out.")

    @property
    def for_engine(self) -> EngineOptions:
        return EngineOptions(self.model, self.served_name, self.timeout, self.python, self.engine_options)

    @property
    def for_reference(self) -> ReferenceOptions:
        return ReferenceOptions(self.device, self.dtype, self.max_memory, self.weights)
