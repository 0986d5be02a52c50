"""Says how prompts that an engine reports differ from the model's own, where no known form gives them."""

from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

from gencheck.causes.cause import Cause
from gencheck.causes.families.prompt_forms import ANOTHER_DATE, bos_cause, first_token_change
from gencheck.model.card import ModelCard
from gencheck.model.markup import without_date
from gencheck.records.exchange import Exchange
from gencheck.records.finding import PromptDifference
from gencheck.scorers.hypothesis import edited_prompt
from gencheck.scorers.prompt_edits import AsReported

# These only choose the wording of a difference that the engine itself reports.
_SHORTEST_TRUNCATED, _KEPT_END, _WRAPPER_CHARACTERS, _SIMILAR_TEMPLATE = 64, 32, 16, 0.6


def difference(card: ModelCard, expected: list[int], seen: list[int]) -> PromptDifference:
    decode = card.vocabulary.decode
    if decode(expected) != decode(seen):
        return PromptDifference(expected=decode(expected), seen=decode(seen))
    return PromptDifference(expected="¦".join(decode([t]) for t in expected), seen="¦".join(decode([t]) for t in seen))


@dataclass
class _Prompts:
    card: ModelCard
    exchanges: list[Exchange]
    pairs: list[tuple[list[int], list[int]]]
    """For each exchange, the model's ids and the engine's."""

    @property
    def shortest(self) -> tuple[list[int], list[int]]:
        return min(self.pairs, key=lambda pair: len(pair[0]))

    @cached_property
    def texts(self) -> list[tuple[str, str]]:
        decode = self.card.vocabulary.decode
        return [(decode(ours), decode(theirs)) for ours, theirs in self.pairs]


def as_reported(card: ModelCard, exchanges: list[Exchange], expected: list[list[int]]) -> Cause:
    pairs = [(ids, exchange.reply.prompt_ids or []) for ids, exchange in zip(expected, exchanges, strict=True)]
    prompts = _Prompts(card, exchanges, pairs)
    cause = _first_token(prompts) or _other_split(prompts) or _other_date(prompts) or _cut(prompts) or _other(prompts)
    return replace(cause, prompts=difference(card, *prompts.shortest))


def _cause(finding_id: str, summary: str, **fields: Any) -> Cause:
    return replace(Cause(finding_id, summary, edited_prompt(AsReported()), {"kind": "as reported"}), **fields)


def _first_token(prompts: _Prompts) -> Cause | None:
    change = first_token_change(*prompts.shortest)
    if not change or not all(first_token_change(*pair) for pair in prompts.pairs):
        return None
    return bos_cause(prompts.card, *change, AsReported())


def _other_split(prompts: _Prompts) -> Cause | None:
    card, exchanges = prompts.card, prompts.exchanges
    if any(ours.replace(" ", "") != theirs.replace(" ", "") for ours, theirs in prompts.texts):
        return None
    if not card.gguf and all(_is_auto_tokenizers(card, e, e.reply.prompt_ids or []) for e in exchanges):
        summary = "The engine tokenises as transformers' AutoTokenizer does, which differs from tokenizer.json here."
        return _cause("tokenizer", summary, severity="info", blame="model")
    # A tokenizer rebuilt from a GGUF header may itself be off, and sound ones disagree on spaces at special tokens.
    only_spaces = any(ours != theirs for ours, theirs in prompts.texts)
    severity = "info" if card.gguf else "warning" if only_spaces or len(exchanges) == 1 else "error"
    summary = "The engine splits the prompt into other tokens than the model's tokenizer."
    return _cause("tokenizer", summary, severity=severity)


def _is_auto_tokenizers(card: ModelCard, exchange: Exchange, ids: list[int]) -> bool:
    request = exchange.request
    text = card.render(request.messages) if request.messages else request.prompt
    try:
        return bool(card.auto_tokenizer()(text, add_special_tokens=not request.messages)["input_ids"] == ids)
    except Exception:  # Then it is not what the engine uses either.
        return False


def _other_date(prompts: _Prompts) -> Cause | None:
    is_dated = prompts.card.template and prompts.card.template.is_dated
    if not is_dated or any(without_date(ours) != without_date(theirs) for ours, theirs in prompts.texts):
        return None
    return _cause("chat-template", ANOTHER_DATE, severity="info", blame="settings")


def _cut(prompts: _Prompts) -> Cause | None:
    keeps_the_end = all(
        _SHORTEST_TRUNCATED < len(theirs) < len(ours) and ours[-_KEPT_END:] == theirs[-_KEPT_END:]
        for ours, theirs in prompts.pairs
    )
    if not keeps_the_end or len({len(theirs) for _, theirs in prompts.pairs}) > 1:
        return None
    expected, seen = prompts.shortest
    summary = f"The engine silently cuts a prompt of {len(expected):,} tokens down to {len(seen):,}."
    return _cause("prompt-truncated", summary, blame="settings", params={"value": len(seen)})


def _other(prompts: _Prompts) -> Cause:
    if not any(exchange.request.messages for exchange in prompts.exchanges):
        is_wrapped = all(
            ours.strip() in theirs and len(theirs) > len(ours) + _WRAPPER_CHARACTERS for ours, theirs in prompts.texts
        )
        summary = "The engine changes raw prompts before the model sees them."
        return _cause("chat-template" if is_wrapped else "tokenizer", summary)
    if all("".join(ours.split()) == "".join(theirs.split()) for ours, theirs in prompts.texts):
        return _cause(
            "chat-template", "The engine puts other white space into chats than the template.", severity="warning"
        )
    alike = SequenceMatcher(None, *prompts.texts[0], autojunk=False).ratio() > _SIMILAR_TEMPLATE
    what = "differently from the model's own template" if alike else "with another template than the model's own"
    return _cause("chat-template", f"The engine renders chats {what}.")
