"""The ways in which engines get a prompt wrong."""

from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from functools import cache, partial

from gencheck.diagnosis.trial import Cause
from gencheck.model.card import ModelCard
from gencheck.model.template import ChatTemplate, TemplateRefuses
from gencheck.records.exchange import Exchange
from gencheck.records.request import Message
from gencheck.scorers.assumption import PromptEdit

Render = Callable[[list[Message]], str]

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
_GENERIC_SYSTEM = "You are a helpful assistant."
_MARK = "\ue000"


def _family(name: str, messages: list[Message]) -> str:
    if name == "Llama 2":
        return "".join(
            f" {m.content} </s>" if m.role == "assistant" else f"[INST] {m.content} [/INST]" for m in messages
        )
    turn, opening = _FAMILIES[name]
    roles = {"assistant": "model", "system": "user"} if name == "Gemma" else {}
    turns = (turn.format(role=roles.get(m.role, m.role), ROLE=m.role.upper(), content=m.content) for m in messages)
    return "".join(turns) + opening


def _has_system(messages: list[Message]) -> bool:
    return messages[0].role == "system"


def _without_default_system(template: ChatTemplate, messages: list[Message]) -> str:
    """Renders with a marked system turn, then cuts that turn out."""
    if _has_system(messages):
        return template.render(messages)
    marked = template.render([Message(role="system", content=_MARK), *messages])
    before, _, after = marked.partition(_MARK)
    closing = template.render([Message(role="system", content=_MARK)], generation_prompt=False).partition(_MARK)[2]
    bos = template.special_tokens.get("bos_token", "")
    keeps_bos = bos and before.startswith(bos) and not after.removeprefix(closing).startswith(bos)
    return (bos if keeps_bos else "") + after.removeprefix(closing)


def _template_cause(card: ModelCard, kind: str, summary: str, render: Render, *, raw: bool = False) -> Cause:
    def apply(exchange: Exchange, ids: list[int]) -> list[int]:
        if not (messages := exchange.request.messages):
            return ids
        try:
            return card.encode_raw(render(messages)) if raw else card.vocabulary.encode(render(messages))
        except TemplateRefuses:
            return ids

    edit = PromptEdit(kind, apply)
    return Cause("chat-template", summary, lambda base: base.editing(edit), {"kind": kind})


def template_forms(card: ModelCard) -> Iterator[Cause]:
    """Likeliest first."""
    template = card.template
    if not template:
        return
    cause = partial(_template_cause, card)
    bare = partial(_without_default_system, template)
    generic = Message(role="system", content=_GENERIC_SYSTEM)
    if template.is_dated:
        for days in (0, -1, 1):
            day = datetime.now() + timedelta(days=days)
            render = partial(template.render, today=day, date_string=day.strftime("%d %b %Y"))
            dated = cause(
                f"date {days}", "The engine writes another date into the chat template, which is harmless.", render
            )
            dated.severity, dated.blame = "info", "settings"
            yield dated
    yield cause("system prompt lost", "The engine leaves the model's default system prompt out of chats.", bare)
    yield cause(
        "system prompt added",
        "The engine puts a system prompt of its own into chats.",
        lambda messages: template.render(messages if _has_system(messages) else [generic, *messages]),
    )
    yield cause(
        "no generation prompt",
        "The engine does not open the assistant's turn at the end of a chat.",
        partial(template.render, generation_prompt=False),
    )
    yield cause(
        "no template",
        "The engine sends chats to the model as bare text, with no template.",
        lambda messages: "\n".join(message.content for message in messages),
        raw=True,
    )
    yield cause(
        "system message dropped",
        "The engine drops the system message of a chat.",
        lambda messages: template.render([message for message in messages if message.role != "system"]),
    )
    for name in (*_FAMILIES, "Llama 2"):
        summary = f"The engine renders chats with {name}'s template, not the model's own."
        yield cause(name, summary, partial(_family, name), raw=True)


def bos_cause(card: ModelCard, kind: str, token: int, edit: PromptEdit) -> Cause:
    name = card.vocabulary.decode([token])
    summaries = {
        "missing": f"The engine leaves the BOS token {name} out of the prompt.",
        "doubled": f"The engine doubles the BOS token {name} at the start of the prompt.",
        "added": f"The engine puts {name} before the prompt, which the model does not expect.",
        "replaced": f"The engine starts the prompt with {name}, not with the model's BOS token.",
    }
    params = {"kind": kind, "value": token, "token": name, "should_add": str(card.adds_bos).lower()}
    return Cause("bos", summaries[kind], lambda base: base.editing(edit), params)


def bos_forms(card: ModelCard) -> Iterator[Cause]:
    bos = card.bos_id

    def cause(kind: str, token: int, change: Callable[[Exchange, list[int]], list[int]], scope: str = "") -> Cause:
        return bos_cause(card, kind, token, PromptEdit(f"{kind} {token} {scope}", change, 2))

    if bos is not None:
        yield cause("doubled" if card.adds_bos else "added", bos, lambda _, ids: [bos, *ids])
        if card.adds_bos:
            yield cause("missing", bos, lambda _, ids: ids[1:] if ids[0] == bos else ids)
        if card.template:
            yield cause("doubled", bos, lambda e, ids: [bos, *ids] if e.request.messages else ids, "chats")
        if card.template and not card.adds_bos:
            yield cause("added", bos, lambda _, ids: ids if ids[0] == bos else [bos, *ids], "where absent")
    for token in list(dict.fromkeys(t for t in (0, *card.end_tokens, 1) if t != bos and t in card.vocabulary.special))[
        :2
    ]:
        kind, start = ("replaced", 1) if card.adds_bos else ("added", 0)
        yield cause(kind, token, partial(lambda token, start, _, ids: [token, *ids[start:]], token, start))


def tokenizer_forms(card: ModelCard) -> Iterator[Cause]:
    vocabulary = card.vocabulary
    plain = cache(lambda: vocabulary.altered(added_tokens=[]))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    unsplit = cache(lambda: vocabulary.altered(pre_tokenizer=byte_level | {"use_regex": False}))
    forms: dict[str, Callable[[str], list[int]]] = {
        "splits the template's special tokens into plain text": lambda text: plain().encode_continuation(text),
        "puts a space before the prompt": lambda text: vocabulary.encode_continuation(" " + text),
    }
    if "ByteLevel" in repr(vocabulary.tokenizer.pre_tokenizer):
        forms["splits words by other rules than the model's tokenizer"] = lambda text: unsplit().encode(text)
    for what, encode in forms.items():

        def apply(_: Exchange, ids: list[int], encode: Callable[[str], list[int]] = encode) -> list[int]:
            start = int(card.adds_bos and ids[0] == card.bos_id)
            return ids[:start] + encode(vocabulary.decode(ids[start:]))

        edit = PromptEdit(what, apply, 1)
        yield Cause(
            "tokenizer", f"The engine {what}.", partial(lambda edit, base: base.editing(edit), edit), {"kind": what}
        )
