"""Sends the probes of tools and reasoning, within a budget of generated tokens."""

from typing import Any

from gencheck.checks.chat.probes import chat_probes, longer
from gencheck.checks.prober import Probe, Prober
from gencheck.model.template import TemplateRefuses
from gencheck.records.chat_format import ChatProbe
from gencheck.records.exchange import Exchange

TOOLS_CHECK, REASONING_CHECK = "tools", "reasoning"
RAW_TEXT = "the raw text"
QUICK_TOKENS = 300
"""For both checks together."""
TOKENS_TO_THINK = 384

_BUDGETS = {"quick": QUICK_TOKENS, "standard": 3000, "deep": 8000}
_FEWEST_USEFUL_TOKENS = 32
_SPARE_TOKENS = 8


class Asker:
    def __init__(self, prober: Prober, check: str) -> None:
        self.prober, self.check = prober, check
        known = (prober.recorded and prober.recorded.chat) or chat_probes(prober.card, prober.plan.seed)
        self.format, self.probes = known.format, dict(known.probes)
        self.can_switch = prober.info.can("chat_template_kwargs")
        self.tokens_to_think = 0
        """Added to each limit, for a model whose reasoning cannot be turned off."""

    @property
    def tokens_left(self) -> int:
        sent = (e for e in self.prober.exchanges if e.check in (TOOLS_CHECK, REASONING_CHECK) and e.answered)
        return _BUDGETS[self.prober.plan.depth] - sum(e.reply.completion_tokens or e.token_limit or 0 for e in sent)

    def send(
        self, name: str, *, like: str = "", notes: dict[str, Any] | None = None, **changes: Any
    ) -> Exchange | None:
        """None if the model has no such probe, or the budget is spent."""
        if not (probe := self.probes.get(like or name)):
            return None
        probe = probe if self.can_switch else _without_the_switch(probe)
        request = probe.request.but(**changes)
        wanted = request.settings.max_tokens or 1
        if request.forced and self.prober.info.can("prefill"):
            wanted = 1
        elif wanted > 1 and "max_tokens" not in changes:
            wanted += self.tokens_to_think
        if (limit := min(wanted, self.tokens_left)) < (
            wanted if request.forced else min(wanted, _FEWEST_USEFUL_TOKENS)
        ):
            return None
        (exchange,) = self.prober.send(
            self.check, [Probe(name, request.but(max_tokens=limit), probe.notes | (notes or {}))]
        )
        if exchange.reply.refused and request.chat_template_kwargs and not self._has_taken_the_switch():
            self.can_switch = False
            return self.send(name, like=like, notes=notes, **changes)
        return exchange

    def _has_taken_the_switch(self) -> bool:
        return any(exchange.request.chat_template_kwargs for exchange in self.prober.sent(self.check))

    def send_history(self, name: str, *parts: str) -> Exchange | None:
        """Where the engine does not show its prompt, each part is lengthened in turn."""
        exchange = self.send(name)
        is_readable = exchange and (exchange.reply.rendered_prompt or (exchange.reply.prompt_ids and self.prober.card))
        if exchange and exchange.reply.prompt_tokens and self.prober.info.counts_are_exact and not is_readable:
            for part in parts:
                self.send(longer(name, part), notes={"shorter": exchange.id, "part": part})
        return exchange

    def send_streamed(self, whole: Exchange) -> None:
        """If they differ, the whole reply is asked for again: a cached prompt rounds otherwise, and may fork."""
        if not self.prober.info.can("messages", "stream"):
            return
        count = whole.reply.completion_tokens if whole.reply.finish_reason != "length" else None
        limit = count + _SPARE_TOKENS if count else whole.token_limit or 1
        if limit > self.tokens_left:
            return
        streamed = self.send(whole.probe, notes={"whole": whole.id}, stream=True, max_tokens=limit)
        differs = streamed and streamed.answered and streamed.reply.message.in_words != whole.reply.message.in_words
        if differs and streamed and not whole.request.forced and limit <= self.tokens_left:
            self.send(whole.probe, notes={"after_stream": streamed.id}, max_tokens=limit)

    def ask_for_raw_text(self, exchange: Exchange) -> None:
        if (exchange.reply.completion_tokens or exchange.token_limit or 0) + _SPARE_TOKENS <= self.tokens_left:
            ask_for_raw_text(self.prober, self.check, exchange)


def _without_the_switch(probe: ChatProbe) -> ChatProbe:
    if not probe.request.chat_template_kwargs:
        return probe
    notes = {name: value for name, value in probe.notes.items() if name not in ("prompt", "prompt_tokens")}
    return ChatProbe(request=probe.request.but(chat_template_kwargs=None), notes=notes)


def ask_for_raw_text(prober: Prober, check: str, exchange: Exchange) -> None:
    """Sends the rendered prompt to a route that does not parse. If that repeats the reply, the reply gets its text."""
    request, reply, card = exchange.request, exchange.reply, prober.card
    was_parsed = reply.calls or reply.reasoning is not None or not reply.text.strip()
    is_needed = exchange.answered and was_parsed and not (reply.token_ids and card)
    if not (is_needed and exchange.greedy and not request.constrained and prober.info.can("prompt")):
        return
    if not (prompt := reply.rendered_prompt or _declared_prompt(prober, exchange)):
        return
    limit = reply.completion_tokens + _SPARE_TOKENS if reply.completion_tokens else exchange.token_limit
    limit = min(filter(None, (limit, exchange.token_limit)), default=None)
    probe = Probe(RAW_TEXT, request.as_raw(prompt).but(max_tokens=limit, stream=None), derived_from=exchange.id)
    raw = prober.send(check, [probe])[0].reply
    text = raw.text
    if card and raw.token_ids:
        text = card.vocabulary.decode(token for token in raw.token_ids if token not in card.end_tokens)
    has_its_length = abs((raw.completion_tokens or -9) - (reply.completion_tokens or 9)) <= 1
    if has_its_length and all(part.strip() in text for part in (reply.text, reply.reasoning or "")):
        reply.raw_text = text


def _declared_prompt(prober: Prober, exchange: Exchange) -> str | None:
    """Only if the engine's count does not speak against it."""
    request, reply, card = exchange.request, exchange.reply, prober.card
    if not card or not request.messages:
        return None
    if reply.prompt_ids:
        text = card.vocabulary.decode(reply.prompt_ids)
        return text.removeprefix(card.chat_format.bos_token) if card.adds_bos else text
    try:
        is_alike = reply.prompt_tokens in (None, len(card.prompt_ids(request)))
    except TemplateRefuses:
        return None
    return card.as_raw_prompt(request.messages, request.template_arguments) if is_alike else None
