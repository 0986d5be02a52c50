"""The wrong prompts that are worth trying for a model, likeliest first, each with what to say of it."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from gencheck.causes.cause import Cause
from gencheck.model.card import ModelCard
from gencheck.scorers.hypothesis import edited_prompt
from gencheck.scorers.prompt_edits import (
    NO_TEMPLATE,
    PRE_TOKENIZERS,
    TEMPLATE_FAMILIES,
    FirstToken,
    OtherTemplate,
    OtherTokenizer,
    OwnTemplate,
    PromptEdit,
    RawAsChat,
    TemplateDefault,
)

ANOTHER_DATE = "The engine writes another date into the chat template, which is harmless."

RAW_AS_CHAT = "raw prompts wrapped as chats"

_RAW_FIX = (
    "Chats are not affected. For raw prompts, use a route that passes them on; in LiteLLM, the providers openai/ and "
    "hosted_vllm/ do."
)
_TEMPLATE_FAULTS = {
    "system prompt lost": "leaves the model's default system prompt out of chats",
    "system prompt added": "puts a system prompt of its own into chats",
    "no generation prompt": "does not open the assistant's turn at the end of a chat",
    NO_TEMPLATE: "sends chats to the model as bare text, with no template",
    "system message dropped": "drops the system message of a chat",
    **{name: f"renders chats with {name}'s template, not the model's own" for name in TEMPLATE_FAMILIES},
}
_TOKENIZER_FAULTS = {
    OtherTokenizer("no special tokens"): "splits the template's special tokens into plain text",
    OtherTokenizer("leading space"): "puts a space before the prompt",
    OtherTokenizer("no pre-tokenizer"): "splits words by other rules than the model's tokenizer",
    **{OtherTokenizer(name): f"splits words by the rules of {name}, not the model's own" for name in PRE_TOKENIZERS},
}


def template_forms(card: ModelCard) -> Iterator[Cause]:
    if not card.template:
        return
    noon = datetime.now().replace(hour=12, minute=0, second=0, microsecond=0)
    for days in (0, -1, 1) if card.template.is_dated else ():
        change = edited_prompt(OwnTemplate(day=noon + timedelta(days=days)))
        yield Cause("chat-template", ANOTHER_DATE, change, {"kind": f"date {days}"}, "info", "settings")
    if switch := card.chat_format.thinking_switch:
        yield from (_thinking_by_default(switch, is_on) for is_on in (True, False))
    for kind, what in _TEMPLATE_FAULTS.items():
        edit = OtherTemplate(kind) if kind in (NO_TEMPLATE, *TEMPLATE_FAMILIES) else OwnTemplate(kind)
        yield Cause("chat-template", f"The engine {what}.", edited_prompt(edit), {"kind": kind})
    summary = "Raw prompts reach the model as a user's message, as some gateways send them."
    yield Cause(
        "chat-template", summary, edited_prompt(RawAsChat()), {"kind": RAW_AS_CHAT}, "warning", "settings", fix=_RAW_FIX
    )


def _thinking_by_default(switch: str, is_on: bool) -> Cause:
    state, other = ("on", "off") if is_on else ("off", "on")
    return Cause(
        "chat-template",
        f"The engine turns thinking {state} by default; the model's template has it {other}.",
        edited_prompt(TemplateDefault(switch, is_on)),
        {"kind": f"thinking {state}"},
        "warning",
        "settings",
        fix=f'To choose, send "chat_template_kwargs": {{"{switch}": {str(not is_on).lower()}}}.',
    )


BOS_SUMMARIES = {
    "missing": "The engine leaves the BOS token {} out of the prompt.",
    "doubled": "The engine doubles the BOS token {} at the start of the prompt.",
    "added": "The engine puts {} before the prompt, which the model does not expect.",
    "replaced": "The engine starts the prompt with {}, not with the model's BOS token.",
}


def first_token_change(expected: list[int], seen: list[int]) -> tuple[str, int] | None:
    """The kind and the token, if the prompts differ in their first token and in nothing else."""
    if expected[1:] == seen:
        return "missing", expected[0]
    if expected == seen or seen[1:] not in (expected, expected[1:]):
        return None
    return "doubled" if seen[:2] == seen[:1] * 2 else "replaced" if len(seen) == len(expected) else "added", seen[0]


def bos_cause(card: ModelCard, kind: str, token: int, edit: PromptEdit) -> Cause:
    name = card.vocabulary.decode([token])
    params = {"kind": kind, "value": token, "token": name, "should_add": str(card.adds_bos).lower()}
    return Cause("bos", BOS_SUMMARIES[kind].format(name), edited_prompt(edit), params)


def bos_forms(card: ModelCard) -> Iterator[Cause]:
    forms: list[tuple[str, FirstToken]] = []
    if (bos := card.bos_id) is not None:
        forms.append(("doubled" if card.adds_bos else "added", FirstToken(bos, "add")))
        if card.adds_bos:
            forms.append(("missing", FirstToken(bos, "remove")))
        if card.template:
            forms.append(("doubled", FirstToken(bos, "add to chats")))
        if card.template and not card.adds_bos:
            forms.append(("added", FirstToken(bos, "add if absent")))
    others = [t for t in dict.fromkeys((0, *card.end_tokens, 1)) if t != bos and t in card.vocabulary.special]
    for token in others[:2]:
        forms.append(
            ("replaced", FirstToken(token, "replace")) if card.adds_bos else ("added", FirstToken(token, "add"))
        )
    return (bos_cause(card, kind, edit.token, edit) for kind, edit in forms)


def tokenizer_forms(card: ModelCard) -> Iterator[Cause]:
    is_byte_level = "ByteLevel" in repr(card.vocabulary.tokenizer.pre_tokenizer)
    for edit, what in _TOKENIZER_FAULTS.items():
        if is_byte_level or not edit.splits_otherwise:
            yield Cause("tokenizer", f"The engine {what}.", edited_prompt(edit), {"kind": what})
