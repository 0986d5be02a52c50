"""What the files of earlier releases lack or say otherwise. No other module knows of them."""

import re
from collections import Counter

from gencheck.records.coverage import JUDGED, SAVED_REPLIES, Coverage, group_of, reason_of_error
from gencheck.records.exchange import FIX
from gencheck.records.run import Run


def upgraded(run: Run) -> Run:
    if run.against:
        upgraded(run.against)
    if "coverage" not in run.model_fields_set:
        run.coverage = _coverage_from_its_exchanges(run)
        _note_what_the_fixes_repeat(run)
        for trial in run.trials:
            trial.note = trial.note.removeprefix(f"{trial.label}: ")
        for case in run.cases:
            case.not_judged = {"error": case.unanswered} if case.unanswered else {}
    return run


def _coverage_from_its_exchanges(run: Run) -> Coverage:
    """The file shows which requests were answered and which lines were unreadable, but not which were replayed."""
    counts = Counter((group_of(e), JUDGED if e.answered else reason_of_error(e.reply)) for e in run.exchanges)
    counts[SAVED_REPLIES, JUDGED] += max(0, run.replies - len(run.exchanges))
    more = re.fullmatch(r"and ([\d,]+) more", run.unreadable[-1]) if run.unreadable else None
    counts[SAVED_REPLIES, "unreadable"] += len(run.unreadable) + (int(more[1].replace(",", "")) - 1 if more else 0)
    return Coverage.of_counts(counts)


def _note_what_the_fixes_repeat(run: Run) -> None:
    """Any of them may repeat one of the user's own requests, which --redact has to know."""
    own = next((exchange.id for exchange in run.exchanges if exchange.is_own), None)
    for exchange in run.exchanges:
        if exchange.check == FIX:
            exchange.derived_from = exchange.derived_from or own
