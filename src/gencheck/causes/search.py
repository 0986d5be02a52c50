"""The search for causes: sift, fit the best, confirm the winner, and search again on top of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse, groupby

from gencheck.causes.cause import Cause, Dial, Family
from gencheck.causes.confirming import Finalist, advantage, finalists_of, inflation_by_twins, left_by_the_fit, ranked
from gencheck.causes.fitting import Suspect, fit, fitted_together, helpful, race
from gencheck.causes.sifting import Sifted, sift
from gencheck.causes.trials import OutOfTime, Trials
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.measuring import noise_of, under
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import LIKELIER, WORTH_MORE_PROBES, Level
from gencheck.stats.thresholds import (
    LEAST_EFFECT,
    MOST_CAUSES,
    MOST_LEFT_BY_A_LIKENESS,
    NOISE_FLOOR,
    WEIGHT_OF_SHARED_ERRORS,
)

# These only size the work.
_TOKENS_TO_FIT_ON, _MOST_LEADS = 480, 3


@dataclass
class Search:
    inputs: Observations
    """Under what is known beforehand."""
    replies: Sequence[Exchange]
    families: Sequence[Family]
    level: Level
    """For all that is tried, together."""
    deadline: float = math.inf
    listener: Listener = field(default_factory=Listener)
    can_ask_for_more: bool = False
    found: list[Suspect] = field(default_factory=list)
    has_tried_every_form: bool = False
    hunches: Sequence[Suspect] = ()
    """They are tried first."""

    def __post_init__(self) -> None:
        self.wants_more_prompts = False
        self.untried: list[Family] = []
        self.guesses: list[Cause] = []
        """They gain, but do not settle it."""
        self.rivals: list[Cause] = []
        """One of them is the cause, and the replies do not tell which."""
        self.lacks_slopes = False
        self.left_over = frozenset[str]()
        """Replies that a cause explains only in part. They are not judged further."""
        self._tests, self._has_looked_widely = 0, False
        self._trials: dict[object, Trials] = {}
        self._sifted: dict[object, Sifted | None] = {}
        self._dials: dict[Dial, Family] | None = None

    def run(self) -> "Search":
        try:
            self.untried = list(self.families)
            while self._take_a_fact() or (len(self.guessed) < MOST_CAUSES and self._take_the_best_cause()):
                self.untried = list(self.families)
            self.untried = []
        except OutOfTime:
            pass
        self.has_tried_every_form |= self._has_looked_widely
        self.deadline, self._trials = math.inf, {}  # What is left is to weigh what was found.
        self._drop_what_is_not_needed()
        self._drop_what_does_not_settle_it()
        self.found = [*self.found, *self._symptoms()]
        if (
            any(each.cause.is_likeness and each.cause.severity == "error" for each in self.found)
            and self.trials().is_over
        ):
            self.left_over = frozenset(exchange.id for exchange in self.trials().replies)
        elif self.is_as_near_as_it_gets:
            self.left_over = frozenset(exchange.id for exchange in self.trials().off)
        return self

    def trials(self, without: Sequence[Suspect] = ()) -> Trials:
        causes = [each.cause for each in self.found if each not in without]
        hypothesis = sum((cause.change for cause in causes), self.inputs.hypothesis)
        excluded = self.inputs.excluded.union(*(cause.excludes for cause in causes))
        if (key := (hypothesis, excluded)) not in self._trials:
            self._trials[key] = Trials(under(self.inputs, *key), self.replies, self.deadline)
        return self._trials[key]

    @property
    def explained(self) -> Observations:
        """Under the causes that were found."""
        inputs = self.trials().inputs
        return under(inputs, inputs.hypothesis, inputs.excluded | self.left_over) if self.left_over else inputs

    @property
    def is_as_near_as_it_gets(self) -> bool:
        """A cause has made the model chaotic, and explains most replies. No other could be told from the chaos."""
        trials = self.trials()
        return trials.inputs.calibration.is_chaotic and not trials.is_mostly_over

    @property
    def latest_sift(self) -> Sifted | None:
        return next(reversed(self._sifted.values()), None)

    @property
    def first_sift(self) -> Sifted | None:
        return next(iter(self._sifted.values()), None)

    @property
    def level_of_each(self) -> Level:
        return self.level.shared_by(len(self._dials or ()) + self._tests)

    @property
    def guessed(self) -> list[Suspect]:
        return [each for each in self.found if not each.cause.is_reported and not each.cause.excludes]

    def _take_a_fact(self) -> bool:
        trials, taken = self.trials(), {each.family for each in self.found}
        for family in (family for family in self.families if family not in taken and trials.replies):
            for cause in family.facts(trials):
                self.found.append(Suspect(cause, family))
                return True
        return False

    def _all_dials(self, trials: Trials) -> dict[Dial, Family]:
        if self._dials is None:
            self._dials = {dial: family for family in self.families for dial in family.dials(trials)}
        taken = {dial for each in self.found for dial in (each.dial, *each.alike)}
        return {dial: family for dial, family in self._dials.items() if dial not in taken}

    def _sifted_alike(self, suspect: Suspect) -> Suspect:
        """Under RMSNorm, for one, a larger embedding is the same as smaller residuals."""
        sifted = self.first_sift
        return replace(suspect, alike=sifted.alike(suspect.dial)) if sifted and suspect.dial else suspect

    def _like(self, suspect: Suspect) -> list[Suspect]:
        values = self._sifted_alike(suspect).same_effect
        return [
            Suspect.at(family, dial, values[dial]) for dial, family in (self._dials or {}).items() if dial in values
        ]

    def _plainness(self, suspect: Suspect) -> tuple[int, int]:
        dials = list(self._dials or ())
        return self.families.index(suspect.family), dials.index(suspect.dial) if suspect.dial else -1

    def _sift(self, trials: Trials) -> Sifted | None:
        if (key := (trials.current, frozenset(exchange.id for exchange in trials.exchanges))) not in self._sifted:
            dials = self._all_dials(trials)
            self._sifted[key] = sift(trials, list(dials))
            self.lacks_slopes |= bool(dials) and not self._sifted[key]
        return self._sifted[key]

    def _take_the_best_cause(self) -> bool:
        trials = self.trials()
        if not trials.exchanges or self.is_as_near_as_it_gets:
            return False
        self.listener.stage("Looking for a cause")
        finalists: list[Finalist] = []
        for number, (entrants, leads) in enumerate(self._waves(trials)):
            new = self._finalists(trials, entrants, leads, is_first_wave=not number)
            finalists = ranked([*finalists, *filterfalse(self._is_a_remainder, new)])
            if finalists and self._is_promising(trials, finalists):
                if self._leaves_nothing(trials, finalists):
                    break
            elif not (trials.is_over or (trials.is_suspect and not number)):
                break
        self._has_looked_widely |= not self.found and trials.is_suspect
        best = self._confirmed(trials, finalists) if finalists else None
        if best:
            self._accept(trials, best)
        return bool(best)

    def _is_promising(self, trials: Trials, finalists: list[Finalist]) -> bool:
        inflation = 1.0 if trials.is_over else self._inflation(trials, finalists)
        return finalists[0].stands_out(self.level_of_each, inflation)

    def _after(self, trials: Trials, finalists: list[Finalist]) -> Iterator[Trials]:
        """Under the best. Then under the runner-up too, if that is a second fault and no mere likeness of the first."""
        best, *others = finalists
        yield (after := trials.under(best.suspect.cause, best.exchanges))
        others = [each for each in others if each.stands_out(self.level_of_each) and not each.suspect.cause.noise]
        if not others or best.suspect.cause.noise:
            return
        pair = [best.suspect, others[0].suspect]
        if after.compare(pair[1].cause, best.exchanges).share > others[0].found.share / 2:
            pair = fitted_together(trials, pair, _TOKENS_TO_FIT_ON) if all(each.dial for each in pair) else pair
            yield trials.under(pair[0].cause, best.exchanges).under(pair[1].cause, best.exchanges)

    def _inflation(self, trials: Trials, finalists: list[Finalist]) -> float:
        """By which chance could have swollen the best's gain. Each step costs replays, so it is taken if it counts."""
        best, level, sifted = finalists[0], self.level_of_each, self._sift(trials)
        inflation = sifted.leans.usual_square if sifted and not trials.is_over else 1.0
        for after in self._after(trials, finalists) if sifted and best.stands_out(level, inflation) else ():
            # Chance does not bring the noise down so far. A cache only raises the limit, which shows nothing.
            if trials.is_over and after.is_explained and not best.suspect.cause.noise:
                return 1.0
            inflation = left.leans.inflation if (left := self._sift(after)) else inflation
            if best.stands_out(level, inflation):
                break
        return inflation_by_twins(trials, best, inflation) if best.stands_out(level, inflation) else inflation

    def _leaves_nothing(self, trials: Trials, finalists: list[Finalist]) -> bool:
        """No other form could then be the better one. Where the precision is unknown, only the slopes can tell."""

        def is_nothing(after: Trials) -> bool:
            if trials.inputs.is_about_images and trials.is_mostly_over and not after.is_mostly_over:
                return True  # A few images that stay off have a fault of their own kind, which is searched for next.
            if after.is_explained or after.is_over or trials.inputs.calibration.basis != "assumed":
                return after.is_explained
            return bool((sifted := self._sift(after)) and not sifted.leads(self.level_of_each))

        return any(map(is_nothing, self._after(trials, finalists)))

    def _waves(self, trials: Trials) -> Iterator[tuple[list[Suspect], list[Suspect]]]:
        """The forms to be raced, and the dials that the slopes lead to."""
        likely = [Suspect(cause, family) for family in self.families for cause in family.likely(trials)]
        hunches = [] if self.guessed else list(self.hunches)
        if trials.is_over and not trials.inputs.calibration.uses_logprobs:  # The slopes of tokens seldom lead to it.
            likely += self._entrants(trials, [family for family in self.families if family.is_common])
        yield likely + hunches, self._leads(trials) if trials.is_over or not trials.is_suspect else []
        if self.has_tried_every_form and not self.guessed and trials.is_suspect:
            yield [], self._leads(trials)
            return
        leads, dials = self._leads(trials) if trials.is_suspect else [], self._all_dials(trials)
        families = [family for family in self.families if not (family.is_tried_once and self.guessed)]
        for _, members in groupby(sorted(families, key=lambda family: family.wave), lambda family: family.wave):
            wave = list(members)
            self.listener.stage(f"Looking for a cause: {wave[0].name if len(wave) == 1 else 'trying every kind'}")
            own = {dial: family for dial, family in dials.items() if family in wave}
            # No grid covers several values, so those are fitted in any case.
            leads += [Suspect.at(family, dial, dial.nearby) for dial, family in own.items() if dial.declared[1:]]
            yield self._entrants(trials, wave), leads
            self.untried, leads = [family for family in self.untried if family not in wave], []

    def _entrants(self, trials: Trials, families: list[Family]) -> list[Suspect]:
        forms = [Suspect(cause, family) for family in families for cause in family.forms(trials)]
        dials = {dial: family for dial, family in self._all_dials(trials).items() if family in families}
        return forms + [Suspect.at(family, dial, each) for dial, family in dials.items() for each in dial.coarse]

    def _leads(self, trials: Trials) -> list[Suspect]:
        if not (sifted := self._sift(trials)) or not self._could_gain_enough(trials):
            return []
        dials = self._all_dials(trials)
        # The slopes of a large fault mislead, and those of tokens rest on a few near ties. So they only rank the dials.
        if trials.is_over or not trials.inputs.calibration.uses_logprobs:
            leads = [(dial, values) for dial, values in sifted.leads(Level(0.5)) if dial in dials]
            by_family = groupby(sorted(leads, key=lambda lead: dials[lead[0]].name), lambda lead: dials[lead[0]])
            return [Suspect.at(family, *lead) for family, own in by_family for lead in list(own)[: _MOST_LEADS - 1]]
        leads = sifted.leads(Level(WORTH_MORE_PROBES).shared_by(len(sifted.dials)), self._left_by_fits)
        leads = [(dial, values) for dial, values in leads if dial in dials]
        is_by_chance = sifted.leans.usual_square < WEIGHT_OF_SHARED_ERRORS and not sifted.leads(self.level_of_each)
        if leads and is_by_chance and self.can_ask_for_more and not trials.is_suspect:
            self.wants_more_prompts = True
            return []
        return [Suspect.at(dials[dial], dial, values) for dial, values in leads[:_MOST_LEADS]]

    def _could_gain_enough(self, trials: Trials) -> bool:
        """Tokens that are nearly all the reference's first choice leave too little to gain."""
        _, observed, (logits,) = trials.table(trials.exchanges)
        most = -observed.likelihood(logits).values.sum()
        return bool(
            (observed.has_logprobs | observed.has_chosen_logprob).any() or most > self.level_of_each.deviations**2 / 2
        )

    def _finalists(
        self, trials: Trials, entrants: list[Suspect], leads: list[Suspect], *, is_first_wave: bool
    ) -> list[Finalist]:
        entrants = [each for each in entrants if trials.can(each.cause.replayed)]
        self._tests += len(entrants)
        least = self._least_share(trials)
        best = race(trials, entrants, least)
        turned = {each.dial for each in best}
        leads = [each for each in leads if each.dial not in turned or not trials.is_over]
        if trials.is_over:
            # At first only a lead that may settle it is followed, since the race has better ones for a large fault.
            calibration, suspects = trials.inputs.calibration, self._with_their_like(trials, best + leads)
            to_settle = 1 - (calibration.warn_at / max(calibration.noise, calibration.warn_at)) ** 2
            return finalists_of(trials, fit(trials, suspects, _TOKENS_TO_FIT_ON, to_settle / 2 * is_first_wave))
        best = [each for each in fit(trials, best, _TOKENS_TO_FIT_ON) if self._share_of(trials, each) > least]
        best = list({each.dial or each: each for each in (*leads, *best)}.values())
        return finalists_of(trials, fit(trials, self._with_their_like(trials, best), math.inf, least))

    def _share_of(self, trials: Trials, suspect: Suspect) -> float:
        return trials.compare(suspect.cause, trials.sample(suspect.cause, _TOKENS_TO_FIT_ON)).share

    def _least_share(self, trials: Trials) -> float:
        """Of the squared noise: what a cause has to explain to have any chance."""
        sifted = self.latest_sift if not trials.is_over else None
        if not sifted:
            return 0.0
        return self.level_of_each.deviations**2 * sifted.leans.usual_square / sifted.leans.freedom / 2

    def _with_their_like(self, trials: Trials, suspects: list[Suspect]) -> list[Suspect]:
        """With the forms that look like a dial. Of dials with the same effect, only the plainest is fitted."""
        plainest = [min([each, *self._like(each)], key=self._plainness) for each in suspects]
        forms = [Suspect(cause, each.family) for each in suspects if each.dial for cause in each.dial.siblings()]
        forms = [each for each in forms if trials.can(each.cause.replayed)]
        if trials.is_over:  # Far from the declared values, dials that were alike may differ.
            plainest += suspects
        else:  # They would take the fit's many tokens, and most are far too large a change.
            forms = helpful(trials, forms)
        return list({each.dial or each.cause.replayed: each for each in (*forms, *plainest)}.values())

    def _confirmed(self, trials: Trials, finalists: list[Finalist]) -> Suspect | None:
        (best, *others), worth_more = finalists, Level(WORTH_MORE_PROBES).shared_by(len(self._dials or ()))
        if not best.stands_out(worth_more):
            return None
        if self._may_only_flip_ties(trials, best.suspect):
            self.wants_more_prompts = True
            return None
        cause, after = best.suspect.cause, trials.under(best.suspect.cause, best.exchanges)
        inflation = self._inflation(trials, finalists)
        if not best.stands_out(self.level_of_each, inflation):
            # More prompts do not thin out the errors that they share.
            self.wants_more_prompts |= best.stands_out(worth_more, inflation**2)
            self.guesses += [cause] * trials.is_over
            return None
        if not (best.holds_on_other_prompts or cause.is_counted or cause.severity == "info"):
            self.wants_more_prompts = True
            if best.prompts > 1 or after.is_over:
                return None
            ids = frozenset(exchange.id for exchange in best.exchanges)
            return replace(best.suspect, cause=replace(cause, change=NO_FAULT, excludes=ids, is_unconfirmed=True))
        if trials.inputs.is_about_images and best.holds_on_other_prompts:  # One image's own fault is no rival.
            others = [each for each in others if each.prompts > 1]
        alike = [each for each in others if self._are_alike(trials, best, each)]
        close = [each for each in others if advantage(trials, best, each).gain / inflation < LIKELIER.nats]
        if rivals := [each for each in close if each not in alike]:
            self.wants_more_prompts, self.rivals = True, [each.suspect.cause for each in (best, *rivals)]
            return None
        chosen, sifted = min((each.suspect for each in (best, *alike)), key=self._plainness), self.first_sift
        leaves = left_by_the_fit(best, sifted.likeness(chosen.dial)) if sifted and chosen.dial else {}
        return replace(self._sifted_alike(chosen), leaves=leaves)

    def _may_only_flip_ties(self, trials: Trials, suspect: Suspect) -> bool:
        """Any small change gains by flipping the nearest routing ties, as the engine did. A slope flips none."""
        inputs = trials.inputs
        if trials.is_suspect or not (inputs.reference.has_experts and inputs.calibration.uses_logprobs):
            return False
        sifted = self._sift(trials)
        return bool(
            sifted and suspect.dial in sifted.dials and suspect.dial not in dict(sifted.leads(self.level_of_each))
        )

    @property
    def _left_by_fits(self) -> dict[Dial, float]:
        return {dial: sum(each.leaves.get(dial, 0) for each in self.found) for dial in self._dials or ()}

    def _is_a_remainder(self, finalist: Finalist) -> bool:
        """What the value of an earlier cause is off by must not pass for a further cause."""
        left = self._left_by_fits.get(finalist.suspect.dial, 0) if finalist.suspect.dial else 0
        return bool(left) and finalist.found.share < left + LEAST_EFFECT**2

    def _are_alike(self, trials: Trials, best: Finalist, other: Finalist) -> bool:
        if other.suspect.dial in [each.dial for each in self._like(best.suspect)]:
            return other.found.share > (1 - LEAST_EFFECT) * best.found.share
        ahead = advantage(trials, best, other)
        # A fitted value may just fall short. A form that leaves more of the noise is another cause, however near.
        return ahead.effect < NOISE_FLOOR and (bool(other.suspect.values) or ahead.share < LEAST_EFFECT**2)

    def _accept(self, trials: Trials, suspect: Suspect) -> None:
        self.found.append(self._on_the_replies_that_have_it(trials, suspect))
        turned = [each for each in self.guessed if each.dial]
        if len(turned) > 1:
            without = self.trials(without=turned)
            refitted = fitted_together(without, turned, _TOKENS_TO_FIT_ON if without.is_over else math.inf)
            self.found = [dict(zip(turned, refitted, strict=True)).get(each, each) for each in self.found]
        for place, each in enumerate(self.found):
            if each.cause.refit and (cause := each.cause.refit(self.trials(without=[each]))):
                self.found[place] = replace(each, cause=cause)

    def _on_the_replies_that_have_it(self, trials: Trials, suspect: Suspect) -> Suspect:
        """One replica may have the fault, or one kind of image. The other replies are then judged without it."""
        cause = suspect.cause
        if len(trials.off) in (0, len(trials.replies)) or cause.excludes or cause.noise or cause.change.hidden_penalty:
            return suspect
        changed = [exchange for exchange in trials.replies if trials.changes(cause, exchange)]
        gains = trials.compare(cause, changed).by_reply
        spoiled = [
            exchange for exchange, gain in zip(changed, gains, strict=True) if gain > 0 or exchange in trials.off
        ]
        sound = [exchange for exchange in changed if exchange not in spoiled]
        if not sound or not trials.under(cause, sound).is_over or Trials(trials.inputs, sound).is_mostly_over:
            return suspect
        if trials.under(cause, spoiled).is_mostly_over:
            return suspect
        ids = frozenset(exchange.id for exchange in spoiled)
        return replace(suspect, cause=replace(cause, change=NO_FAULT, excludes=ids, on_some_replies=cause.change))

    def _drop_what_is_not_needed(self) -> None:
        for each in self.guessed[::-1]:
            trials = self.trials(without=[each])
            if not finalists_of(trials, [each])[0].stands_out(self.level_of_each):
                self.found.remove(each)

    def _drop_what_does_not_settle_it(self) -> None:
        """If the noise stays over its limit, they are guesses. Replies that a symptom accounts for do not count."""
        symptoms = self._symptoms() if self.guessed else []
        self.found += symptoms
        dropped = [each for each in self.guessed if not self._settles(each)]
        self.guesses = [*(each.cause for each in dropped), *self.guesses]
        self.found = [each for each in self.found if each not in (*dropped, *symptoms)]

    def _settles(self, suspect: Suspect) -> bool:
        trials, without = self.trials(), self.trials(without=[suspect])
        changed = [exchange for exchange in trials.replies if without.changes(suspect.cause, exchange)]
        if not Trials(trials.inputs, changed).is_mostly_over:
            return True
        if suspect.cause.is_counted and not suspect.cause.is_likeness:  # What a likeness leaves is not its doing.
            return any(each.cause.is_likeness and self._settles(each) for each in self.guessed)
        before, after = (noise_of(each.inputs, changed) for each in (without, trials))
        return suspect.cause.is_likeness and after < MOST_LEFT_BY_A_LIKENESS * before

    def _symptoms(self) -> list[Suspect]:
        kept, self.found = self.found, list(self.found)
        for family in self.families:
            if (trials := self.trials()).replies:
                causes = family.symptoms(trials, [each.cause for each in self.found])
                self.found += [Suspect(replace(cause, is_reported=True), family) for cause in causes]
        symptoms, self.found = self.found[len(kept) :], kept
        return symptoms
