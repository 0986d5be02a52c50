"""The search, on the main replies and on long prompts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from gencheck.causes.cause import Cause
from gencheck.causes.families.intermittent import ID as INTERMITTENT
from gencheck.causes.findings import finding_of
from gencheck.causes.fitting import Suspect
from gencheck.causes.search import Search
from gencheck.causes.table import FAMILIES, on_long_prompts
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Evidence, Finding
from gencheck.scorers.calibration import Whereabouts
from gencheck.scorers.hypothesis import changed_model
from gencheck.scorers.observations import Observations, distinct
from gencheck.stats.budget import LIKELIER, ROUNDS_OF_PROBES, Budget, Level
from gencheck.stats.thresholds import TOKENS_TO_SEARCH_ON_GREEDY

# An audit searches once, whatever its number of batches.
_LEVEL = Budget().level("cause", tests=ROUNDS_OF_PROBES)
_MOST_LAYERS_NAMED = 3


@dataclass(frozen=True)
class Diagnosis:
    inputs: Observations
    """Calibrated under the causes that were found."""
    findings: tuple[Finding, ...] = ()
    not_tried: tuple[str, ...] = ()
    sensitivity: dict[str, float] = field(default_factory=dict)
    is_settled: bool = True
    """False if more prompts could change it."""
    suspect_replies: tuple[Exchange, ...] = ()
    """They are over the limit and the others are not, so they are worth asking for again."""
    certain: tuple[Suspect, ...] = ()
    """The causes that a search on more prompts can start from."""
    hunches: tuple[Suspect, ...] = ()
    """The causes of some replies, which it has to find again."""
    has_tried_every_form: bool = False


def diagnose(
    inputs: Observations,
    deadline: float,
    listener: Listener,
    earlier: Diagnosis | None = None,
    *,
    is_last_round: bool,
    stuck: Collection[str] = (),
) -> Diagnosis:
    """`earlier` is that of the round of probes before. The replies that are `stuck` tell no cause."""
    # Temperature and noise have the same form, so sampled replies serve when there are too few greedy ones.
    has_greedy = len(inputs.choices(inputs.greedy)) >= TOKENS_TO_SEARCH_ON_GREEDY
    has_greedy &= not inputs.calibration.uses_chosen_logprobs
    replies = inputs.measured if has_greedy or inputs.calibration.uses_logprobs else distinct(inputs.main_replies)
    replies = [exchange for exchange in replies if exchange.id not in stuck]
    search = Search(inputs, replies, FAMILIES, _LEVEL, deadline, listener, can_ask_for_more=not is_last_round)
    if earlier and inputs.calibration.uses_logprobs and earlier.inputs.calibration.uses_logprobs:
        search.found, search.has_tried_every_form = list(earlier.certain), earlier.has_tried_every_form
    search.hunches = earlier.hunches if earlier else ()
    named = [each for each in search.run().found if not each.cause.is_unconfirmed]
    findings = sorted((finding_of(search, each) for each in named), key=lambda made: -made.params["gain"])
    announced = {finding.id for finding in earlier.findings} if earlier else ()
    for finding in (finding for finding in findings if finding.id not in announced):
        listener.found(finding)
    share = next((finding.params["value"] for finding in findings if finding.id == INTERMITTENT), 0.0)
    search.found = named  # A reply whose cause was not confirmed is judged as it is.
    trials = search.trials()
    if search.rivals and not trials.is_over:
        findings.append(_between_rivals(search))
    is_uneven = trials.is_over and not search.is_as_near_as_it_gets and trials.excess.uneven_nats > LIKELIER.nats
    # A fault in some replies may go with their prompts, until those are asked again.
    partly = {name for each in named if each.cause.on_some_replies and not share for name in each.cause.excludes}
    suspects = [exchange for exchange in replies if exchange.id in partly] * (not earlier) + trials.off * is_uneven
    calibration, sifted = trials.inputs.calibration, search.latest_sift
    has_a_fault = trials.is_over or any(finding.severity == "error" for finding in findings)
    is_marginal = calibration.noise > calibration.warn_at and not trials.is_over
    return Diagnosis(
        search.explained.knowing(whereabouts=_whereabouts(search), intermittent_share=share),
        tuple(findings),
        tuple(_not_tried(search)),
        sifted.sensitivity(search.level_of_each) if sifted and not (search.untried or has_a_fault) else {},
        is_settled=bool(search.untried) or not (search.wants_more_prompts or is_marginal or is_uneven),
        suspect_replies=tuple(suspects),
        certain=tuple(search.guessed),
        hunches=tuple(
            replace(each, cause=replace(each.cause, change=change, on_some_replies=None, excludes=frozenset()))
            for each in named
            if (change := each.cause.on_some_replies)
        ),
        has_tried_every_form=search.has_tried_every_form and not (search.rivals or is_uneven or partly),
    )


def _between_rivals(search: Search) -> Finding:
    summary = "The engine differs from the model in one way on many prompts, but several causes fit that alike."
    evidence = Evidence(notes=[f"Perhaps: {cause.summary}" for cause in search.rivals])
    ids = [exchange.id for exchange in search.trials().exchanges]
    params = {"position": 0, "layers": _whereabouts(search).layers}
    return Finding(
        id="unexplained",
        severity="warning",
        blame="unknown",
        summary=summary,
        params=params,
        exchanges=ids,
        evidence=evidence,
    )


def _whereabouts(search: Search) -> Whereabouts:
    sifted = search.first_sift
    leads = [dial.at(*values) for dial, values in sifted.leads(search.level_of_each)] if sifted else []
    causes = search.rivals or [*search.guesses[:1], *leads]
    layers = [
        layer for cause in causes for name in ("layer", "other_layer") if (layer := cause.params.get(name)) is not None
    ]
    notes = [f"Perhaps: {cause.summary}" for cause in search.rivals]
    notes += [f"This comes closest, but does not settle it: {cause.summary}" for cause in search.guesses[:1]]
    by_layer = sifted.by_layer() if sifted else {}
    return Whereabouts(sorted(list(dict.fromkeys(layers))[:_MOST_LAYERS_NAMED]), by_layer, notes)


def _not_tried(search: Search) -> list[str]:
    reference, untried = search.inputs.reference, ", ".join(family.name for family in search.untried)
    notes = [f"the time ran out before {untried}"] * bool(untried)
    if not reference.block_changes:
        notes.append("RoPE values, attention windows, layers and config fields need a local model that can be altered")
    elif not reference.can(changed_model(window=8)):
        notes.append("attention windows and KV caches cannot be altered in this architecture")
    if search.lacks_slopes and not search.first_sift:
        notes.append("no backward pass could be made, so only a large fault in the forward pass would be named")
    if not reference.has_logits:
        notes.append("penalties need the reference's own logits")
    if len({exchange.request.text for exchange in search.replies}) == 1:
        notes.append("a cause is named only if a second prompt confirms it")
    return notes


def cause_on_long_prompts(
    inputs: Observations, replies: Sequence[Exchange], sizes: Sequence[int], limit: float, level: Level
) -> Cause | None:
    """For a fault that only long prompts show. `limit` is what the engine's own noise allows there."""
    calibration = replace(inputs.calibration, precision_limit=limit)
    search = Search(replace(inputs, _calibration=calibration), replies, on_long_prompts(sizes), level).run()
    return next((each.cause for each in search.found if not each.cause.is_unconfirmed), None)
