"""The ways in which engines get a prompt wrong, each as data that can be applied to the model's own prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import ClassVar, Literal

from gencheck.model.card import ModelCard
from gencheck.model.template import ChatTemplate, TemplateRefuses
from gencheck.model.vocabulary import Vocabulary
from gencheck.records.exchange import RENDERED_IN_CODE, Exchange
from gencheck.records.message import Message
from gencheck.records.request import Request


class PromptEdit(ABC):
    stage: ClassVar[int]
    """Edits run in this order: the chat template, the tokenizer, the first token, then the length."""

    @abstractmethod
    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]: ...


def has_engines_prompt(exchange: Exchange) -> bool:
    """A chat with tools or reasoning is replayed after the engine's own prompt. That prompt is judged apart.

    So is one that it renders in code, which no template can judge.
    """
    is_the_engines = not exchange.request.is_plain or RENDERED_IN_CODE in exchange.notes
    return is_the_engines and not exchange.request.images and exchange.has_reported_prompt


def image_tokens(card: ModelCard, request: Request) -> set[int]:
    """The special tokens that only its images bring."""
    ids = set(card.prompt_ids(request)) - set(card.prompt_ids(request.with_images(())))
    return {token for token in ids if token in card.vocabulary.added or token >= card.vocabulary.size}


def with_edits(edits: Sequence[PromptEdit], card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
    for edit in () if has_engines_prompt(exchange) else edits:
        edited = edit.apply(card, exchange, ids) or ids
        if exchange.request.images and edited != ids:  # The tower's output needs a placeholder for each of its rows.
            placeholder = max(image_tokens(card, exchange.request), key=ids.count, default=-1)
            edited = edited if edited.count(placeholder) == ids.count(placeholder) else ids
        ids = edited
    return ids


# For each family: a turn, and the opening of the reply.
_FAMILIES = {
    "ChatML": ("<|im_start|>{role}\n{content}<|im_end|>\n", "<|im_start|>assistant\n"),
    "Llama 3": (
        "<|start_header_id|>{role}<|end_header_id|>\n\n{content}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "Gemma": ("<start_of_turn>{role}\n{content}<end_of_turn>\n", "<start_of_turn>model\n"),
    "Phi-3": ("<|{role}|>\n{content}<|end|>\n", "<|assistant|>\n"),
    "Zephyr": ("<|{role}|>\n{content}</s>\n", "<|assistant|>\n"),
    "Vicuna": ("{ROLE}: {content}\n", "ASSISTANT:"),
}
TEMPLATE_FAMILIES = (*_FAMILIES, "Llama 2")
NO_TEMPLATE = "no template"
_GENERIC_SYSTEM = Message(role="system", content="You are a helpful assistant.")
_MARK = "\ue000"


@dataclass(frozen=True)
class OtherTemplate(PromptEdit):
    family: str
    """One of TEMPLATE_FAMILIES, or NO_TEMPLATE."""
    stage = 0

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        return card.encode_raw(self._render(messages)) if (messages := exchange.request.messages) else ids

    def _render(self, messages: list[Message]) -> str:
        if self.family == NO_TEMPLATE:
            return "\n".join(message.content for message in messages)
        if self.family == "Llama 2":
            return "".join(
                f" {m.content} </s>" if m.role == "assistant" else f"[INST] {m.content} [/INST]" for m in messages
            )
        turn, opening = _FAMILIES[self.family]
        roles = {"assistant": "model", "system": "user"} if self.family == "Gemma" else {}
        turns = (turn.format(role=roles.get(m.role, m.role), ROLE=m.role.upper(), content=m.content) for m in messages)
        return "".join(turns) + opening


def _without_default_system(template: ChatTemplate, messages: list[Message]) -> str:
    """Renders with a marked system turn, then cuts that turn out."""
    if messages[0].role == "system":
        return template.render(messages)
    marked = template.render([Message(role="system", content=_MARK), *messages])
    before, _, after = marked.partition(_MARK)
    closing = template.render([Message(role="system", content=_MARK)], generation_prompt=False).partition(_MARK)[2]
    bos = template.special_tokens.get("bos_token", "")
    keeps_bos = bos and before.startswith(bos) and not after.removeprefix(closing).startswith(bos)
    return (bos if keeps_bos else "") + after.removeprefix(closing)


_MISUSES: dict[str, Callable[[ChatTemplate, list[Message]], str]] = {
    "system prompt lost": _without_default_system,
    "system prompt added": lambda t, chat: t.render(chat if chat[0].role == "system" else [_GENERIC_SYSTEM, *chat]),
    "no generation prompt": lambda t, chat: t.render(chat, generation_prompt=False),
    "system message dropped": lambda t, chat: t.render([message for message in chat if message.role != "system"]),
}


@dataclass(frozen=True)
class OwnTemplate(PromptEdit):
    """The model's own chat template, misused in one way or rendered for another day."""

    misuse: str | None = None
    day: datetime | None = None
    stage = 0

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        if not (messages := exchange.request.messages) or not (template := card.template):
            return ids
        try:
            if self.day:
                date = self.day.strftime("%d %b %Y")
                text = template.render(messages, exchange.request.template_arguments, today=self.day, date_string=date)
            elif not exchange.request.is_plain:
                return ids
            else:
                text = _MISUSES[self.misuse or ""](template, messages)
        except TemplateRefuses:
            return ids
        return card.vocabulary.encode(text)


@dataclass(frozen=True)
class TemplateDefault(PromptEdit):
    """An argument that the engine gives the template unless the request does."""

    name: str
    value: bool
    stage = 0

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        request = exchange.request
        arguments = {self.name: self.value} | (request.chat_template_kwargs or {})
        try:
            return card.prompt_ids(request.but(chat_template_kwargs=arguments)) if request.messages else ids
        except TemplateRefuses:
            return ids


@dataclass(frozen=True)
class RawAsChat(PromptEdit):
    stage = 0

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        try:
            return card.prompt_ids(Request.chat(text)) if (text := exchange.request.prompt) else ids
        except TemplateRefuses:
            return ids


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
_LLAMA3 += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# Patterns at which a text is split in turn, before its pieces are merged.
PRE_TOKENIZERS = {
    "llama.cpp's default pre-tokenizer": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"),
    "GPT-2's pre-tokenizer": (_GPT2,),
    "Llama 3's pre-tokenizer": (_LLAMA3,),
    "Qwen's pre-tokenizer": (_LLAMA3.replace("{1,3}", ""),),
}


@dataclass(frozen=True)
class OtherTokenizer(PromptEdit):
    kind: str
    """`no special tokens`, `leading space`, `no pre-tokenizer`, or one of PRE_TOKENIZERS."""
    stage = 1

    @property
    def splits_otherwise(self) -> bool:
        return self.kind.endswith("pre-tokenizer")

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        start = int(card.adds_bos and ids[0] == card.bos_id)
        text, vocabulary = card.vocabulary.decode(ids[start:]), _vocabulary_for(card.vocabulary, self)
        if self.splits_otherwise:
            return ids[:start] + vocabulary.encode(text)
        return ids[:start] + vocabulary.encode_continuation(" " * (self.kind == "leading space") + text)


@lru_cache(maxsize=3 + len(PRE_TOKENIZERS))
def _vocabulary_for(own: Vocabulary, edit: OtherTokenizer) -> Vocabulary:
    if not edit.splits_otherwise:
        return own.altered(added_tokens=[]) if edit.kind == "no special tokens" else own
    patterns = PRE_TOKENIZERS.get(edit.kind, ())
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in patterns
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return own.altered(pre_tokenizer={"type": "Sequence", "pretokenizers": [*splits, byte_level]})


@dataclass(frozen=True)
class FirstToken(PromptEdit):
    token: int
    action: Literal["add", "add to chats", "add if absent", "remove", "replace"]
    stage = 2

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        is_first, added = ids[0] == self.token, [self.token, *ids]
        return {
            "add": added,
            "add to chats": added if exchange.request.messages else ids,
            "add if absent": ids if is_first else added,
            "remove": ids[1:] if is_first else ids,
            "replace": [self.token, *ids[1:]],
        }[self.action]


@dataclass(frozen=True)
class AsReported(PromptEdit):
    """The token ids that the engine itself gives for the prompt."""

    stage = 2

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        return exchange.reply.prompt_ids or ids


@dataclass(frozen=True)
class Padded(PromptEdit):
    padding: tuple[int, ...]
    stage = 3

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        return [*ids, *self.padding]


@dataclass(frozen=True)
class Truncated(PromptEdit):
    length: int
    head: int
    """How many of the kept tokens come from the start."""
    stage = 3

    def apply(self, card: ModelCard, exchange: Exchange, ids: list[int]) -> list[int]:
        return ids[: self.head] + ids[max(self.head, len(ids) - self.length + self.head) :]
