"""From a cause that was found to its finding, with the evidence."""

from dataclasses import replace

import numpy as np

from gencheck.causes.families.intermittent import ID as INTERMITTENT
from gencheck.causes.families.intermittent import are_alike
from gencheck.causes.fitting import Suspect
from gencheck.causes.search import Search
from gencheck.records.finding import Evidence, Finding, Measure
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.measuring import noise_of
from gencheck.scorers.spots import worst_spot

_SHOWN_FROM_NATS, _SPOTTED_AMONG = 0.5, 3


def finding_of(search: Search, suspect: Suspect) -> Finding:
    cause, trials = suspect.cause, search.trials(without=[suspect])
    inputs, tried = trials.inputs, replace(cause, change=cause.on_some_replies or cause.change)
    spoiled = [exchange for exchange in trials.replies if exchange.id in cause.excludes]
    involved = spoiled or [e for e in trials.replies if not e.request.images or trials.changes(cause, e)]
    involved = involved or trials.replies
    found, with_it, summary = trials.compare(tried, involved), trials.current + tried.change, cause.summary
    for other in (dial.at(value).params for dial, value in suspect.same_effect.items()):
        if "field" in other and "field" in cause.params:
            summary += f" {other['field']} {other['value']} for {other['declared']} has the same effect."
    before, after = (inputs.choices(involved, each).agreement for each in (trials.current, with_it))
    if round(after - before, 3) > 0 and all(exchange.greedy for exchange in involved):
        summary += f" Given the same fault, the reference picks {after:.1%} of the engine's tokens; "
        summary += f"without it, {before:.1%}."
    measured = [exchange for exchange in involved if exchange in inputs.measured]
    limit = search.trials().inputs.calibration.warn_at if measured else None
    measures = [Measure(name="noise", value=noise_of(inputs, measured or involved), limit=limit)]
    if tried.change != NO_FAULT and not cause.change.cache_noise:
        measures[0].limit = None
        measures += [
            Measure(name="noise under this cause", value=noise_of(inputs, measured or involved, with_it), limit=limit),
            Measure(name="log-likelihood gain", value=found.gain),
        ]
    order = np.argsort(-found.by_reply, kind="stable")
    shown = [involved[index] for index in order if found.by_reply[index] > _SHOWN_FROM_NATS] or involved
    evidence = Evidence(
        spot=worst_spot(inputs, shown[:_SPOTTED_AMONG]),
        measures=measures,
        prompts=cause.prompts,
        fit=[] if isinstance(cause.params.get("value"), list) else cause.curve,
        by_layer=search.first_sift.by_layer() if cause.id == "layer" and search.first_sift else {},
        notes=list(cause.notes),
    )
    if suspect.family.illustrate:
        suspect.family.illustrate(trials, shown[0], tried, evidence)
    finding = Finding(
        id=cause.id,
        severity=cause.severity,
        blame=cause.blame,
        summary=summary,
        fix=cause.fix,
        params={**cause.params, "gain": round(found.gain, 1)},
        exchanges=[exchange.id for exchange in shown],
        evidence=evidence,
    )
    if not cause.on_some_replies:
        return finding
    sound = [e for e in trials.replies if e.id not in cause.excludes and any(are_alike(e, bad) for bad in spoiled)]
    if sound and not inputs.is_about_images and trials.compare(tried, sound).gain < -search.level.nats:
        return _intermittent(finding, len(spoiled), len(trials.replies))
    # The fault goes with the kind of prompt, or may well go with the kind of image.
    finding.evidence.notes.append(f"Not every {'image' if inputs.is_about_images else 'prompt'} is affected.")
    return finding


def _intermittent(finding: Finding, spoiled: int, replies: int) -> Finding:
    finding.evidence.seen, finding.evidence.out_of = spoiled, replies
    summary = f"{spoiled:,} of {replies:,} replies disagree with the model, and the others do not. In those: "
    params = {"value": round(spoiled / replies, 3), "cause": finding.id, "gain": finding.params.pop("gain")}
    changes = {"id": INTERMITTENT, "severity": "error", "summary": summary + finding.summary, "fix": ""}
    return finding.model_copy(update=changes | {"params": params | {"of_the_cause": finding.params}})
