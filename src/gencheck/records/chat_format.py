"""How a model writes its tool calls and its reasoning, and the probes that are made from that."""

from typing import Any, Literal

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.request import Request


class ValueMarkup(Record):
    before: str
    """From the argument's name to its value."""
    after: list[str]
    """What may end the value."""


class CallFormat(Record):
    """The markup around a call. White space in it does not count, and numbers, ids and names in it may vary."""

    shape: Literal["object", "json", "pairs"]
    """One JSON object with the name and the arguments; the name and then JSON; or markup around each argument."""
    opening: str
    """Before the first call's name or object."""
    closing: str = ""
    before_later_name: str = ""
    after_name: str = ""
    before_key: str = ""
    values: list[ValueMarkup] = Field(default_factory=list)
    """For a string, then for other types."""
    words: list[str] = Field(default_factory=list)
    """All that occur in the markup."""
    special_tokens: list[str] = Field(default_factory=list)
    """Those in the markup, which a server may have stripped."""


class ReasoningFormat(Record):
    opening: str = "<think>\n"
    closing: str = "\n</think>\n\n"

    def is_open_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed_after(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing.strip())


class ChatFormat(Record):
    takes_tools: bool = False
    calls: CallFormat | None = None
    """None too if the template describes calls but renders none."""
    reasoning: ReasoningFormat | None = None
    answer_opening: str = ""
    """What the model writes before plain content, such as the header of a channel."""
    thinking_switch: str | None = None
    """The template argument that turns reasoning on and off."""
    history_switch: str | None = None
    """The template argument that keeps the reasoning of earlier turns."""
    bos_token: str = ""
    is_dated: bool = False


class ChatProbe(Record):
    request: Request
    notes: dict[str, Any] = Field(default_factory=dict)


class ChatProbes(Record):
    """All that the checks of tools and reasoning need of the model. A baseline holds it."""

    format: ChatFormat | None = None
    """None if the model is not known."""
    probes: dict[str, ChatProbe] = Field(default_factory=dict)
