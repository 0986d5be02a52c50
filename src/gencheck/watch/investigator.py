"""Decides what a suspicion is: an alarm with its cause, a warning, a doubt, or nothing."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gencheck.auditing.audit import Audit
from gencheck.engines.registry import open_engine
from gencheck.judging.findings import fault_key
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import Run
from gencheck.runner.served_model import declared_precision
from gencheck.scorers.judge_input import JudgeInput
from gencheck.watch import runs
from gencheck.watch.alarms import announce
from gencheck.watch.replays import Replays
from gencheck.watch.settings import Watch
from gencheck.watch.signals import REPLAY, SUSPECT, Signal, Suspicion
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


class Investigator:
    def __init__(self, watch: Watch, listener: Listener, lock: threading.RLock) -> None:
        """`lock` guards the signals, which another thread feeds."""
        self._watch, self._listener, self._lock = watch, listener, lock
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
        except GencheckError:
            return False
        self.knows_the_engine = True
        if has_changed := self.engine.precision != before and not watch.options.precision:
            self.replays.start_afresh()
        return has_changed

    def look_into(self, signal: Signal, *, is_last: bool) -> None:
        """It may wait for more replies, unless this is the last chance."""
        if not (suspicion := signal.suspicion):
            return
        is_final = is_last or len(suspicion.evidence) >= _REPLIES_FOR_A_CAUSE or signal.name != REPLAY
        is_final |= time.monotonic() > suspicion.last_added + _SECONDS_FOR_MORE_EVIDENCE
        if suspicion.tried_on and not is_final:
            return
        try:
            if self.ask_the_engine() and signal.name == REPLAY:
                self._listener.note("No alarm: the engine now reports another precision, and gets the limit for that.")
            elif not self._is_settled_otherwise(signal, suspicion, is_final=is_final):
                return
        except Exception as error:
            self.doubt(f"{suspicion}, and the search for the cause failed ({without_users_text(error)}).")
        with self._lock:
            signal.settle(is_raised=False)

    def _is_settled_otherwise(self, signal: Signal, suspicion: Suspicion, *, is_final: bool) -> bool:
        """False if it became an alarm, or is still open."""
        with self._lock:
            evidence, suspects = [seen for seen, _ in suspicion.evidence], suspicion.suspects
            suspicion.tried_on, alarm = len(evidence), suspicion.as_alarm()
        run, found = self._best_audit(signal, evidence, suspects)
        suspicion.last_added = time.monotonic()  # No reply could be added meanwhile.
        run.alarm, failing = alarm, [finding for finding in run.findings if run.fails_on(finding)]
        is_no_noise = any(f.id not in _LIKE_NOISE or (f.id, f.severity) == ("unexplained", "error") for f in failing)
        is_clear = any(finding.is_cause for finding in failing) or (is_no_noise and is_final)
        if signal.name != REPLAY and not failing:
            self._listener.note("No alarm: the model itself writes such replies, or they are not the engine's fault.")
            signal.expect_more()
            return True
        if signal.name == REPLAY and not is_clear:
            if not is_final:
                return False
            if _has_a_cause(run) and self.replays.allow_for(found):
                self._warn(run)
                return True
            if not self.replays.allows_for_a_cache and found.calibration.fail_at > found.calibration.warn_at:
                self.replays.allows_for_a_cache = True
                self.doubt(f"{suspicion}, but a quantised KV cache could do that. Give --precision to rule it out.")
                return True
        self._raise(signal, suspicion.slice, run if failing else runs.with_unexplained(run, self._watch))
        return False

    def _best_audit(self, signal: Signal, evidence: list[Seen], suspects: list[Seen]) -> tuple[Run, JudgeInput]:
        """Sound replies may hide the cause of the others, but the suspects alone may be too few to confirm it."""
        audits = []
        if suspects and (signal.name != REPLAY or 2 * len(suspects) <= len(evidence)):
            audits.append(self._audit(suspects, _MOST_SECONDS, is_suspect=True))
        if not audits or (signal.name == REPLAY and not _has_a_cause(audits[0][0])):
            audits.append(self._audit(evidence, _MOST_SECONDS))
        return max(reversed(audits), key=lambda audit: (_has_a_cause(audit[0]), audit[0].verdict == "fail"))

    def audit_at_the_end(self, signal: Signal, traffic: Sequence[Seen], seconds: float | None) -> None:
        """Once, since a short input may end before an alarm could come."""
        run, _ = self._audit(traffic, seconds or _MOST_SECONDS)
        self._warn(run)
        if run.verdict == "fail" and not self.doubts:
            named = {name for finding in run.findings if run.fails_on(finding) for name in finding.exchanges}
            evidence = [Scored(seen, SUSPECT * (seen.exchange.id in named)) for seen in traffic]
            first = next((seen for seen, score in evidence if score), traffic[0])
            run.alarm = Suspicion(signal.name, ALL, evidence, (first.number, first.time)).as_alarm()
            run.alarm.false_alarms_per_million = None
            self._raise(signal, ALL, run)
        elif run.verdict == "inconclusive" and run.coverage.judged == run.coverage.asked:
            self.doubts.append(run.reason)

    def _audit(self, traffic: Sequence[Seen], seconds: float, **notes: bool) -> tuple[Run, JudgeInput]:
        """Of the latest replies. Also gives the calibration, with the causes that were found."""
        watch = self._watch
        options = replace(watch.options, time_budget=watch.options.time_budget or seconds)
        run = options.new_run("audit")
        run.engine = self.engine
        audit = Audit(run, options, Listener(), Rerun(), self.loader)
        exchanges = [seen.exchange.model_copy(deep=True) for seen in traffic[-MOST_AUDITED:]]
        for exchange in exchanges:
            exchange.notes.update(notes)
        run = audit.of(exchanges, Tally)
        run.command = runs.COMMAND
        return run, audit.inputs

    def _raise(self, signal: Signal, where: Slice, run: Run) -> None:
        """A fault that another signal has already raised is not announced again."""
        faults = {fault_key(finding) for finding in run.findings if run.fails_on(finding)}
        with self._lock:
            is_known = any(faults <= known and other in (ALL, where) for (_, other), known in self._faults.items())
            self._faults[signal.name, where] = faults
            signal.settle(is_raised=True)
            if is_known:
                return
            self.alarms_by_signal[signal.name] += 1
            self.alarms += [run] * (len(self.alarms) < _MOST_KEPT)
        announce(run, self._watch, self._listener)

    def recovered(self, signal: Signal, where: Slice) -> None:
        self._faults.pop((signal.name, where), None)

    def _warn(self, run: Run) -> None:
        for finding in runs.without_text(run):
            if self.warnings.setdefault(fault_key(finding), finding) is finding:
                self._listener.note(f"Warning, {finding.id}: {finding.summary}")

    def doubt(self, reason: str) -> None:
        self._listener.note(reason)
        self.doubts += [reason] * (len(self.doubts) < _MOST_KEPT)
