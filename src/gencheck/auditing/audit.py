"""Judges output that was already saved, with no engine."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

from gencheck.auditing import batches, on_ray
from gencheck.auditing.batch_judge import Batch, BatchJudge, Judged, checks_for
from gencheck.auditing.earlier_runs import audit_run, tally_of_earlier_run
from gencheck.auditing.saved import SavedReplies
from gencheck.causes.search import Diagnosis
from gencheck.followup.steps import follow_up
from gencheck.judging.announced import Announced
from gencheck.judging.findings import fault_key
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import (
    Criteria,
    conclude,
    judge,
    list_findings,
    tally_of_causes,
)
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.judging.verdict import COVERAGE, Doubt
from gencheck.options import Options
from gencheck.readers.base import Fields
from gencheck.readers.sources import read_saved
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.request import Request
from gencheck.records.run import CANCELLED, Run

KEPT_REPLIES, KEPT_FOR_A_FINDING, KEPT_BYTES = 1000, 200, 16 * 2**20


def audit_files(paths: Sequence[str], given: Request, options: Options, listener: Listener, rerun: Rerun) -> Run:
    files = [(path, read_saved(path, Fields(options.reply_field, options.prompt_field))) for path in paths]
    run, replies, announced = options.new_run("audit"), SavedReplies(files, given), Announced(listener)
    engine = next((saved.engine for _, saved in files if saved.engine), run.engine)
    run.engine = engine.model_copy(update={"target": ", ".join(paths)})

    def what_else_the_files_hold() -> Tally:
        run.read_as, run.unreadable, run.interrupted = replies.read_as, replies.bad_lines, replies.broken_off
        earlier_runs = (saved.run for _, saved in files if saved.run)
        return sum((tally_of_earlier_run(earlier) for earlier in earlier_runs), Tally(replies.unreadable))

    audit = Audit(run, options, announced, rerun)
    try:
        if len(files) == 1 and (earlier := files[0][1].run) and earlier.command == "run":
            run.exchanges = earlier.exchanges
            return audit_run(earlier, options, announced, rerun)
        return audit.of(replies, what_else_the_files_hold)
    except KeyboardInterrupt:
        run.interrupted = f"{CANCELLED}."
        list_findings(run, tally := audit.tally + announced.tally)
        return conclude(run, tally, audit.criteria, [Doubt(COVERAGE, run.interrupted)])


def audit_exchanges(exchanges: Iterable[Exchange], options: Options, listener: Listener) -> Run:
    return Audit(options.new_run("audit"), options, listener, None).of(exchanges, Tally)


class Audit:
    def __init__(
        self, run: Run, options: Options, listener: Listener, rerun: Rerun | None, loader: ScorerLoader | None = None
    ) -> None:
        self.run, self.options, self.listener = run, options, listener
        self.loader = loader or ScorerLoader(options.for_scorer(), listener)
        self.criteria: Criteria = options.for_judging(rerun)
        self.tally = Tally()
        self._examples: Counter[object] = Counter()
        self._kept_bytes = 0

    def of(self, exchanges: Iterable[Exchange], once_read: Callable[[], Tally]) -> Run:
        started, run = time.monotonic(), self.run
        if self.options.ray:
            on_ray.require_ray()
        self.loader.start(run.engine)
        diagnosis = self._replay(exchanges) if self.loader.card else self._read_text(exchanges)
        tally = self.tally + tally_of_causes(diagnosis, self.loader.weights_judgements) + once_read()
        self.inputs = diagnosis.inputs.with_exchanges(run.exchanges)
        run.reference = self.inputs.scorer.description if self.inputs.scorer else None
        list_findings(run, tally)
        follow_up(run.findings, self.inputs, self.criteria.deadline(), self.listener)
        run.seconds = {"total": round(time.monotonic() - started, 1)}
        return conclude(run, tally, self.criteria)

    def _read_text(self, exchanges: Iterable[Exchange]) -> Diagnosis:
        inputs = self.loader.inputs((), self.run.engine)
        for batch in batches.in_their_order(exchanges):
            self._add(batch, judge(inputs.with_exchanges(batch), checks_for(batch), Listener()))
        return Diagnosis(inputs)

    def _replay(self, exchanges: Iterable[Exchange]) -> Diagnosis:
        """The first batch calibrates, and every batch is judged by that calibration, here or by a Ray worker."""
        here, places = BatchJudge(self.options, self.run.engine, self.loader, self.listener), dict[str, int]()

        def noting_places() -> Iterable[Exchange]:
            for exchange in exchanges:
                places.setdefault(exchange.id, len(places))
                yield exchange

        with batches.shuffled(noting_places()) as (count, shuffled), ExitStack() as stack:
            if self.options.ray and count > 1:
                stack.enter_context(on_ray.connected(self.options.ray))
            elif self.options.ray:
                self.listener.note(f"Up to {batches.REPLAYED_AT_ONCE} replies are one batch, so Ray is not needed.")
            numbered = (Batch(each, [places[e.id] for e in each], count) for each in shuffled)
            diagnosis, first = here.calibrate_on(next(numbered))
            calibration, images = diagnosis.inputs.calibration, None
            others: Iterable[Judged] = (here.judge(batch, calibration) for batch in numbered)
            if self.options.ray and count > 1:
                others = on_ray.judged(numbered, self.options, self.run.engine, calibration, self.listener)
            for done, judged in enumerate(chain([first], others), 1):
                self._add(judged.exchanges, judged.tally)
                images = images or judged.images
                self.listener.stage(f"Judged batch {done:,} of {count:,}")
        self.run.exchanges.sort(key=lambda exchange: places[exchange.id])
        return replace(diagnosis, inputs=replace(diagnosis.inputs, images=images))

    def _add(self, batch: list[Exchange], tally: Tally) -> None:
        """Beyond the first replies, the run keeps only examples of what was found."""
        self.tally += tally
        needed, wanted = {exchange.id for exchange in self.tally.troubled}, set[str]()
        for finding in tally.findings:
            kind = fault_key(finding), finding.severity, finding.blame
            needed |= set() if self._examples[kind] else {finding.example or ""}
            if (room := KEPT_FOR_A_FINDING - self._examples[kind]) > 0:
                wanted |= {finding.example or "", *finding.exchanges[:room]}
            self._examples[kind] += len(finding.exchanges)
        for exchange in batch:
            if exchange.id in wanted:
                has_room = self._kept_bytes < 2 * KEPT_BYTES
            else:
                has_room = self._kept_bytes < KEPT_BYTES and len(self.run.exchanges) < KEPT_REPLIES
            if has_room or exchange.id in needed:
                self.run.exchanges.append(exchange)
                self._kept_bytes += exchange.size
