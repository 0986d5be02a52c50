"""What is asked of an engine, in words that no engine owns."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from gencheck.records.base import Record
from gencheck.records.image import Image
from gencheck.records.message import Message

Route = Literal["openai", "native"]
ApiName = Literal["chat", "completions", "responses", "anthropic", "ollama"]

NEUTRAL: dict[str, float] = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
# A request with no limit would keep an engine that never stops busy for ever.
DEFAULT_MAX_TOKENS = 256
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class Settings(Record):
    """A setting that is None is not sent, so the engine's own default applies."""

    model_config = ConfigDict(allow_inf_nan=False)

    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, gt=0)
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    stop_tokens: list[str] | None = None
    """End tokens by name, for engines that take no ids."""
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    logit_bias: dict[int, float] | None = None
    n: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    json_schema: dict[str, Any] | None = None
    stream: bool | None = None
    tool_choice: str | dict[str, Any] | None = None
    """As in OpenAI's chat API."""
    parallel_tool_calls: bool | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def penalised(self) -> bool:
        return any(getattr(self, name) not in (None, NEUTRAL[name]) for name in PENALTIES)

    @property
    def named_tool(self) -> str | None:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        return function.get("name") if isinstance(function, dict) else None

    @property
    def constrained(self) -> bool:
        """Whether something besides the model and the sampler picks the tokens."""
        forces_a_call = self.tool_choice not in (None, "auto", "none")
        return bool(self.logit_bias or self.json_schema or self.ignore_eos or self.min_tokens or forces_a_call)


class Original(Record):
    """The user's own API request, which is sent as it is."""

    api: ApiName
    body: dict[str, Any]
    unknown_fields: list[str] = Field(default_factory=list)
    """They may change the prompt or the tokens, so the reply cannot be replayed."""


class ForcedText(Record):
    """What the engine is made to take as the model's output, to test its parser."""

    reasoning: str | None = None
    answer: str
    """What follows the reasoning, with the markup of any calls."""
    whole: str
    is_cut: bool = False
    """It is to end at the token limit."""


class Request(Record):
    """A chat (`messages`) or a raw prompt. With both `prompt` and `prompt_ids`, the ids are sent where they can be."""

    prompt: str | None = None
    messages: list[Message] | None = None
    prompt_ids: list[int] | None = None
    given_ids: list[int] | None = None
    """The engine is to give its logprobs for these as the reply to `prompt_ids`, and to write nothing."""
    settings: Settings = Field(default_factory=Settings)
    route: Route | None = None
    """None leaves the choice to the adapter."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Fields in the engine's own words, added to the body as they are."""
    abort_after: int | None = None
    """Hang up after this many stream events."""
    omitted: Literal["image", "tools", "suffix", "key"] | None = None
    """What a saved request held and its file does not: "key" is an API key, taken out of the prompt. Its reply cannot
    be replayed without it."""
    tools: list[dict[str, Any]] | None = None
    """As in OpenAI's chat API."""
    chat_template_kwargs: dict[str, Any] | None = None
    original: Original | None = None
    forced: ForcedText | None = None
    wants_ids: bool = Field(default=False, exclude=True)
    """Its logprobs are to name tokens by their ids, where the engine can."""
    wants_details: bool = False
    """Also ask for the prompt as rendered and for the output before parsing, where the engine gives them."""

    @classmethod
    def chat(cls, text: str, **settings: Any) -> Self:
        return cls(messages=[Message(role="user", content=text)], settings=Settings(**settings))

    @classmethod
    def raw(cls, text: str, **settings: Any) -> Self:
        return cls(prompt=text, settings=Settings(**settings))

    def but(self, **changes: Any) -> Self:
        """A copy with some fields or settings changed. It is then no longer the user's own body."""
        changes = changes if changes.keys() <= {"route", "wants_details"} else {"original": None, **changes}
        settings = {name: changes.pop(name) for name in list(changes) if name in Settings.model_fields}
        return self.model_copy(update={"settings": self.settings.model_copy(update=settings), **changes})

    def as_raw(self, prompt: str) -> Self:
        """The same settings for a chat that is already rendered."""
        chat_only = ("messages", "tools", "chat_template_kwargs", "tool_choice", "parallel_tool_calls", "route")
        return self.but(prompt=prompt, wants_details=False, **dict.fromkeys(chat_only))

    def adding_images(self, urls: Sequence[str]) -> Self:
        """Before the text of the last message. A raw prompt becomes that message."""
        *earlier, last = self.messages or [Message(role="user", content=self.prompt or "")]
        images = [*(Image(url=url) for url in urls), *(last.images or ())]
        return self.but(prompt=None, messages=[*earlier, last.model_copy(update={"images": images})])

    def with_images(self, urls: Sequence[str]) -> Self:
        """These in the places of its own, in order. A place that is left over loses its image."""
        rest, messages = iter(urls), []
        for message in self.messages or ():
            images = [Image(url=url, place=old.place) for old, url in zip(message.images or (), rest, strict=False)]
            messages.append(message.model_copy(update={"images": images or None}))
        return self.model_copy(update={"messages": messages})

    @property
    def images(self) -> tuple[str, ...]:
        """Their URLs."""
        return tuple(image.url for message in self.messages or () for image in message.images or ())

    @property
    def is_plain(self) -> bool:
        """Whether it has no tools, calls, reasoning, template arguments, or text in several parts."""
        return not (self.tools or self.chat_template_kwargs) and all(m.is_plain for m in self.messages or ())

    @property
    def constrained(self) -> bool:
        return self.settings.constrained or bool(self.forced or (self.original and self.original.unknown_fields))

    @property
    def features(self) -> set[str]:
        """What an engine has to offer to take all of it."""
        has_calls = any(message.tool_calls or message.role == "tool" for message in self.messages or ())
        fields = {"tools": self.tools or has_calls, "chat_template_kwargs": self.chat_template_kwargs}
        fields["images"] = bool(self.images)
        return {*self.settings.given(), *(name for name, value in fields.items() if value)}

    @property
    def template_arguments(self) -> dict[str, Any]:
        return (self.chat_template_kwargs or {}) | ({"tools": self.tools} if self.tools else {})

    @property
    def functions(self) -> dict[str, dict[str, Any]]:
        """The definitions of its tools, by name."""
        functions = (tool.get("function") for tool in self.tools or ())
        return {str(f["name"]): f for f in functions if isinstance(f, dict) and f.get("name")}

    @property
    def text(self) -> str:
        """The prompt as the user wrote it, with no template."""
        return "\n".join(message.content for message in self.messages) if self.messages else self.prompt or ""

    @property
    def has_prompt(self) -> bool:
        return bool(self.messages or self.prompt or self.prompt_ids)
