"""With no reference: the engine's own counts show that it cut a long prompt, or dropped context to go on."""

from collections.abc import Sequence

from gencheck.checks.base import finding
from gencheck.checks.recall import has_recalled
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.scorers.observations import Observations

# Engines count a prompt a little differently: with or without BOS, or with their own tokenizer.
LEAST_COUNTED_SHARE, COUNT_SLACK = 0.97, 4
_LEAST_SHARE_OF_AN_ESTIMATE = 0.85  # The slope between two short prompts rests on a few sentences of filler.


def truncated(sent: int, counted: int, *, is_estimate: bool = False) -> str:
    return f"The engine silently cuts a prompt of {'about ' * is_estimate}{sent:,} tokens down to {counted:,}."


def shifted(limit: int) -> str:
    return f"At position {limit:,} the engine silently drops part of the context and goes on."


def tokens_sent(inputs: Observations, exchange: Exchange, shorter: Sequence[Exchange]) -> int | None:
    """With no tokenizer, by how the engine's counts grew between the shortest prompts of the same filler."""
    if inputs.card:
        return len(inputs.card.prompt_ids(exchange.request))
    if len(shorter) < 2:
        return None
    (start, first), (end, second) = ((len(e.request.text), e.reply.prompt_tokens or 0) for e in shorter[:2])
    return round(first + (second - first) * (len(exchange.request.text) - start) / max(1, end - start))


def findings(inputs: Observations, exchanges: Sequence[Exchange]) -> list[Finding]:
    counted = [e for e in exchanges if e.reply.prompt_tokens] if inputs.engine.counts_are_exact else []
    return [*_shifted(inputs, counted), *_truncated(inputs, counted)]


def _truncated(inputs: Observations, exchanges: Sequence[Exchange]) -> list[Finding]:
    """Only the first prompt of each length: a later one may be counted without its cached part."""
    firsts = sorted({e.notes["mark"]: e for e in reversed(exchanges)}.values(), key=lambda e: len(e.request.text))
    share = LEAST_COUNTED_SHARE if inputs.card else _LEAST_SHARE_OF_AN_ESTIMATE
    for place, exchange in enumerate(firsts):
        counted, sent = exchange.reply.prompt_tokens or 0, tokens_sent(inputs, exchange, firsts[:place])
        at_limit = abs(counted - (inputs.engine.context_limit or 0)) <= COUNT_SLACK / 2
        has_forgotten = any(map(has_recalled, firsts[:place])) and not has_recalled(exchange)
        if sent and counted < share * sent - 2 * COUNT_SLACK and (at_limit or has_forgotten):
            summary = truncated(sent, counted, is_estimate=not inputs.card)
            params = {"value": counted, "position": counted, "sent": sent}
            return [finding("prompt-truncated", summary, [exchange], blame="settings", **params)]  # type: ignore[arg-type]
    return []


def _shifted(inputs: Observations, exchanges: Sequence[Exchange]) -> list[Finding]:
    """Output beyond the context can only come from dropping part of it."""
    limit = inputs.engine.context_limit or 0
    counts = [(e, e.reply.prompt_tokens or 0, e.reply.completion_tokens or 0) for e in exchanges]
    beyond = [e for e, prompt, reply in counts if prompt < limit and prompt + reply > limit + COUNT_SLACK]
    made = finding("context-shift", shifted(limit), beyond, blame="settings", value=limit, position=limit)
    return [made] * bool(beyond)
