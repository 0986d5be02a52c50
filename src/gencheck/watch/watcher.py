"""Gives every reply the text checks and a sample the replay, and feeds their scores to the signals."""

import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy

from gencheck.auditing.batch_judge import checks_for
from gencheck.judging import ledger
from gencheck.judging.pipeline import judge
from gencheck.readers.image_urls import with_images_fetched
from gencheck.readers.saved_reply import is_only_a_load
from gencheck.records.background import in_background
from gencheck.records.coverage import JUDGED
from gencheck.records.events import Listener
from gencheck.records.exchange import TRANSIENT_STATUSES
from gencheck.records.run import Run
from gencheck.stats.alarms import HEALTHY_MEAN, Detector
from gencheck.watch import runs
from gencheck.watch.investigator import MOST_AUDITED, Investigator, without_users_text
from gencheck.watch.metrics import Counts
from gencheck.watch.replays import Sample
from gencheck.watch.settings import Watch
from gencheck.watch.signals import ERRORS, REPLAY, SIGNALS, TEXT, THRESHOLD, Signal
from gencheck.watch.traffic import MODEL, OTHER_ROUTE, NotSeen, Scored, Seen, slice_in_words

_CHECKED_AT_ONCE, _REPLAYED_AT_ONCE = 64, 8
_POLL_SECONDS = 0.1
# Together they fit the 30 seconds that a container gets after SIGTERM.
_SECONDS_TO_CATCH_UP, _SECONDS_TO_FINISH = 5, 15
_TOKENS_FOR_A_PASS = 200
_EVIDENCE_AT_THE_END = 0.4  # From here on a watch cannot pass.
_MOST_BAD_LINES = 5
# On a CPU, torch keeps a compiled kernel for each shape that it meets: by default 1,024, which take over 400 MB.
_KERNEL_CACHES, _KERNELS_KEPT = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "64"


class Watcher:
    """One thread reads, and one makes the text checks. A third replays, and looks for causes."""

    def __init__(
        self,
        watch: Watch,
        listener: Listener,
        announce: Callable[[Run], None],
        on_counts: Callable[[Counts], None] = lambda _: None,
    ) -> None:
        for name in _KERNEL_CACHES:
            os.environ.setdefault(name, _KERNELS_KEPT)
        self._watch, self._listener, self._on_counts = watch, listener, on_counts
        self._run, self._lock = watch.options.new_run(runs.COMMAND), threading.RLock()
        self._investigator = Investigator(watch, listener, self._lock, announce)
        self._loader, self._replays = self._investigator.loader, self._investigator.replays
        self._investigator.ask_the_engine()
        self._loader.start(self._investigator.engine, is_engine_here=watch.is_relay)
        self._signals, self._sample, self._counts = {name: Signal(name) for name in SIGNALS}, Sample(), Counts()
        self._has_ended, self._is_stopped = threading.Event(), threading.Event()
        self._is_audited_whole = False
        self._silence: Detector | None = Detector()

    def counts(self) -> Counts:
        with self._lock:
            counts, signals = self._counts, self._signals.items()
            counts.evidence = {name: signal.evidence for name, signal in signals}
            counts.raised = [(name, where) for name, signal in signals for where in signal.raised]
            counts.replayed_tokens, counts.alarms = self._replays.tokens, self._investigator.alarms_by_signal
            return deepcopy(counts)

    def consume(self, traffic: Iterator[Seen | NotSeen], stop: Callable[[], None] | None = None) -> Run:
        """Until the traffic ends, or Ctrl-C calls `stop` to end it. A watch that is stopped is quick to finish."""
        started, working = time.monotonic(), in_background(self._work)
        checking, is_stopped = in_background(lambda: self._check_all(traffic, working)), not stop
        try:
            try:
                checking.result()
            except KeyboardInterrupt:
                is_stopped = True
                if stop:
                    stop()
                checking.result(_SECONDS_TO_CATCH_UP)
        except (KeyboardInterrupt, TimeoutError):
            self._investigator.doubts.append("It was stopped before it had read all of the log.")
        except Exception as error:  # What was seen until then still has its verdict.
            if working.done() or not any(signal.window for signal in self._signals.values()):
                raise
            self._investigator.doubt(f"The watch ended early: {without_users_text(error)}.")
        self._finish(working, _SECONDS_TO_FINISH if is_stopped else None)
        self._run.seconds = {"total": round(time.monotonic() - started, 1)}
        return self._summary()

    def _check_all(self, traffic: Iterator[Seen | NotSeen], working: Future[None]) -> None:
        waiting = queue.Queue[Seen | NotSeen](4 * _CHECKED_AT_ONCE)
        reading = in_background(lambda: any(map(waiting.put, traffic)))
        while not (reading.done() and waiting.empty()) and not working.done() and not self._has_ended.is_set():
            self._check(_taken(waiting))
            self._on_counts(self.counts())
        (working if working.done() else reading).result()

    def _finish(self, working: Future[None], seconds: float | None) -> None:
        self._has_ended.set()
        is_short, is_audited, text = self._counts.replies <= MOST_AUDITED, False, self._signals[TEXT]
        with suppress(KeyboardInterrupt, TimeoutError):
            working.result(seconds)
            signal = self._signals[REPLAY if self._loader.card else TEXT]
            traffic = self._for_the_last_audit(signal, is_short=is_short)
            if traffic and not self._investigator.alarms and (len(signal.window) < MOST_AUDITED or not seconds):
                self._investigator.audit_at_the_end(signal, traffic, seconds)
            is_audited = True
            self._is_audited_whole = is_short and not any(each.window.has_dropped for each in self._signals.values())
            if self._loader.card and not (is_short or self._investigator.alarms) and any(self._doubts_of(text)):
                in_background(lambda: self._investigator.excuse_the_rest(text)).result(seconds)
        self._is_stopped.set()
        if is_short and not is_audited:
            self._investigator.doubts.append("It was stopped before its few replies had been judged.")

    def _for_the_last_audit(self, signal: Signal, *, is_short: bool) -> list[Seen]:
        """Of a long input, a rare broken text must not decide the verdict by coming last."""
        if is_short:
            every = {seen.number: seen for each in self._signals.values() for seen, _ in each.window}
            return [every[number] for number in sorted(every)]
        flagged = {seen.number for seen, score in self._signals[TEXT].window if score}
        latest = [seen for seen, _ in signal.window if seen.number not in flagged]
        return latest[-MOST_AUDITED:] if signal.name == REPLAY else []

    def _check(self, items: Sequence[Seen | NotSeen]) -> None:
        with self._lock:
            replies = (item for item in items if isinstance(item, Seen) and not is_only_a_load(item.exchange.reply))
            traffic = list(map(self._numbered, replies))
        exchanges = [seen.exchange for seen in traffic]
        inputs = self._investigator.text_inputs(exchanges)
        findings = judge(inputs, checks_for(exchanges), Listener()).findings if exchanges else []
        flagged = {name: found.id for found in findings if found.severity == "error" for name in found.exchanges}
        with self._lock:
            for item in (item for item in items if isinstance(item, NotSeen)):
                self._counts.replies += 1
                self._counts.outcomes[item.reason] += 1
                if item.problem and len(self._run.unreadable) < _MOST_BAD_LINES:
                    self._run.unreadable.append(item.problem)
                    self._listener.note(item.problem)
            self._listen_for_silence(items)
            self._counts.flagged.update(flagged.values())
            for seen, (exchange, outcome) in zip(traffic, ledger.entries(exchanges, None), strict=True):
                reply = exchange.reply
                if not reply.refused and reply.error_status not in TRANSIENT_STATUSES:
                    self._add(ERRORS, Scored(seen, reply.is_failure_of_the_engine and not reply.failed_on_invalid_utf8))
                if exchange.answered or reply.message.in_words:
                    self._add(TEXT, Scored(seen, exchange.id in flagged))
                if not self._loader.card or not exchange.answered or seen.counts_as == OTHER_ROUTE:
                    self._count(seen, outcome)
                elif self._is_another_models(seen):
                    self._counts.outcomes["other-model"] += 1
                elif not self._sample.offer(seen):
                    self._counts.outcomes["not-sampled"] += 1

    def _listen_for_silence(self, items: Sequence[Seen | NotSeen]) -> None:
        """An engine that hangs or is down looks like impatient clients or a restart. That is no alarm, and no pass."""
        for item in items:
            status = item.exchange.reply.error_status if isinstance(item, Seen) else None
            is_silent = item == NotSeen("no-reply") or (status in TRANSIENT_STATUSES and status != 429)
            if self._silence:
                self._silence.add(is_silent, HEALTHY_MEAN)
            if self._silence and self._silence.wealth >= THRESHOLD:
                self._silence = None
                self._investigator.doubt(
                    f"Around reply {self._counts.replies:,}, request after request got no answer; see the engine's log."
                )

    def _count(self, seen: Seen, outcome: str) -> None:
        self._counts.outcomes[seen.counts_as if seen.counts_as and outcome == JUDGED else outcome] += 1

    def _is_another_models(self, seen: Seen) -> bool:
        names = {
            name.removesuffix(":latest") for name in (self._watch.options.served_name, seen.labels.get(MODEL)) if name
        }
        return len(names) > 1

    def _numbered(self, seen: Seen) -> Seen:
        """And with the settings that its request lacks."""
        self._counts.replies += 1
        seen.number, seen.exchange.id = self._counts.replies, f"reply-{self._counts.replies}"
        request, usual = seen.exchange.request, self._investigator.engine.defaults.get("temperature")
        given = ({} if usual is None else {"temperature": usual}) | self._watch.given.given()
        if lacking := {name: value for name, value in given.items() if getattr(request.settings, name) is None}:
            seen.exchange.request = request.but(**lacking, original=request.original)
        return seen

    def _add(self, name: str, scored: Scored) -> None:
        signal, number = self._signals[name], scored.seen.number
        had_none = not signal.suspicion
        for where in signal.add(*scored):
            self._investigator.recovered(signal, where)
            self._listener.note(f"The {name} alarm on {slice_in_words(where)} is over, at reply {number:,}.")
        if had_none and signal.suspicion:
            self._listener.note(f"{signal.suspicion}. Looking for the cause, at reply {number:,}.")

    def _work(self) -> None:
        self._loader.scorer()  # A model that cannot be loaded is an error now, and not at the first reply.
        is_last = False
        while not is_last:
            is_last = self._has_ended.is_set()
            with self._lock:
                taken = self._sample.take()
            for start in range(0, len(taken), _REPLAYED_AT_ONCE):
                if self._is_stopped.is_set():
                    return
                self._replay(taken[start : start + _REPLAYED_AT_ONCE])
                self._look_into_suspicions(is_last=False)
            self._look_into_suspicions(is_last=is_last)
            self._has_ended.wait(0 if taken else _POLL_SECONDS)

    def _look_into_suspicions(self, *, is_last: bool) -> None:
        for signal in self._signals.values():
            self._investigator.look_into(signal, is_last=is_last)
            while is_last and signal.suspicion and not self._is_stopped.is_set():
                self._investigator.look_into(signal, is_last=True)

    def _replay(self, traffic: list[Seen]) -> None:
        if not self._investigator.knows_the_engine:
            self._investigator.ask_the_engine()
        for seen in traffic if self._watch.options.fetch_images else ():
            seen.exchange.request = with_images_fetched(seen.exchange.request)
        try:
            scores, outcomes = self._replays.of(traffic, self._investigator.engine)
        except Exception as error:  # One reply, or a reference that is down for a while, must not end the watch.
            scores, outcomes = [], ["replay-failed"] * len(traffic)
            if self._counts.is_judging:
                self._listener.note(f"A replay failed ({without_users_text(error)}); the watch goes on.")
        with self._lock:
            self._counts.is_judging = "replay-failed" not in outcomes
            for seen, outcome in zip(traffic, outcomes, strict=True):
                self._count(seen, outcome)
            for scored in scores:
                self._add(REPLAY, scored)

    def _doubts(self, counts: Counts) -> Iterator[str]:
        if not counts.replies:
            yield "No reply was seen; check the source, and that docs/watch.md lists its format."
        yield from self._investigator.doubts
        for signal in self._signals.values():
            yield from self._doubts_of(signal) if signal.name == REPLAY or not self._is_audited_whole else ()
        if self._loader.card and counts.outcomes[JUDGED] and counts.replayed_tokens < _TOKENS_FOR_A_PASS:
            yield f"Only {counts.replayed_tokens} tokens were replayed, and a pass needs {_TOKENS_FOR_A_PASS}."

    def _doubts_of(self, signal: Signal) -> Iterator[str]:
        if signal.evidence > _EVIDENCE_AT_THE_END:
            yield "The latest replies look wrong, and the watch ended before that was settled."
        if number := signal.near_miss:
            yield f"Several replies around reply {number:,} looked wrong, though too few for an alarm; audit them."
        if signal.dropped:
            yield "Replies looked wrong faster than that could be looked into; audit them."
        broken = self._counts.flagged.total() - self._investigator.excused
        if signal.name == TEXT and broken > HEALTHY_MEAN * self._counts.replies:
            yield f"{broken:,} replies have broken text, which is more than a healthy engine's share; audit them."

    def _summary(self) -> Run:
        counts, run, found, inputs = self.counts(), self._run, self._investigator, self._replays.inputs
        counts.outcomes += Counter({"behind": counts.replies - counts.outcomes.total()})
        run.engine, run.reference = found.engine, inputs.reference.description if inputs else None
        with self._lock:
            warnings, doubts = list(found.warnings.values()), list(self._doubts(counts))
        run = runs.summary_of(run, self._watch, counts, found.alarms, warnings, doubts)
        if run.passed and inputs:
            limit = inputs.calibration
            run.not_checked = [
                f"Faults within a noise of {limit.warn_at:.2g} logits or in few replies, "
                "and sampling colder than asked.",
                *["The precision is unknown; give --precision if it is finer than 4 bits."]
                * (limit.basis == "assumed"),
            ]
        return run


def _taken(waiting: "queue.Queue[Seen | NotSeen]") -> list[Seen | NotSeen]:
    items: list[Seen | NotSeen] = []
    with suppress(queue.Empty):
        while len(items) < _CHECKED_AT_ONCE:
            items.append(waiting.get(block=not items, timeout=_POLL_SECONDS))
    return items
