"""What is asked of an engine, in words that no engine owns."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from gencheck.records.base import Record

Route = Literal["openai", "native"]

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


class Message(Record):
    role: str
    content: str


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

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None}

    @property
    def greedy(self) -> bool:
        return self.temperature == 0 or self.top_k == 1

    @property
    def penalised(self) -> bool:
        return any(getattr(self, name) not in (None, NEUTRAL[name]) for name in PENALTIES)

    @property
    def constrained(self) -> bool:
        """Whether something besides the model and the sampler picks the tokens."""
        return bool(self.logit_bias or self.json_schema or self.ignore_eos or self.min_tokens)


class Request(Record):
    """A chat (`messages`) or a raw prompt. With both `prompt` and `prompt_ids`, the ids are sent where they can be."""

    prompt: str | None = None
    messages: list[Message] | None = None
    prompt_ids: list[int] | None = None
    settings: Settings = Field(default_factory=Settings)
    route: Route | None = None
    """None leaves the choice to the adapter."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Fields in the engine's own words, added to the body as they are."""
    abort_after: int | None = None
    """Hang up after this many stream events."""
    omitted: Literal["image", "tools"] | None = None
    """What a saved request held besides text. Its reply cannot be replayed without it."""

    @classmethod
    def chat(cls, text: str, **settings: Any) -> Self:
        return cls(messages=[Message(role="user", content=text)], settings=Settings(**settings))

    @classmethod
    def raw(cls, text: str, **settings: Any) -> Self:
        return cls(prompt=text, settings=Settings(**settings))

    def but(self, **changes: Any) -> Self:
        """A copy with some fields or settings changed."""
        settings = {name: changes.pop(name) for name in list(changes) if name in Settings.model_fields}
        return self.model_copy(update={"settings": self.settings.model_copy(update=settings), **changes})

    @property
    def text(self) -> str:
        """The prompt as the user wrote it, with no template."""
        return "\n".join(message.content for message in self.messages) if self.messages else self.prompt or ""

    @property
    def has_prompt(self) -> bool:
        return bool(self.messages or self.prompt or self.prompt_ids)
