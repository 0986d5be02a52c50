"""Judges output that was already saved, with no engine."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from gencheck.auditing import batches
from gencheck.auditing.earlier_runs import audit_run, tally_of_earlier_run
from gencheck.auditing.infer_settings import infer_settings
from gencheck.auditing.saved import SavedReplies
from gencheck.causes.search import Diagnosis
from gencheck.checks import own_requests
from gencheck.checks.base import Check
from gencheck.checks.table import CHECKS
from gencheck.followup.steps import follow_up
from gencheck.judging.findings import fault_key
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import (
    Criteria,
    calibrate,
    conclude,
    judge,
    list_findings,
    tally_of_causes,
    with_images_calibrated,
)
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.options import Options
from gencheck.readers.base import Fields
from gencheck.readers.image_urls import with_images_fetched
from gencheck.readers.sources import read_saved
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request
from gencheck.records.run import Run
from gencheck.stats.budget import Budget

KEPT_REPLIES, KEPT_FOR_A_FINDING = 1000, 200
_CHECKS = [check for check in CHECKS if check.name in ("agreement", "stopping", "text", "sampler")]


def _checks_for(batch: list[Exchange]) -> list[Check]:
    return [*_CHECKS, own_requests.CHECK] if any(map(own_requests.applies_to, batch)) else _CHECKS


def audit_files(paths: Sequence[str], given: Request, options: Options, listener: Listener, rerun: Rerun) -> Run:
    files = [(path, read_saved(path, Fields(options.reply_field, options.prompt_field))) for path in paths]
    if len(files) == 1 and (earlier := files[0][1].run) and earlier.command == "run":
        return audit_run(earlier, options, listener, rerun)
    run, replies = options.new_run("audit"), SavedReplies(files, given)
    run.engine = next((saved.engine for _, saved in files if saved.engine), run.engine)
    run.engine.target = ", ".join(paths)

    def what_else_the_files_hold() -> Tally:
        run.read_as, run.unreadable, run.interrupted = replies.read_as, replies.bad_lines, replies.broken_off
        earlier_runs = (saved.run for _, saved in files if saved.run)
        return sum((tally_of_earlier_run(earlier) for earlier in earlier_runs), Tally(replies.unreadable))

    return _Audit(run, options, listener, rerun).of(replies, what_else_the_files_hold)


def audit_exchanges(exchanges: Iterable[Exchange], options: Options, listener: Listener) -> Run:
    return _Audit(options.new_run("audit"), options, listener, None).of(exchanges, Tally)


class _Audit:
    def __init__(self, run: Run, options: Options, listener: Listener, rerun: Rerun | None) -> None:
        self.run, self.listener, self.raw = run, listener, options.raw
        self.loader = ScorerLoader(options.for_scorer(), listener)
        self.criteria: Criteria = options.for_judging(rerun)
        self.tally, self._fetches_images = Tally(), options.fetch_images
        self._examples: Counter[object] = Counter()

    def of(self, exchanges: Iterable[Exchange], once_read: Callable[[], Tally]) -> Run:
        started, run = time.monotonic(), self.run
        self.loader.start(run.engine)
        if self._fetches_images and self.loader.card:
            exchanges = (e.model_copy(update={"request": with_images_fetched(e.request)}) for e in exchanges)
        diagnosis = self._replay(exchanges) if self.loader.card else self._read_text(exchanges)
        tally = self.tally + tally_of_causes(diagnosis, self.loader.weights_judgements) + once_read()
        inputs = diagnosis.inputs.with_exchanges(run.exchanges)
        run.reference = inputs.scorer.description if inputs.scorer else None
        list_findings(run, tally)
        follow_up(run.findings, inputs, self.criteria.deadline(), self.listener)
        run.seconds = {"total": round(time.monotonic() - started, 1)}
        return conclude(run, tally, self.criteria)

    def _read_text(self, exchanges: Iterable[Exchange]) -> Diagnosis:
        inputs = self.loader.inputs((), self.run.engine)
        for batch in batches.in_their_order(exchanges):
            self._add(batch, judge(inputs.with_exchanges(batch), _checks_for(batch), Listener()))
        return Diagnosis(inputs)

    def _replay(self, exchanges: Iterable[Exchange]) -> Diagnosis:
        """The first batch calibrates, and every batch is judged by that calibration."""
        diagnosis, places = None, dict[str, int]()

        def noting_places() -> Iterable[Exchange]:
            for exchange in exchanges:
                places.setdefault(exchange.id, len(places))
                yield exchange

        with batches.shuffled(noting_places()) as (count, shuffled):
            for batch in shuffled:
                inputs = self.loader.inputs(batch, self.run.engine)
                inputs.reference.forget()
                infer_settings(batch, inputs.reference, raw=self.raw)
                diagnosis = diagnosis or calibrate(inputs, self.criteria, self.listener)
                inputs = replace(diagnosis.inputs, exchanges=tuple(batch), budget=Budget(count))
                in_order = inputs.with_exchanges(sorted(batch, key=lambda exchange: places[exchange.id]))
                inputs = replace(inputs, images=with_images_calibrated(in_order, self.criteria, self.listener).images)
                diagnosis = replace(
                    diagnosis, inputs=replace(diagnosis.inputs, images=diagnosis.inputs.images or inputs.images)
                )
                self._add(batch, judge(inputs, _checks_for(batch), self.listener))
        self.run.exchanges.sort(key=lambda exchange: places[exchange.id])
        assert diagnosis, "files without a reply are refused as they are read"
        return diagnosis

    def _add(self, batch: list[Exchange], tally: Tally) -> None:
        """Beyond the first replies, the run keeps only examples of what was found."""
        self.tally += tally
        wanted = {exchange.id for exchange in self.tally.troubled}
        for finding in tally.findings:
            kind = fault_key(finding), finding.severity, finding.blame
            if (room := KEPT_FOR_A_FINDING - self._examples[kind]) > 0:
                wanted |= {finding.example or "", *finding.exchanges[:room]}
            self._examples[kind] += len(finding.exchanges)
        room = KEPT_REPLIES - len(self.run.exchanges)
        self.run.exchanges += [
            exchange for place, exchange in enumerate(batch) if place < room or exchange.id in wanted
        ]
