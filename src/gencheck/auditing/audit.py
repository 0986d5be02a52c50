"""Judges output that was already saved, with no engine."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

from gencheck.auditing import batches, on_ray
from gencheck.auditing.batch_judge import Batch, BatchJudge, Judged, checks_for
from gencheck.auditing.earlier_runs import audit_run, tally_of_earlier_run
from gencheck.auditing.saved import SavedReplies
from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks.base import Judgement
from gencheck.examination import Source, examine
from gencheck.judging.announced import Announced
from gencheck.judging.findings import fault_key
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import (
    conclude,
    judge,
    list_findings,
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
from gencheck.scorers.observations import Observations

KEPT_REPLIES, KEPT_FOR_A_FINDING, KEPT_BYTES = 1000, 200, 16 * 2**20


def audit_files(paths: Sequence[str], given: Request, options: Options, listener: Listener, rerun: Rerun) -> Run:
    chosen = Fields(options.reply_field, options.prompt_field, options.logprobs_field)
    files = [(path, read_saved(path, chosen)) for path in paths]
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


class Audit(Source):
    """The first batch calibrates, and every batch is judged by that calibration, here or by a Ray worker."""

    def __init__(
        self, run: Run, options: Options, listener: Listener, rerun: Rerun | None, loader: ScorerLoader | None = None
    ) -> None:
        super().__init__(run, (), options.for_judging(rerun), listener)
        self.options, self.loader = options, loader or ScorerLoader(options.for_scorer(), listener)
        self.tally = Tally()
        self._examples: Counter[object] = Counter()
        self._kept_bytes = 0
        self._places: dict[str, int] = {}

    def of(self, exchanges: Iterable[Exchange], once_read: Callable[[], Tally]) -> Run:
        started, self._exchanges, self._once_read = time.monotonic(), exchanges, once_read
        if self.options.ray:
            on_ray.require_ray()
        self.loader.start(self.run.engine)
        self._here = BatchJudge(self.options, self.run.engine, self.loader, self.criteria, self.listener)
        with ExitStack() as self._open:
            run = examine(self)
        run.seconds = {"total": round(time.monotonic() - started, 1)}
        return run

    def inputs(self) -> Observations:
        if not self.loader.card:
            return self.loader.inputs((), self.run.engine)

        def noting_places() -> Iterable[Exchange]:
            for exchange in self._exchanges:
                self._places.setdefault(exchange.id, len(self._places))
                yield exchange

        count, shuffled = self._open.enter_context(batches.shuffled(noting_places()))
        if self.options.ray and count > 1:
            self._open.enter_context(on_ray.connected(self.options.ray))
        elif self.options.ray:
            self.listener.note(f"Up to {batches.REPLAYED_AT_ONCE} replies are one batch, so Ray is not needed.")
        self._batches = (Batch(each, [self._places[e.id] for e in each], count) for each in shuffled)
        self._first = next(self._batches)
        return self._here.inputs(self._first)

    @property
    def weights(self) -> Mapping[str, Judgement]:
        return self.loader.weights_judgements

    def judged(self, diagnosis: Diagnosis, of_causes: Tally) -> tuple[Observations, Tally]:
        inputs = self._replay(diagnosis.inputs) if self.loader.card else self._read_text(diagnosis.inputs)
        self.kept = inputs.with_exchanges(self.run.exchanges)
        return self.kept, self.tally + of_causes + self._once_read()

    def _read_text(self, inputs: Observations) -> Observations:
        for batch in batches.in_their_order(self._exchanges):
            self._add(batch, judge(inputs.with_exchanges(batch), checks_for(batch), Listener()))
            self.listener.stage(f"Judged up to reply {self.tally.coverage.asked:,}")
        return inputs

    def _replay(self, inputs: Observations) -> Observations:
        calibration, count, images = inputs.calibration, self._first.out_of, None
        others: Iterable[Judged] = (self._here.judge(batch, calibration) for batch in self._batches)
        if self.options.ray and count > 1:
            others = on_ray.judged(self._batches, self.options, self.run.engine, calibration, self.listener)
        for done, judged in enumerate(chain([self._here.judged(self._first, inputs)], others), 1):
            self._add(judged.exchanges, judged.tally)
            images = images or judged.images
            self.listener.stage(f"Judged batch {done:,} of {count:,}")
        self.run.exchanges.sort(key=lambda exchange: self._places[exchange.id])
        return replace(inputs, images=images)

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
