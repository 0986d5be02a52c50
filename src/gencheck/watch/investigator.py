"""Decides what a suspicion is: an alarm with its cause, a warning, a doubt, or nothing."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from gencheck.auditing.audit import Audit
from gencheck.engines.base import Engine
from gencheck.engines.registry import open_engine
from gencheck.engines.server import ServerEngine
from gencheck.judging import ledger
from gencheck.judging.findings import fault_key
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.judging.verdict import COVERAGE
from gencheck.records.coverage import JUDGED
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.runner.served_model import declared_precision
from gencheck.scorers.observations import Observations
from gencheck.watch import runs
from gencheck.watch.replays import Replays
from gencheck.watch.settings import Watch
from gencheck.watch.signals import REPLAY, SUSPECT, TEXT, Signal, Suspicion
from gencheck.watch.traffic import ALL, Scored, Seen, Slice

MOST_AUDITED = 64
_REPLIES_FOR_A_CAUSE, _SECONDS_FOR_MORE_EVIDENCE, _MOST_SECONDS = 28, 30, 600
_MOST_KEPT = 8
# In sampled text, the noise of a quantised KV cache looks like any of these.
_LIKE_NOISE = ("unexplained", "temperature", "top-k", "top-p", "min-p")


def without_users_text(error: Exception) -> str:
    return first_line(error) if isinstance(error, GencheckError) else type(error).__name__


def _has_a_cause(run: Run) -> bool:
    return any(finding.is_cause for finding in run.findings)


class _Audited(NamedTuple):
    run: Run
    inputs: Observations
    """With the calibration, and the causes that were found."""
    shown_sound: set[str]
    """The replies that were replayed, and that no finding holds against the engine."""

    @property
    def failing(self) -> list[Finding]:
        return [finding for finding in self.run.findings if self.run.fails_on(finding)]


class Investigator:
    def __init__(
        self, watch: Watch, listener: Listener, lock: threading.RLock, announce: Callable[[Run], None]
    ) -> None:
        """`lock` guards the signals, which another thread feeds."""
        self._watch, self._listener, self._lock, self._announce = watch, listener, lock, announce
        self.excused, self._has_asked_for_a_key = 0, False
        self.loader = ScorerLoader(watch.options.for_scorer(watch.source if watch.is_relay else None), listener)
        self.replays = Replays(self.loader, watch.options.precision, raw=watch.options.raw or watch.is_relay)
        self.engine, self.knows_the_engine = EngineInfo(target=watch.source), not watch.is_relay
        self.alarms: list[Run] = []
        self.alarms_by_signal: Counter[str] = Counter()
        self.warnings: dict[object, Finding] = {}
        self.doubts: list[str] = []
        self._faults: dict[tuple[str, Slice], set[object]] = {}

    def ask_the_engine(self) -> bool:
        """What the upstream says of itself. True if its precision has changed, as with other weights."""
        watch, before = self._watch, self.engine.precision
        try:
            if watch.is_relay:
                with open_engine(watch.source, watch.options.for_engine) as engine:
                    self.engine = engine.info.model_copy(update={"precision": declared_precision(engine.info)})
                    self._say_if_it_wants_a_key(engine)
        except GencheckError:
            return False
        self.knows_the_engine = True
        if has_changed := self.engine.precision != before and not watch.options.precision:
            self.replays.start_afresh()
        return has_changed

    def _say_if_it_wants_a_key(self, engine: Engine) -> None:
        if isinstance(engine, ServerEngine) and 401 in engine.transport.failed_looks.values():
            if not self._has_asked_for_a_key:
                self._listener.note(f"{engine.transport.lacks_a_key(401)} Until then its precision is not known.")
            self._has_asked_for_a_key = True

    def look_into(self, signal: Signal, *, is_last: bool) -> None:
        """The first suspicion. One from the replay may wait for more replies, unless this is the last chance."""
        if not (suspicion := signal.suspicion):
            return
        try:
            if signal.name == REPLAY:
                self._look_into_replays(signal, suspicion, is_last=is_last)
            else:
                self._look_into_broken_replies(signal, suspicion)
        except Exception as error:
            self.doubt(f"{suspicion}, and the search for the cause failed ({without_users_text(error)}).")
            if signal.suspicion is suspicion:
                self._drop(signal)

    def _look_into_broken_replies(self, signal: Signal, suspicion: Suspicion) -> None:
        """Only a replay excuses one. Where there is none, or it fails, the text and the errors speak for themselves."""
        with self._lock:
            suspicion.is_closed = True
        self.ask_the_engine()
        suspects, looked_into = suspicion.suspects, [*suspicion.evidence, *suspicion.others]
        audited = self._excuse(looked_into) if signal.name == TEXT else None
        is_proven = audited and any(finding.blame != "unknown" for finding in audited.failing)
        if audited and not is_proven and suspicion.suspects != suspects:
            with self._lock:
                left = signal.count_the_unexcused(looked_into)
            if not left:
                self._warn(audited.run)
                self._listener.note("No alarm: a replay shows that the model itself writes such replies.")
                self._drop(signal)
                return
            suspicion = left
        run = audited.run if audited and audited.failing else self._of_the_text_alone(suspicion.suspects)
        run.alarm = suspicion.as_alarm()
        if run.verdict == "fail":
            self._raise(signal, suspicion.slice, run)
        else:
            self.doubt(f"{suspicion}, and a second look did not settle it; audit those replies.")
            self._drop(signal)

    def excuse_the_rest(self, signal: Signal) -> None:
        """At the end: broken text that was too little for a suspicion is no doubt if the model writes it."""
        with self._lock:
            followed = signal.take_followed()
            signal.suspicions.append(Suspicion(signal.name, ALL, followed, (0, datetime.min)))  # In case it is cut off.
        self._excuse(followed)
        with self._lock:
            signal.count_the_unexcused(followed)
            signal.suspicions.pop()

    def _excuse(self, traffic: Sequence[Scored]) -> _Audited | None:
        suspects = [seen for seen, score in traffic if score >= SUSPECT]
        if not (self.loader.card and suspects):
            return None
        try:
            audited = self._audit(suspects, _MOST_SECONDS, is_suspect=True)
        except Exception as error:
            self._listener.note(f"A replay failed ({without_users_text(error)}); the watch goes on.")
            return None
        for seen in suspects:
            seen.is_excused = seen.exchange.id in audited.shown_sound
            self.excused += seen.is_excused
        return audited

    def _look_into_replays(self, signal: Signal, suspicion: Suspicion, *, is_last: bool) -> None:
        is_final = is_last or len(suspicion.evidence) >= _REPLIES_FOR_A_CAUSE
        is_final |= time.monotonic() > suspicion.last_added + _SECONDS_FOR_MORE_EVIDENCE
        if suspicion.tried_on and not is_final:
            return
        if self.ask_the_engine():
            self._listener.note("No alarm: the engine now reports another precision, and gets the limit for that.")
            self._drop(signal)
            return
        suspicion.tried_on = len(suspicion.evidence)
        audited = self._best_audit([seen for seen, _ in suspicion.evidence], suspicion.suspects)
        suspicion.last_added = time.monotonic()  # No reply could be added meanwhile.
        run, found, failing = audited.run, audited.inputs, audited.failing
        run.alarm = suspicion.as_alarm()
        is_no_noise = any(f.id not in _LIKE_NOISE or (f.id, f.severity) == ("unexplained", "error") for f in failing)
        if any(finding.is_cause for finding in failing) or (is_no_noise and is_final):
            self._raise(signal, suspicion.slice, run)
        elif not is_final:
            return
        elif _has_a_cause(run) and self.replays.allow_for(found):
            self._warn(run)
            self._drop(signal)
        elif not self.replays.allows_for_a_cache and found.calibration.fail_at > found.calibration.warn_at:
            self.replays.allows_for_a_cache = True
            self.doubt(f"{suspicion}, but a quantised KV cache could do that. Give --precision to rule it out.")
            self._drop(signal)
        else:
            self._raise(signal, suspicion.slice, run if failing else runs.with_unexplained(run, self._watch))

    def _drop(self, signal: Signal) -> None:
        with self._lock:
            signal.settle(is_raised=False)
            if signal.name == REPLAY:  # The replay now allows for more, and what it had scored before is out of date.
                signal.suspicions.clear()
                signal.take_followed()

    def _best_audit(self, evidence: list[Seen], suspects: list[Seen]) -> _Audited:
        """Sound replies may hide the cause of the others, but the suspects alone may be too few to confirm it."""
        audits = []
        if suspects and 2 * len(suspects) <= len(evidence):
            audits.append(self._audit(suspects[-MOST_AUDITED:], _MOST_SECONDS, is_suspect=True))
        if not audits or not _has_a_cause(audits[0].run):
            audits.append(self._audit(evidence[-MOST_AUDITED:], _MOST_SECONDS))
        return max(reversed(audits), key=lambda audit: (_has_a_cause(audit.run), audit.run.verdict == "fail"))

    def audit_at_the_end(self, signal: Signal, traffic: Sequence[Seen], seconds: float | None) -> None:
        """Once, since a short input may end before an alarm could come."""
        run = self._audit(traffic, seconds or _MOST_SECONDS).run
        self._warn(run)
        if run.verdict == "fail" and not self.replays.allows_for_a_cache:
            named = {name for finding in run.findings if run.fails_on(finding) for name in finding.exchanges}
            evidence = [Scored(seen, SUSPECT * (seen.exchange.id in named)) for seen in traffic]
            first = next((seen for seen, score in evidence if score), traffic[0])
            run.alarm = Suspicion(signal.name, ALL, evidence, (first.number, first.time)).as_alarm()
            run.alarm.false_alarms_per_million = None
            self._raise(signal, ALL, run)
        elif run.reason and run.coverage.judged and any(c.inconclusive and c.name != COVERAGE for c in run.checks):
            self.doubts.append(run.reason)

    def _audit(self, traffic: Sequence[Seen], seconds: float, **notes: bool) -> _Audited:
        watch = self._watch
        options = replace(watch.options, time_budget=watch.options.time_budget or seconds)
        run = options.new_run("audit")
        run.engine = self.engine
        audit = Audit(run, options, Listener(), Rerun(), self.loader)
        exchanges = [seen.exchange.model_copy(deep=True) for seen in traffic]
        for exchange in exchanges:
            exchange.notes.update(notes)
        run = audit.of(exchanges, Tally)
        run.command = runs.COMMAND
        held = [
            f for f in audit.tally.findings if f.blame == "unknown" or (f.severity == "error" and f.blame != "model")
        ]
        replayed = {e.id for e, outcome in ledger.entries(run.exchanges, audit.kept.scorer) if outcome == JUDGED}
        return _Audited(run, audit.kept, replayed - {name for finding in held for name in finding.exchanges})

    def text_inputs(self, exchanges: Sequence[Exchange]) -> Observations:
        card = self.loader.card
        return Observations(tuple(exchanges), self.engine, end_tokens=card.end_tokens if card else {})

    def _of_the_text_alone(self, traffic: Sequence[Seen]) -> Run:
        exchanges = [seen.exchange.model_copy(deep=True) for seen in traffic[-MOST_AUDITED:]]
        return runs.of_the_text_alone(self.text_inputs(exchanges), self._watch)

    def _raise(self, signal: Signal, where: Slice, run: Run) -> None:
        """A fault that another signal has already raised is not announced again."""
        faults = {fault_key(finding) for finding in run.findings if run.fails_on(finding)}
        with self._lock:
            is_known = any(faults <= known and other in (ALL, where) for (_, other), known in self._faults.items())
            self._faults[signal.name, where] = faults
            signal.settle(is_raised=True, where=where)
            if is_known:
                return
            self.alarms_by_signal[signal.name] += 1
            self.alarms += [run] * (len(self.alarms) < runs.MOST_ALARMS_KEPT)
        self._announce(run)

    def recovered(self, signal: Signal, where: Slice) -> None:
        self._faults.pop((signal.name, where), None)

    def _warn(self, run: Run) -> None:
        for finding in runs.without_text(run):
            if self.warnings.setdefault(fault_key(finding), finding) is finding:
                self._listener.note(f"Warning, {finding.id}: {finding.summary}")

    def doubt(self, reason: str) -> None:
        self._listener.note(reason)
        self.doubts += [reason] * (len(self.doubts) < _MOST_KEPT)
