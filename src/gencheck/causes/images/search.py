"""The search for causes on prompts with images: choose on one reply, confirm on other images, and go on to the next.

A fault may show on one kind of image alone, so the replies are not pooled as those to text are.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gencheck.causes.images import counts, framing, ignored, limit, preprocessing
from gencheck.causes.images.evidence import side_by_side
from gencheck.causes.images.table import FRAMING, QUICK, SLOW, Candidate
from gencheck.causes.search_round import Cause, Comparison, OutOfTime, SearchRound
from gencheck.model.image_files import UnusableImage
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, Finding, Measure
from gencheck.records.precision import Precision
from gencheck.scorers.hypothesis import NO_FAULT, prompt_with_images
from gencheck.scorers.judge_input import ImageDiagnosis, JudgeInput, assumed_temperature, distinct
from gencheck.stats import thresholds
from gencheck.stats.noise import excess_nats

_MOST_REPLIES, _CONFIRMING = 16, 2


class _Tried(NamedTuple):
    cause: Cause
    found: Comparison


class _Named(NamedTuple):
    cause: Cause
    finding: Finding


class _Dropped(NamedTuple):
    """The best candidate of the slow search, which was not confirmed."""

    exchange: Exchange
    cause: Cause
    named_before: int


def diagnose_images(
    text: JudgeInput, promised: Precision | None, deadline: float, listener: Listener
) -> ImageDiagnosis:
    """`text` is calibrated on the prompts without images."""
    listener.stage("Replaying the replies to images through the reference")
    search, is_out_of_time = _Search(limit.first_limit(text, promised), promised, deadline, listener), True
    with suppress(OutOfTime):
        if not text.calibration.is_too_noisy:
            search.explain_each_reply()
        is_out_of_time = False
    findings = tuple(filter(None, (*(named.finding for named in search.named), search.framing_finding)))
    inputs = search.round().inputs
    calibration = inputs.under(inputs.hypothesis, inputs.excluded | frozenset(search.set_aside)).calibration
    return ImageDiagnosis(calibration, findings, tuple(search.unconfirmed.items()), is_out_of_time)


class _Search:
    def __init__(self, inputs: JudgeInput, promised: Precision | None, deadline: float, listener: Listener) -> None:
        self.inputs, self.promised, self.deadline, self.listener = inputs, promised, deadline, listener
        self.exchanges = [exchange for exchange, _ in inputs.scored(distinct(inputs.main_replies))]
        if len(self.exchanges) > _MOST_REPLIES:
            worst = sorted(self.exchanges, key=lambda exchange: -inputs.noise_of([exchange]))[:_MOST_REPLIES]
            self.exchanges = [exchange for exchange in self.exchanges if exchange in worst]
        self.needed = inputs.budget.level("images", tests=thresholds.MOST_CAUSES * len((FRAMING, *QUICK, *SLOW))).nats
        self.named: list[_Named] = []
        self.unconfirmed: dict[str, str] = {}
        self.set_aside: set[str] = set()
        """Replies that a cause spoils in a way that the hypothesis does not hold."""
        self.framing_finding: Finding | None = None
        self._framing = NO_FAULT
        self._has_the_full_limit = self._has_searched_in_vain = False
        self._dropped: _Dropped | None = None

    def round(self) -> SearchRound:
        hypothesis = sum((named.cause.change for named in self.named), self.inputs.hypothesis + self._framing)
        return SearchRound(self.inputs.knowing(hypothesis=hypothesis), self.exchanges, self.deadline)

    def explain_each_reply(self) -> None:
        self._name_the_framing()
        for exchange in self.exchanges:
            while len(self.named) <= thresholds.MOST_CAUSES and self._is_off(exchange) and self._explain(exchange):
                pass
            if any(named.cause.id == ignored.ID for named in self.named):  # Some got images that are not known here.
                self.set_aside |= {other.id for other in self.exchanges if self._is_off(other)}
        self._confirm_again()
        if left := [exchange for exchange in self.exchanges if self._is_off(exchange)]:
            self.inputs = limit.allowing_for_a_coarse_tower(self.inputs, left)

    def _confirm_again(self) -> None:
        """The images that failed to confirm a cause may have been spoiled by another one, which was named since."""
        if not self._dropped:
            return
        exchange, cause, named_before = self._dropped
        is_worth_it = named_before < len(self.named) <= thresholds.MOST_CAUSES and self._is_off(exchange)
        if is_worth_it and (tried := self._best_form(self.round(), exchange, [cause])):
            self._confirm(exchange, tried)

    def _limit_for(self, exchange: Exchange) -> float:
        """In sampled text, the temperature looks like noise."""
        if exchange.greedy or len(self.inputs.mismatch([exchange])):
            return self.inputs.calibration.warn_at
        return math.hypot(assumed_temperature(exchange), self.inputs.calibration.warn_at)

    def _is_off(self, exchange: Exchange) -> bool:
        if exchange.id in self.set_aside:
            return False
        inputs, most = self.round().inputs, self._limit_for(exchange)
        if len(mismatch := inputs.mismatch([exchange])):
            return mismatch.noise > most
        return excess_nats(inputs.choices([exchange]), most) > thresholds.WORTH_A_SEARCH_NATS

    def _explain(self, exchange: Exchange) -> bool:
        best = self._best(exchange, QUICK)
        if best and best.found.after <= self._limit_for(exchange) and self._confirm(exchange, best):
            return True
        if not self._has_the_full_limit:
            others = [other for other in self.exchanges if other is not exchange]
            self.inputs = limit.full_limit(self.inputs, self.promised, [exchange, *others[:_CONFIRMING]])
            self._has_the_full_limit = True
            return True
        if exchange in (alike := ignored.same_replies(self.exchanges)) and self._name_symptom(
            ignored.BY_SYMPTOM, alike
        ):
            return True
        if not self._has_searched_in_vain:
            if best := self._best(exchange, (FRAMING,) * (self._framing == NO_FAULT) + SLOW, best):
                if self._confirm(exchange, best):
                    return True
                self._dropped = _Dropped(exchange, best.cause, len(self.named))
            self._has_searched_in_vain = True
        search = self.round()
        miscounted = [other for other in self.exchanges if counts.is_miscounted(search, other)]
        if by_a_limit := next(preprocessing.limits(search, exchange), None):  # The engine may only round it otherwise.
            self.unconfirmed[exchange.id] = by_a_limit.summary
            self.set_aside |= {other.id for other in miscounted}
            return True
        return exchange in miscounted and self._name_symptom(preprocessing.by_count(search, exchange), miscounted)

    def _best(self, exchange: Exchange, candidates: Sequence[Candidate], best: _Tried | None = None) -> _Tried | None:
        search = self.round()
        for candidate in candidates:
            self.listener.stage(f"Looking for a cause: {candidate.name}")
            own = self._best_form(search, exchange, candidate.forms(search, exchange))
            if candidate.fit and not counts.is_miscounted(search, exchange):
                usual = self._limit_for(exchange) / thresholds.IMAGE_HEADROOM**2
                fitted = candidate.fit(search, exchange, own.cause if own and own.found.gain > 0 else None, usual)
                own = self._best_form(search, exchange, [fitted] if fitted else [])
            best = max(filter(None, (best, own)), key=lambda tried: tried.found.gain, default=None)
            if best and self._is_clear(exchange, best.found):
                break
        return best

    def _best_form(self, search: SearchRound, exchange: Exchange, forms: Iterable[Cause]) -> _Tried | None:
        tried: list[_Tried] = []
        is_counted = counts.says_something(search, exchange)
        for cause in forms:
            if (is_counted and not counts.fits(search, exchange, cause.change)) or not _changes(
                search, exchange, cause
            ):
                continue
            with suppress(
                ValueError, RuntimeError, IndexError
            ):  # The model does not take what the processor then makes.
                tried.append(_Tried(cause, search.compare([search.current + cause.change], [exchange])[0]))
                if self._is_clear(exchange, tried[-1].found):
                    break
        return max(tried, key=lambda each: each.found.gain, default=None)

    def _is_clear(self, exchange: Exchange, found: Comparison) -> bool:
        is_within = found.after <= self._limit_for(exchange)
        return is_within and found.gain > self.needed and found.after < thresholds.CLEAR_CAUSE_NOISE_LEFT * found.before

    def _explains(self, exchange: Exchange, found: Comparison, nats: float) -> bool:
        is_within = found.after <= self._limit_for(exchange)
        left = thresholds.IMAGE_NOISE_LEFT if is_within else thresholds.PARTIAL_CAUSE_NOISE_LEFT
        return found.gain > nats and found.after < left * found.before

    def _confirm(self, exchange: Exchange, tried: _Tried) -> bool:
        """False if the cause is dropped. One that no other image can confirm is kept as a doubt."""
        search, cause = self.round(), tried.cause
        if not self._explains(exchange, tried.found, thresholds.WORTH_CONFIRMING_NATS):
            return False
        changed = [
            e for e in self.exchanges if e.request.images != exchange.request.images and _changes(search, e, cause)
        ]
        off = [other for other in changed if self._is_off(other)][:_CONFIRMING]
        is_counted = counts.fits(search, exchange, cause.change) and not counts.fits(search, exchange)
        if off:
            (found,) = search.compare([search.current + cause.change], off)
            if not self._explains(off[0], found, self.needed):
                return False
            if self._limit_for(off[0]) < found.after < thresholds.APPROXIMATE_CAUSE_NOISE_LEFT * found.before:
                # It only resembles the fault, and what is left would draw one guess after another.
                self.inputs = limit.allowing(self.inputs, thresholds.IMAGE_HEADROOM * found.after)
        elif not (is_counted or cause.severity == "info") or tried.found.gain < self.needed:
            if tried.found.gain < self.needed or tried.found.after > self._limit_for(exchange):
                return False
            self.unconfirmed[exchange.id] = cause.summary
            self.set_aside.add(exchange.id)
            return True
        finding = self._finding(search, cause, [exchange, *off])
        sound = [other for other in changed if other.id not in self.set_aside and not self._is_off(other)][:1]
        if sound and search.compare([search.current + cause.change], sound)[0].gain < -self.needed:
            finding.evidence.notes.append("Not every image is affected.")
            self.set_aside |= {other.id for other in (exchange, *off)}
            cause = replace(cause, change=NO_FAULT)
        self._add(_Named(cause, finding))
        self._name_the_framing()
        return True

    def _name_symptom(self, cause: Cause, showing: Sequence[Exchange]) -> bool:
        """It takes two replies, to other images, that are both clearly not the model's."""
        inputs, level = self.round().inputs, self.inputs.budget.level("images", tests=2 * len(self.exchanges))
        off = [exchange for exchange in showing if self._is_off(exchange)]
        within = inputs.knowing(noise=inputs.calibration.warn_at / thresholds.TOLERANCE_FACTOR)
        measured = [exchange for exchange in off if exchange in inputs.measured]
        if not measured or not within.exceeds_noise(measured, level):
            return False
        self.set_aside |= {exchange.id for exchange in off}
        if len({exchange.request.images for exchange in off}) < _CONFIRMING:
            self.unconfirmed[off[0].id] = cause.summary
        else:
            self._add(_Named(cause, self._finding(self.round(), cause, off)))
        return True

    def _name_the_framing(self) -> None:
        """By the count, even within the limit. It is tried again after each cause, which may have hidden it."""
        self._framing, self.framing_finding = NO_FAULT, None
        search = self.round()
        counted = [e for e in self.exchanges if counts.surplus(search, e) and counts.fits(search, e)]
        if not counted or not (best := self._best_form(search, counted[0], framing.forms_for(search, counted[0]))):
            return
        shown = [e for e in counted if counts.surplus(search, e, best.cause.change) == 0 and e.id not in self.set_aside]
        shown = shown[: 1 + _CONFIRMING * (best.found.gain < 3 * self.needed)]
        if shown and search.compare([search.current + best.cause.change], shown)[0].gain > self.needed:
            self.framing_finding = self._finding(search, best.cause, shown)
        if self.framing_finding or self._is_off(counted[0]):  # Under another fault, the count is all there is to go by.
            self._framing = best.cause.change

    def _add(self, named: _Named) -> None:
        self.named.append(named)
        if named.finding.severity == "error":
            self.listener.found(named.finding)

    def _finding(self, search: SearchRound, cause: Cause, exchanges: Sequence[Exchange]) -> Finding:
        (found,) = search.compare([search.current + cause.change], exchanges)
        most, is_framing = self._limit_for(exchanges[0]), cause.id == "chat-template"
        measures = [Measure(name="noise", value=found.before, limit=most)]
        if cause.change != NO_FAULT:
            measures = [
                Measure(name="noise", value=found.before),
                Measure(name="noise under this cause", value=found.after, limit=most),
                Measure(name="log-likelihood gain", value=found.gain),
            ]
        evidence = Evidence(spot=search.inputs.worst_spot(exchanges[:1]), measures=measures)
        if is_framing and cause.change != NO_FAULT:
            evidence.prompts = framing.prompts(search, exchanges[0], cause)
        elif not is_framing:
            evidence.images = side_by_side(search, exchanges[0], cause)
        return Finding(
            id=cause.id,
            severity=cause.severity,
            blame=cause.blame,
            summary=cause.summary,
            fix=cause.fix,
            params={**cause.params, "gain": round(found.gain, 1)},
            exchanges=[exchange.id for exchange in exchanges],
            evidence=evidence,
        )


def _changes(search: SearchRound, exchange: Exchange, cause: Cause) -> bool:
    """Whether the model then gets other tokens or other pixels."""
    card = search.card
    assert card
    assert card.processor
    try:
        both = [prompt_with_images(card, exchange, each) for each in (search.current, search.current + cause.change)]
    except UnusableImage:
        return False
    return len({(ids, given and card.processor.digest(given)) for ids, given in both}) > 1
