"""With no reference: a greedy engine takes the token that its own logprobs put first, unless a setting interferes."""

from collections.abc import Iterator
from typing import NamedTuple

from gencheck.checks.base import finding
from gencheck.records.exchange import CONTROL, Exchange
from gencheck.records.finding import Finding, Spot
from gencheck.records.request import NEUTRAL, PENALTIES
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.observations import Observations, prompt_key
from gencheck.stats.thresholds import FEWEST_PASSED_OVER, NOISE_FLOOR, SHARE_OF_ONE_KIND

_SHOWN_CHARACTERS = 120


class _PassedOver(NamedTuple):
    exchange: Exchange
    before: str
    chosen: str
    first: str

    @property
    def is_a_repeat(self) -> bool:
        """A chat's template holds white space and punctuation of its own."""
        word = self.first.strip()
        return bool(self.first) and (word in self.before + self.exchange.request.text or not word.isalnum())


def _passed_over(exchange: Exchange) -> Iterator[_PassedOver]:
    before = ""
    for entry in exchange.reply.logprobs or ():
        is_known = entry.best and entry.logprob is not None and entry.text != entry.best[0][0]
        if is_known and entry.best[0][1] - (entry.logprob or 0) > NOISE_FLOOR:
            yield _PassedOver(exchange, before, entry.text, entry.best[0][0])
        before += entry.text


def findings(inputs: Observations) -> list[Finding]:
    without_logprobs = {exchange.id for exchange in inputs.greedy if not has_rivals(exchange)}
    closed = [control for control in inputs.of(CONTROL) if control.derived_from in without_logprobs]
    plain = [e for e in (*inputs.greedy, *closed) if has_rivals(e) and not (e.request.settings.penalised or e.is_own)]
    seen = [each for exchange in plain for each in _passed_over(exchange)]
    ends = {"", *(inputs.card.end_tokens.values() if inputs.card else ())}
    kinds = {
        "eos-suppressed": [each for each in seen if each.first in ends],
        "repetition-penalty": [each for each in seen if each.is_a_repeat and each.first not in ends],
        "temperature": seen,
    }
    for name, own in kinds.items():
        prompts = {prompt_key(each.exchange) for each in own}
        if len(prompts) >= FEWEST_PASSED_OVER and len(own) >= SHARE_OF_ONE_KIND * len(seen):
            return [_finding(inputs, name, own, len(plain))]
    return []


def _finding(inputs: Observations, name: str, seen: list[_PassedOver], replies: int) -> Finding:
    exchanges, first = list({each.exchange.id: each.exchange for each in seen}.values()), seen[0]
    before = first.before[-_SHOWN_CHARACTERS:]
    spot = Spot(exchange=first.exchange.id, before=before, marked=first.chosen, expected=first.first or "the end")
    fact = f"At temperature 0 the engine passed over the first token of its own logprobs {len(seen)} times"
    if name == "repetition-penalty":
        summary = f"{fact}, mostly where that was a repeat. So it applies a penalty that was not asked for."
        made = finding(name, summary, exchanges, severity="warning", blame="settings")
        defaults = inputs.engine.defaults
        if reported := [each for each in PENALTIES if defaults.get(each, NEUTRAL[each]) != NEUTRAL[each]]:
            made.params["parameter"] = reported[0]
        else:
            made.evidence.notes.append("It may be a repetition, presence or frequency penalty; --model tells which.")
    elif name == "eos-suppressed":
        made = finding(name, f"{fact}, where that was the end token.", exchanges, token="the end token")
    else:  # A bias on some tokens, or logprobs of another position, would look the same.
        made = finding(name, f"{fact}, as if it sampled.", exchanges, blame="unknown", asked=0)
    made.evidence.spot, made.evidence.seen, made.evidence.out_of = spot, len(exchanges), replies
    return made
