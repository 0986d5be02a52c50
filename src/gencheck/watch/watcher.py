"""Gives every reply the text checks and a sample the replay, and turns suspicions into alarms."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy

from gencheck.auditing.batch_judge import checks_for
from gencheck.judging import ledger
from gencheck.judging.findings import fault_key
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import judge
from gencheck.readers.image_urls import with_images_fetched
from gencheck.records.background import in_background
from gencheck.records.coverage import JUDGED
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.exchange import TRANSIENT_STATUSES, Exchange
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.scorers.judge_input import JudgeInput
from gencheck.watch import investigation
from gencheck.watch.alarms import announce
from gencheck.watch.metrics import Counts
from gencheck.watch.replays import Replays, Sample
from gencheck.watch.settings import Watch
from gencheck.watch.signals import ERRORS, REPLAY, SIGNALS, SUSPECT, TEXT, Signal, Suspicion
from gencheck.watch.traffic import ALL, MODEL, NotSeen, Scored, Seen, Slice

_CHECKED_AT_ONCE, _REPLAYED_AT_ONCE = 64, 8
_POLL_SECONDS, _SECONDS_FOR_MORE_EVIDENCE = 0.1, 30
_REPLIES_FOR_A_CAUSE, _REPLIES_OF_THE_LAST_AUDIT = 28, 64
_TOKENS_FOR_A_PASS, _EVIDENCE_AGAINST_A_PASS = 200, 0.4
_MOST_KEPT_ALARMS, _MOST_BAD_LINES = 8, 5
# In sampled text, the noise of a quantised KV cache looks like any of these.
_LIKE_NOISE = ("unexplained", "temperature", "top-k", "top-p", "min-p")


def slice_in_words(name: Slice) -> str:
    return "all traffic" if name == ALL else f"{name[0].replace('_', ' ')} {name[1]}"


class Watcher:
    """The thread that calls `consume` makes the text checks. Another replays, and looks for causes."""

    def __init__(self, watch: Watch, listener: Listener, on_counts: Callable[[Counts], None] = lambda _: None) -> None:
        self.watch, self.listener, self._on_counts = watch, listener, on_counts
        self.run = watch.options.new_run(investigation.COMMAND)
        self.loader = ScorerLoader(watch.options.for_scorer(watch.source if watch.is_relay else None), listener)
        self._engine = investigation.engine_of(watch)
        self.loader.start(self.engine, is_engine_here=watch.is_relay)
        self.replays = Replays(self.loader, watch.options.precision, raw=watch.options.raw or watch.is_relay)
        self.signals, self.sample, self._counts = {name: Signal(name) for name in SIGNALS}, Sample(), Counts()
        self._lock, self._has_ended, self._is_stopped = threading.RLock(), threading.Event(), threading.Event()
        self._alarms: list[Run] = []
        self._faults: dict[tuple[str, Slice], set[object]] = {}
        self._warnings: dict[object, Finding] = {}
        self._doubts: dict[str, None] = {}

    @property
    def engine(self) -> EngineInfo:
        return self._engine or EngineInfo(target=self.watch.source)

    def counts(self) -> Counts:
        with self._lock:
            self._counts.evidence = {name: signal.evidence for name, signal in self.signals.items()}
            self._counts.raised = [(name, where) for name, signal in self.signals.items() for where in signal.raised]
            self._counts.replayed_tokens = self.replays.tokens
            return deepcopy(self._counts)

    def consume(self, traffic: Iterator[Seen | NotSeen], *, waits_at_the_end: bool = True) -> Run:
        """Until the traffic ends or Ctrl-C is pressed."""
        started, waiting = time.monotonic(), queue.Queue[Seen | NotSeen](4 * _CHECKED_AT_ONCE)
        reading, working = in_background(lambda: any(map(waiting.put, traffic))), in_background(self._work)
        try:
            while not (reading.done() and waiting.empty()) and not working.done():
                self._check(_taken(waiting))
                self._on_counts(self.counts())
            if not working.done():
                reading.result()
                self._has_ended.set()
            if waits_at_the_end or working.done():
                working.result()
                self._audit_the_latest()
        except KeyboardInterrupt:
            pass
        self._is_stopped.set()
        self.run.seconds = {"total": round(time.monotonic() - started, 1)}
        return self._summary()

    def _check(self, items: Sequence[Seen | NotSeen]) -> None:
        traffic = [self._numbered(item) for item in items if isinstance(item, Seen)]
        exchanges, card = [seen.exchange for seen in traffic], self.loader.card
        inputs = JudgeInput(tuple(exchanges), self.engine, end_tokens=card.end_tokens if card else {})
        findings = judge(inputs, checks_for(exchanges), Listener()).findings if exchanges else []
        flagged = {name: found.id for found in findings if found.severity == "error" for name in found.exchanges}
        with self._lock:
            for item in (item for item in items if isinstance(item, NotSeen)):
                self._counts.replies += 1
                self._counts.outcomes[item.reason] += 1
                if item.problem and len(self.run.unreadable) < _MOST_BAD_LINES:
                    self.run.unreadable.append(item.problem)
                    self.listener.note(item.problem)
            self._counts.flagged.update(flagged.values())
            for seen, (exchange, outcome) in zip(traffic, ledger.entries(exchanges, None), strict=True):
                if not exchange.reply.refused and exchange.reply.error_status not in TRANSIENT_STATUSES:
                    self._add(ERRORS, Scored(seen, _has_failed(exchange)))
                if exchange.answered:
                    self._add(TEXT, Scored(seen, exchange.id in flagged))
                if not card or not exchange.answered:
                    self._counts.outcomes[outcome] += 1
                elif self.watch.options.served_name not in (
                    None,
                    seen.labels.get(MODEL, self.watch.options.served_name),
                ):
                    self._counts.outcomes["other-model"] += 1
                elif not self.sample.offer(seen):
                    self._counts.outcomes["not-sampled"] += 1

    def _numbered(self, seen: Seen) -> Seen:
        self._counts.replies += 1
        seen.number, seen.exchange.id = self._counts.replies, f"reply-{self._counts.replies}"
        request, usual = seen.exchange.request, self.engine.defaults.get("temperature")
        given = ({} if usual is None else {"temperature": usual}) | self.watch.given.given()
        if lacking := {name: value for name, value in given.items() if getattr(request.settings, name) is None}:
            seen.exchange.request = request.but(**lacking, original=request.original)
        return seen

    def _add(self, name: str, scored: Scored) -> None:
        with self._lock:
            had_none = not (signal := self.signals[name]).suspicion
            for where in signal.add(*scored):
                self._faults.pop((name, where), None)
                self.listener.note(
                    f"The {name} alarm on {slice_in_words(where)} is over, at reply {scored.seen.number:,}."
                )
            if had_none and (suspicion := signal.suspicion):
                self.listener.note(
                    f"{_looked_wrong(suspicion)}. Looking for the cause, at reply {scored.seen.number:,}."
                )

    def _work(self) -> None:
        self.loader.scorer()  # A model that cannot be loaded is an error now, and not at the first reply.
        while not self._is_stopped.is_set():
            is_last = self._has_ended.is_set()
            with self._lock:
                taken = self.sample.take()
            for start in range(0, len(taken), _REPLAYED_AT_ONCE):
                self._replay(taken[start : start + _REPLAYED_AT_ONCE])
                self._look_into_suspicions(is_last=False)
            self._look_into_suspicions(is_last=is_last)
            if is_last:
                return
            if not taken:
                self._has_ended.wait(_POLL_SECONDS)

    def _replay(self, traffic: list[Seen]) -> None:
        self._engine = self._engine or investigation.engine_of(self.watch)
        for seen in traffic if self.watch.options.fetch_images else ():
            seen.exchange.request = with_images_fetched(seen.exchange.request)
        try:
            scores, outcomes = self.replays.of(traffic, self.engine)
        except Exception as error:  # One reply, or a reference that is down for a while, must not end the watch.
            scores, outcomes = [], ["replay-failed"] * len(traffic)
            if self._counts.is_judging:
                self.listener.note(f"A replay failed ({_without_users_text(error)}); the watch goes on.")
        with self._lock:
            self._counts.is_judging = "replay-failed" not in outcomes
            self._counts.outcomes.update(outcomes)
            for scored in scores:
                self._add(REPLAY, scored)

    def _look_into_suspicions(self, *, is_last: bool) -> None:
        for signal in self.signals.values():
            if not (suspicion := signal.suspicion) or self._is_stopped.is_set():
                continue
            is_final = is_last or len(suspicion.evidence) >= _REPLIES_FOR_A_CAUSE or signal.name != REPLAY
            is_final |= time.monotonic() > suspicion.last_added + _SECONDS_FOR_MORE_EVIDENCE
            if suspicion.tried_on and not is_final:
                continue
            try:
                self._look_into(signal, suspicion, is_final=is_final)
            except Exception as error:
                self._doubt(
                    f"{_looked_wrong(suspicion)}, and the search for the cause failed ({_without_users_text(error)})."
                )
                self._settle(signal, is_raised=False)

    def _look_into(self, signal: Signal, suspicion: Suspicion, *, is_final: bool) -> None:
        if self._has_another_precision() and signal.name == REPLAY:
            self._settle(signal, is_raised=False)
            return
        with self._lock:
            evidence, suspects = [seen for seen, _ in suspicion.evidence], suspicion.suspects
            suspicion.tried_on, alarm = len(evidence), suspicion.as_alarm()
        # Where only some replies are wrong, the others would hide the cause.
        are_most = signal.name == REPLAY and (2 * len(suspects) > len(evidence) or not suspects)
        traffic = (evidence if are_most else suspects or evidence)[-_REPLIES_OF_THE_LAST_AUDIT:]
        run, found = investigation.audit_of(traffic, self.watch, self.engine, self.loader)
        run.alarm, failing = alarm, [finding for finding in run.findings if run.fails_on(finding)]
        is_plain = any(
            f.id not in _LIKE_NOISE or (f.id == "unexplained" and f.severity == "error" and is_final) for f in failing
        )
        if signal.name != REPLAY and not failing:
            self.listener.note("No alarm: the model itself writes such replies, or they are not the engine's fault.")
            signal.expect_more()
        elif signal.name != REPLAY or is_plain:
            return self._raise(signal, suspicion.slice, run)
        elif not is_final:
            return None
        elif any(finding.is_cause for finding in run.findings) and self.replays.allow_for(found):
            self._warn(run)
        elif not self.replays.allows_for_a_cache and found.calibration.fail_at > found.calibration.warn_at:
            self.replays.allows_for_a_cache = True
            self._doubt(
                f"{_looked_wrong(suspicion)}, but a quantised KV cache could do that. Give --precision to rule it out."
            )
        else:
            return self._raise(
                signal, suspicion.slice, run if failing else investigation.with_unexplained(run, self.watch)
            )
        return self._settle(signal, is_raised=False)

    def _has_another_precision(self) -> bool:
        """The engine may have been started again with other weights."""
        before, self._engine = self.engine.precision, investigation.engine_of(self.watch) or self._engine
        if has_changed := self.engine.precision != before and not self.watch.options.precision:
            self.listener.note("The engine now reports another precision, so the noise limit is simulated again.")
            self.replays.start_afresh()
        return has_changed

    def _settle(self, signal: Signal, *, is_raised: bool) -> None:
        with self._lock:
            signal.settle(is_raised=is_raised)

    def _raise(self, signal: Signal, where: Slice, run: Run) -> None:
        """A fault that another signal has already raised is not announced again."""
        faults = {fault_key(finding) for finding in run.findings if run.fails_on(finding)}
        with self._lock:
            is_known = any(faults <= known and other in (ALL, where) for (_, other), known in self._faults.items())
            self._faults[signal.name, where] = faults
            signal.settle(is_raised=True)
            if is_known:
                return
            self._counts.alarms[signal.name] += 1
            self._alarms += [run] * (len(self._alarms) < _MOST_KEPT_ALARMS)
        announce(run, self.watch, self.listener)

    def _warn(self, run: Run) -> None:
        for finding in investigation.without_text(run):
            if self._warnings.setdefault(fault_key(finding), finding) is finding:
                self.listener.note(f"Warning, {finding.id}: {finding.summary}")

    def _doubt(self, reason: str) -> None:
        self.listener.note(reason)
        self._doubts |= {reason: None} if len(self._doubts) < _MOST_KEPT_ALARMS else {}

    def _audit_the_latest(self) -> None:
        """Once, when the input has ended, since a short one may end before an alarm could come."""
        signal = self.signals[REPLAY if self.loader.card else TEXT]
        is_short = self._counts.replies <= _REPLIES_OF_THE_LAST_AUDIT
        every = {seen.number: seen for each in self.signals.values() for seen, _ in each.window}
        flagged = {seen.number for seen, score in self.signals[TEXT].window if score}
        latest = [seen for seen, _ in signal.window if seen.number not in flagged][-_REPLIES_OF_THE_LAST_AUDIT:]
        traffic = [every[number] for number in sorted(every)] if is_short else latest * bool(self.loader.card)
        if self._alarms or not traffic:
            return
        run, _ = investigation.audit_of(traffic, self.watch, self.engine, self.loader)
        self._warn(run)
        if run.verdict == "fail" and not self._doubts:
            named = {name for finding in run.findings if run.fails_on(finding) for name in finding.exchanges}
            evidence = [Scored(seen, SUSPECT * (seen.exchange.id in named)) for seen in traffic]
            first = next((seen for seen, score in evidence if score), traffic[0])
            run.alarm = Suspicion(signal.name, ALL, evidence, (first.number, first.time)).as_alarm()
            run.alarm.false_alarms_per_million = None
            self._raise(signal, ALL, run)
        elif run.verdict == "inconclusive" and run.coverage.judged == run.coverage.asked:
            self._doubts[run.reason] = None

    def _summary(self) -> Run:
        counts, run = self.counts(), self.run
        counts.outcomes += Counter({"not-sampled": counts.replies - counts.outcomes.total()})
        doubts = list(self._doubts)
        if max(counts.evidence.values()) > _EVIDENCE_AGAINST_A_PASS:
            doubts.append("The latest replies look wrong, and the watch ended before that was settled.")
        if self.loader.card and counts.outcomes[JUDGED] and counts.replayed_tokens < _TOKENS_FOR_A_PASS:
            doubts.append(f"Only {counts.replayed_tokens} tokens were replayed, and a pass needs {_TOKENS_FOR_A_PASS}.")
        inputs = self.replays.inputs
        run.engine, run.reference = self.engine, inputs.reference.description if inputs else None
        run = investigation.summary_of(run, self.watch, counts, self._alarms, list(self._warnings.values()), doubts)
        if run.passed and inputs:
            limit = inputs.calibration
            known = (
                ""
                if limit.basis != "assumed"
                else " The engine's precision is unknown; give --precision if it is finer than 4 bits."
            )
            run.not_checked = [
                f"Faults within a noise of {limit.warn_at:.2g} logits, and sampling that is colder than asked.{known}"
            ]
        return run


def _taken(waiting: "queue.Queue[Seen | NotSeen]") -> list[Seen | NotSeen]:
    items: list[Seen | NotSeen] = []
    try:
        while len(items) < _CHECKED_AT_ONCE:
            items.append(waiting.get(block=not items, timeout=_POLL_SECONDS))
    except queue.Empty:
        pass
    return items


def _has_failed(exchange: Exchange) -> bool:
    """Without a status, it may be the client's own timeout."""
    return bool(exchange.reply.error_status) and not exchange.reply.failed_on_invalid_utf8


def _looked_wrong(suspicion: Suspicion) -> str:
    return f"From reply {suspicion.since[0]:,} on, {slice_in_words(suspicion.slice)} looked wrong"


def _without_users_text(error: Exception) -> str:
    return first_line(error) if isinstance(error, GencheckError) else type(error).__name__
