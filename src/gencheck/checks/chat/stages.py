"""Judges the replies to one check's probes, stage by stage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from gencheck.checks.base import Judgement
from gencheck.checks.chat.asking import RAW_TEXT
from gencheck.checks.chat.findings import about_parsing, grouped
from gencheck.checks.chat.forced import forced_problems, was_forced
from gencheck.checks.chat.reasoning import marks_of
from gencheck.checks.chat.streams import stream_problems
from gencheck.records.coverage import JUDGED
from gencheck.records.exchange import TRANSIENT_STATUSES, Exchange
from gencheck.records.finding import Finding
from gencheck.records.skips import Skip
from gencheck.scorers.observations import Observations


@dataclass(frozen=True)
class Asked:
    inputs: Observations
    check: str

    @cached_property
    def exchanges(self) -> list[Exchange]:
        own = [e for e in self.inputs.exchanges if e.check == self.check and e.probe != RAW_TEXT and not e.is_redacted]
        if not own:
            raise Skip("its requests were not sent")
        return own

    @cached_property
    def natural(self) -> list[Exchange]:
        """What the model wrote of itself."""
        return [exchange for exchange in self.exchanges if exchange.answered and not exchange.request.forced]

    @cached_property
    def whole(self) -> list[Exchange]:
        """The first reply to each probe that lets the model write."""
        return [e for e in self.natural if e.token_limit != 1 and not e.notes.keys() & {"whole", "after_stream"}]

    @cached_property
    def forced(self) -> list[Exchange]:
        card, marks = self.inputs.card, marks_of(self.inputs)
        forced = [e for e in self.exchanges if was_forced(e, card, marks) and _is_about_the_text(e)]
        # A build that does not stream a prefill sends nothing at all.
        return [e for e in forced if not e.request.settings.stream or e.reply.message.in_words or not _is_silent(e)]

    def named(self, probe: str) -> Exchange | None:
        return next((exchange for exchange in reversed(self.whole) if exchange.probe == probe), None)

    def parser_problems(self, topic: str) -> Iterator[Finding]:
        """Those that tools and reasoning share. `topic` is the id for a failure."""
        yield from forced_problems(self.inputs, self.forced)
        yield from stream_problems(self.inputs, self.exchanges)
        for exchange in self.exchanges:
            if (
                not exchange.answered
                and _is_about_the_text(exchange)
                and exchange not in self.forced
                and exchange.token_limit != 1
            ):
                summary = (
                    "The engine fails on a request with tools or reasoning, as when its parser rejects the output."
                )
                yield about_parsing(
                    self.inputs, exchange, topic, summary, "failed", severity="warning", blame="unknown"
                )

    def judgement(self, notes: Iterable[str], findings: Iterable[Finding], *, is_made: bool = True) -> Judgement:
        listed = grouped(findings, self.exchanges)
        explained = {name for made in listed for name in made.exchanges}
        failed = [e for e in self.inputs.exchanges if e.check == self.check and not e.answered]
        outcomes = {e.id: "unsupported" for e in failed if e.reply.error_status not in (401, 403, *TRANSIENT_STATUSES)}
        outcomes |= {
            e.id: "unsupported" for e in self.exchanges if e.request.forced and e.answered and e not in self.forced
        }
        outcomes |= {e.id: JUDGED for e in self.exchanges if e.id in explained and not e.reply.refused}
        is_made = is_made or any(made.severity == "error" for made in listed)
        note = "; ".join(filter(None, notes))
        return Judgement(note, listed, outcome="made" if is_made else "skipped", outcomes=outcomes)


def _is_about_the_text(exchange: Exchange) -> bool:
    reply = exchange.reply
    return exchange.answered or not (
        reply.refused or reply.failed_on_invalid_utf8 or reply.error_status in TRANSIENT_STATUSES
    )


def _is_silent(exchange: Exchange) -> bool:
    return exchange.answered and exchange.reply.raw_text is not None and exchange.reply.finish_reason != "tool_calls"
