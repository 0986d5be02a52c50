"""Findings about one reply, and their grouping."""

from collections.abc import Iterable
from typing import Any

from gencheck.checks.base import finding
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Parsing
from gencheck.scorers.observations import Observations

_LONGEST_SHOWN, _MOST_NAMED = 2000, 8


def raw_text(inputs: Observations, exchange: Exchange) -> str | None:
    """What the model wrote, without its end token, if the engine shows it."""
    reply, card = exchange.reply, inputs.card
    if reply.raw_text is None and reply.token_ids and card:
        return card.vocabulary.decode(token for token in reply.token_ids if token not in card.end_tokens)
    return reply.raw_text


def about_parsing(
    inputs: Observations, exchange: Exchange, finding_id: str, summary: str, kind: str, **fields: Any
) -> Finding:
    """It shows what the model wrote beside what the client got."""
    reply, wrote = exchange.reply, raw_text(inputs, exchange)
    made = finding(finding_id, summary, [exchange], kind=kind, **fields)
    if wrote is None and not (reply.calls or reply.reasoning or reply.error):
        wrote = reply.text or None
    got = reply.error or (reply.message.in_words if reply.calls or reply.reasoning else f"content: {reply.text}")
    got = got[:_LONGEST_SHOWN] + (f"\nfinish_reason: {reply.finish_reason}" if exchange.answered else "")
    made.evidence.parsing = Parsing(wrote=wrote and wrote[:_LONGEST_SHOWN], got=got)
    return made


def grouped(findings: Iterable[Finding], exchanges: Iterable[Exchange]) -> list[Finding]:
    """One for each kind of fault, which names the probes that show it."""
    groups: dict[object, Finding] = {}
    for made in findings:
        first = groups.setdefault((made.id, made.severity, made.blame, repr(made.params)), made)
        first.exchanges += made.exchanges if first is not made else []
    probes = {exchange.id: exchange.probe for exchange in exchanges if not exchange.is_own}
    for made in groups.values():
        made.exchanges = list(dict.fromkeys(made.exchanges))
        names = list(dict.fromkeys(probes[name] for name in made.exchanges if name in probes))
        if names and made.evidence.parsing:
            made.evidence.notes.append(f"Seen with: {'; '.join(names[:_MOST_NAMED])}.")
    return list(groups.values())
