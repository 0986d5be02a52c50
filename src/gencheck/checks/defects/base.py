"""What the rules for broken text take and give."""

from typing import NamedTuple


class Sample(NamedTuple):
    text: str
    prompt: str
    finish_reason: str | None = None
    end_tokens: tuple[str, ...] = ()
    """The model's own, where the model is known."""

    @property
    def ended_itself(self) -> bool:
        return self.finish_reason in ("stop", "tool_calls")


class Defect(NamedTuple):
    id: str
    start: int
    end: int
    what: str
    """Completes "The reply …"."""
    onset_end: int = 0
    """For a repetition: where its first repeat ends. From there on any model would continue it."""
    token: str | None = None
    fix: str = ""
    """Where the usual one for its id would not do."""
    part: str | None = None
    """The reasoning or the part of a call to which its offsets refer, if they are not of the content."""
