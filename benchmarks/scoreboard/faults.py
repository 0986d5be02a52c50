"""What is true of an engine, in the terms of gencheck's findings."""

from dataclasses import dataclass, field
from typing import Any

from gencheck.records.finding import Finding


@dataclass(frozen=True)
class Fault:
    id: str
    params: dict[str, Any] = field(default_factory=dict)
    """Those that the finding has to have."""
    name: str = ""
    """Where one set-up has several."""
    shipped: bool = False
    """A release has it, with no flag or file of ours to cause it."""

    def is_named_by(self, finding: Finding) -> bool:
        return finding.id == self.id and self.params.items() <= finding.params.items()


def ignored(parameter: str, name: str = "", *, shipped: bool = False) -> Fault:
    return Fault("parameter-ignored", {"parameter": parameter}, name, shipped)


_SAMPLER_DEFAULTS = (Fault("top-k"), Fault("top-p"), Fault("min-p"))
_LLAMA_SERVER = (
    *_SAMPLER_DEFAULTS,
    ignored("response_format"),
    *(Fault("stop-string", {"probe": probe}) for probe in ("a near miss", "a near miss at the limit")),
    Fault("tool-call", {"kind": "unparsed"}),
    ignored("tool_choice"),
    Fault("chat-template", {"part": "images"}),
    Fault("image-preprocessing", {"kind": "orientation"}),
)

KNOWN: dict[str, tuple[Fault, ...]] = {
    "llama-server": _LLAMA_SERVER,
    "openai": _LLAMA_SERVER,  # Behind a gateway.
    "llama-cpp": _SAMPLER_DEFAULTS,
    "llama-cpp-python": _SAMPLER_DEFAULTS,
    "ollama": (
        *_SAMPLER_DEFAULTS,
        *map(Fault, ("early-stop", "context-shift", "prompt-truncated")),
        ignored("tool_choice"),
        ignored("parallel_tool_calls"),
    ),
    "transformers": (Fault("top-k"),),
    "transformers-serve": (Fault("top-k"), ignored("tool_choice")),
}
"""By adapter: the defaults and faults that an engine has however it is started. They never count as catching another
fault, and as warnings they are no false alarm."""
