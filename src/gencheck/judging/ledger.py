"""Gives every exchange its place in the ledger: judged, or not judged for a reason."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gencheck.checks import copying, errors, images, length, regressions
from gencheck.checks.chat.asking import RAW_TEXT
from gencheck.checks.table import CHECKS
from gencheck.records.coverage import JUDGED, Coverage, group_of, reason_of_error
from gencheck.records.exchange import AS_GIVEN, CONTROL, FIX, MAIN_CHECKS, OWN_CASE, TRANSIENT_STATUSES, Exchange
from gencheck.records.run import CaseResult
from gencheck.scorers.base import Scorer

_REPLAYED_CHECKS = {*MAIN_CHECKS, *(check.name for check in CHECKS if check.needs_reference)}
_NOT_ABOUT_THE_REQUEST = (401, 403, 408, *TRANSIENT_STATUSES)
_MAY_BE_TOO_LONG = (length.NAME, copying.NAME, FIX)
_ORDINARY_SETTINGS = {"temperature", "max_tokens"}


class Entry(NamedTuple):
    exchange: Exchange
    outcome: str
    """JUDGED, or a reason."""


def entries(
    exchanges: Sequence[Exchange],
    scorer: Scorer | None,
    checks_made: Collection[str] = (),
    known: Mapping[str, str] = {},
) -> list[Entry]:
    """`known` holds the outcomes that a check has told, by id."""
    # An engine that has stopped answering ordinary requests does not refuse the others for their settings.
    last_answer = max((place for place, exchange in enumerate(exchanges) if exchange.answered), default=-1)
    has_stopped = not all(map(_is_optional, exchanges[last_answer + 1 :]))

    def outcome(place: int, exchange: Exchange) -> str:
        if exchange.is_redacted:
            return "redacted"
        if exchange.id in known and not (has_stopped and place > last_answer):
            return known[exchange.id]
        if not exchange.answered:
            is_excused = _is_unsupported(exchange) and not (has_stopped and place > last_answer)
            return "unsupported" if is_excused else reason_of_error(exchange.reply)
        if exchange.check not in (*checks_made, *MAIN_CHECKS, CONTROL, FIX, errors.NAME):
            return "skipped"
        return _why_not_judged(exchange, scorer) or JUDGED

    return [Entry(exchange, outcome(place, exchange)) for place, exchange in enumerate(exchanges)]


def _is_optional(exchange: Exchange) -> bool:
    """It asks for more than any application needs: a further setting, or a prompt that may be too long."""
    request = exchange.request
    is_more_than_a_chat = request.extra or request.wants_details or exchange.probe == RAW_TEXT
    asks_for_more = bool(is_more_than_a_chat or request.features - _ORDINARY_SETTINGS)
    return exchange.check not in (*MAIN_CHECKS, regressions.NAME) and (
        asks_for_more or exchange.check in _MAY_BE_TOO_LONG
    )


def _is_unsupported(exchange: Exchange) -> bool:
    """Some engines answer a prompt that is too long, or a field that they do not know, with a bare 500."""
    is_refusal = exchange.reply.refused or images.refuses_images(exchange) or exchange.check in _MAY_BE_TOO_LONG
    return _is_optional(exchange) and is_refusal and exchange.reply.error_status not in _NOT_ABOUT_THE_REQUEST


def _why_not_judged(exchange: Exchange, scorer: Scorer | None) -> str | None:
    reply, is_main = exchange.reply, exchange.check in MAIN_CHECKS
    if reply.tool_calls and not (reply.calls and (is_main or exchange.request.tools)):
        return "tool-call"
    if scorer and scorer.knows_the_model:
        if is_main and exchange.request.constrained:
            return "constrained" if exchange.request.settings.constrained else "unknown-fields"
        return scorer.why_not_scored(exchange) if exchange.check in _REPLAYED_CHECKS else None
    if not is_main or reply.text.strip() or reply.calls or reply.refusal:
        return None
    return "reasoning-only" if reply.reasoning is not None else "ids-only" if reply.token_ids else None


def coverage_of(ledger: Sequence[Entry]) -> Coverage:
    return Coverage.of(
        ((group_of(exchange), outcome) for exchange, outcome in ledger),
        cases_not_judged=sum(sum(case.not_judged.values()) == len(case.exchanges) for case in cases_of(ledger)),
        retried=sum(exchange.reply.retried and exchange.answered for exchange, _ in ledger),
    )


def cases_of(ledger: Sequence[Entry]) -> list[CaseResult]:
    """One for each of the user's own prompts, however often it was sent."""
    by_prompt: dict[str, list[Entry]] = defaultdict(list)
    for entry in ledger:
        if entry.exchange.check == OWN_CASE:
            by_prompt[entry.exchange.probe].append(entry)
    return [
        CaseResult(
            prompt=group[0].exchange.notes.get(AS_GIVEN, group[0].exchange.request.text),
            exchanges=[exchange.id for exchange, _ in group],
            unanswered=sum(not exchange.answered for exchange, _ in group),
            not_judged=Counter(outcome for _, outcome in group if outcome != JUDGED),
        )
        for group in by_prompt.values()
    ]
