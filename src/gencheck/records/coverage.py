"""The ledger: how many requests or saved lines were judged, and why the others were not."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Self

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.exchange import OWN_CASE, PENDING, Exchange, Reply

JUDGED = "judged"
CHATS, RAW_PROMPTS, RESUMED, OWN_PROMPTS = "chats", "raw prompts", "resumed prompts", "own prompts"
SAVED_REPLIES = "saved replies"
MAIN_GROUPS = (CHATS, RAW_PROMPTS, RESUMED, OWN_PROMPTS, SAVED_REPLIES)

# Each completes "3 …". `error` and `refused` may end in an HTTP status, as in `error-500`.
REASONS = {
    "error": "failed",
    "refused": "refused",
    "invalid-utf8": "failed on invalid UTF-8 from the model",
    "no-reply": "got no reply",
    "unreadable": "could not be read",
    "no-prompt": "had no prompt",
    "ids-only": "had token ids but no text",
    "tool-call": "held a tool call that cannot be replayed",
    "tools": "came with tools that the file lacks",
    "refusal": "held a refusal",
    "image": "came with audio, a file, or an image that cannot be replayed",
    "image-url": "came with an image URL that was not or could not be fetched",
    "no-pillow": "came with an image, and Pillow is not installed",
    "bad-image": "came with an image that is damaged or over the size limit",
    "reasoning-only": "had reasoning but no answer",
    "reasoning-withheld": "had reasoning that cannot be replayed",
    "constrained": "set a schema, tool_choice, logit_bias, ignore_eos or min_tokens",
    "unknown-fields": "had a field that gencheck cannot replay",
    "chat-template": "could not be put in the model's chat template",
    "unknown-ids": "had token ids outside the model's vocabulary",
    "too-long": "too long for the reference",
    "key": "held an API key, and so was not replayed",
    "redacted": "redacted",
    "not-kept": "not kept in the run file",
    "collected": "only collected",
    "did-not-start": "did not start",
    "inconclusive": "started but could not be judged",
    "behind": "came while judging was behind or had stopped",
    "replay-failed": "could not be replayed, since the reference failed",
    "abandoned": "cut short by the client or by the watch, and checked up to there",
    "other-route": "came on a route that gencheck does not know, so that at most their text was checked",
    "pending": "still to be written",
    "suffix": "filled in before a suffix, which cannot be replayed",
    "not-sampled": "had only the text checks, since a sample is replayed",
    "other-model": "had only the text checks, being another model's",
    "unsupported": "used a setting or prompt length that the engine does not support",
    "skipped": "belonged to a skipped check",
}
# These were not meant to be judged, or the table of checks accounts for them. They count neither way.
EXCUSED = ("unsupported", "skipped", "abandoned", "not-sampled", "other-model")


class Count(Record):
    asked: int = 0
    judged: int = 0
    not_judged: dict[str, int] = Field(default_factory=dict)
    """From reason to count. With `judged`, they add up to `asked`."""

    @classmethod
    def of_outcomes(cls, outcomes: Counter[str]) -> Self:
        reasons = sorted(outcomes.items(), key=lambda pair: (-pair[1], pair[0]))
        not_judged = {reason: count for reason, count in reasons if reason != JUDGED and count}
        return cls(asked=outcomes.total(), judged=outcomes[JUDGED], not_judged=not_judged)

    @property
    def outcomes(self) -> Counter[str]:
        return Counter({JUDGED: self.judged, **self.not_judged})

    @property
    def due(self) -> int:
        """How many should have been judged."""
        return self.asked - self.count(*EXCUSED)

    def count(self, *reasons: str) -> int:
        return sum(count for reason, count in self.not_judged.items() if without_status(reason) in reasons)

    def in_words(self, what: str = "") -> str:
        parts = [f"{self.judged:,} of {self.asked:,} {what}".strip()]
        for reason, count in self.not_judged.items():
            name, status = _split(reason)
            parts.append(f"{count:,} {REASONS.get(name, name)}" + (f" with HTTP {status}" if status else ""))
        return "; ".join(parts)


class Coverage(Count):
    groups: dict[str, Count] = Field(default_factory=dict)
    """The same for chats, raw prompts, the user's own prompts, and each further check."""
    cases_not_judged: int = 0
    """The user's own prompts of which no reply was judged."""
    retried: int = 0
    """Answered only after a server error or a reset."""

    @classmethod
    def of(cls, entries: Iterable[tuple[str, str]], *, cases_not_judged: int = 0, retried: int = 0) -> "Coverage":
        """Each entry is a group, and JUDGED or a reason."""
        return cls.of_counts(Counter(entries), cases_not_judged=cases_not_judged, retried=retried)

    @classmethod
    def of_counts(cls, counts: Counter[tuple[str, str]], *, cases_not_judged: int = 0, retried: int = 0) -> "Coverage":
        groups: dict[str, Counter[str]] = defaultdict(Counter)
        for (group, outcome), count in (+counts).items():
            groups[group][outcome] = count
        coverage = cls.of_outcomes(sum(groups.values(), Counter()))
        coverage.groups = {group: Count.of_outcomes(groups[group]) for group in sorted(groups)}
        coverage.cases_not_judged, coverage.retried = cases_not_judged, retried
        return coverage

    def __add__(self, other: "Coverage") -> "Coverage":
        counts: Counter[tuple[str, str]] = Counter()
        for group, count in (*self.groups.items(), *other.groups.items()):
            counts.update({(group, outcome): number for outcome, number in count.outcomes.items()})
        cases, retried = self.cases_not_judged + other.cases_not_judged, self.retried + other.retried
        return Coverage.of_counts(counts, cases_not_judged=cases, retried=retried)


def _split(reason: str) -> tuple[str, str]:
    name, _, status = reason.rpartition("-")
    return (name, status) if status.isdecimal() else (reason, "")


def without_status(reason: str) -> str:
    return _split(reason)[0]


def group_of(exchange: Exchange) -> str:
    if exchange.check == "agreement":
        return RESUMED if exchange.is_resumed else CHATS if exchange.request.messages else RAW_PROMPTS
    return {OWN_CASE: OWN_PROMPTS, "": SAVED_REPLIES}.get(exchange.check, exchange.check)


def reason_of_error(reply: Reply) -> str:
    if reply.failed_on_invalid_utf8:
        return "invalid-utf8"
    if reply.finish_reason in PENDING:
        return "pending"
    status = reply.error_status
    return ("refused" if reply.refused else "error") + (f"-{status}" if status and status >= 400 else "")
