"""The one place where a verdict is made: from the findings, the ledger, and what the checks left in doubt."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from gencheck.checks import errors
from gencheck.records.coverage import EXCUSED, MAIN_GROUPS, OWN_PROMPTS, Count, Coverage, without_status
from gencheck.records.finding import Finding
from gencheck.records.run import Verdict
from gencheck.stats.thresholds import LEAST_JUDGED, LEAST_JUDGED_IN_A_GROUP

COVERAGE = "coverage"
"""The ledger's row in the table of checks."""

Remedy = Literal[
    "again",
    "audit",
    "model",
    "more tokens",
    "weights",
    "prompt",
    "live",
    "images",
    "other checks",
    "greedy",
    "precision",
]


class Doubt(NamedTuple):
    """Something that keeps a run from passing, though it is no proof of a fault."""

    check: str
    reason: str
    remedy: Remedy = "again"
    """The kind of command that would settle it."""


# For the ledger's commonest reason: what to do first, and the command to run then.
_STEPS: dict[str, tuple[str, Remedy]] = {
    **dict.fromkeys(("error", "refused", "invalid-utf8", "no-reply"), ("The engine's log should say why.", "live")),
    **dict.fromkeys(("redacted", "not-kept"), ("The run file lacks the others.", "live")),
    **dict.fromkeys(("ids-only", "reasoning-only"), ("", "model")),
    "unreadable": ("Correct or remove the bad lines.", "again"),
    "no-prompt": ("Give the prompt, or leave --model out to check the text alone.", "prompt"),
    "reasoning-withheld": ("Turn the engine's reasoning parser off.", "model"),
    "tool-call": ("Send it at temperature 0, so that its raw text can be asked for.", "again"),
    "unknown-fields": ("Leave out the fields that the note on that request names.", "again"),
    "unknown-ids": ("Check that --model is the model that wrote them.", "again"),
    "no-pillow": ("Run pip install 'gencheck[images]'.", "again"),
    "image-url": ("Add --fetch-images if you trust those URLs.", "again"),
    "behind": ("Give the watch more cores, or see why its judging stopped.", "again"),
    "pending": ("Give audit the replies once they are written.", "again"),
    "other-route": ("Send that traffic to OpenAI's routes.", "again"),
    "replay-failed": ("Check the reference.", "again"),
    "collected": ("", "audit"),
}


def decide(
    findings: Sequence[Finding], coverage: Coverage, doubts: Sequence[Doubt] = (), *, strict: bool = False
) -> tuple[Verdict, list[Doubt]]:
    """Also gives every doubt, the ledger's among them, with the one to settle first at the front."""
    first = [doubt for doubt in doubts if doubt.check == COVERAGE]
    doubts = [*first, *_gaps(coverage), *(doubt for doubt in doubts if doubt not in first)]
    if any(finding.fails(strict=strict) for finding in findings):
        return "fail", doubts
    return "inconclusive" if doubts else "pass", doubts


def _gaps(coverage: Coverage) -> Iterator[Doubt]:
    if not coverage.judged:
        yield _gap("Nothing could be judged.", coverage)
    elif coverage.judged < LEAST_JUDGED * coverage.due:
        share = 100 * coverage.judged // coverage.due or "under 1"
        yield _gap(f"Only {share}% could be judged, and a pass needs {LEAST_JUDGED:.0%}.", coverage)
    if count := coverage.cases_not_judged:
        yield _gap(f"{count:,} of your own prompts could not be judged.", coverage.groups.get(OWN_PROMPTS, coverage))
    for group, part in coverage.groups.items():
        if group == errors.NAME and part.judged < part.due:
            yield _gap("After one request failed, the engine answered no other.", part)
        elif group not in MAIN_GROUPS and not part.judged and (skipped := part.count("skipped")):
            if skipped < LEAST_JUDGED_IN_A_GROUP * (sent := skipped + part.due):
                yield _gap(f"Only {skipped:,} of {sent:,} requests of the {group} check were answered.", part)
        elif part.judged < LEAST_JUDGED_IN_A_GROUP * part.due:
            what = group if group in MAIN_GROUPS else f"requests of the {group} check"
            yield _gap(f"Only {part.judged:,} of {part.due:,} {what} could be judged.", part)
    if errors.is_unreliable(coverage):
        yield Doubt(COVERAGE, f"{coverage.retried:,} requests were answered only on a retry. See the engine's log.")


def _gap(what: str, count: Count) -> Doubt:
    commonest = next((reason for reason in count.not_judged if reason not in EXCUSED), "error")
    step, remedy = _STEPS.get(without_status(commonest), ("Leave those requests out.", "again"))
    return Doubt(COVERAGE, f"{what} {step}".strip(), remedy)
