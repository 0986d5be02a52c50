"""The prompt cache: cold, repeated, extended, with a middle part removed, and after an aborted stream."""

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, answered_by, finding, require_low_noise
from gencheck.checks.prober import Probe, Prober, Recipe
from gencheck.checks.recall import Recall
from gencheck.records.finding import Measure
from gencheck.records.request import Request
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.judge_input import JudgeInput
from gencheck.stats.noise import overall_noise

NAME = "cache"

_TOKENS = 28
_COLD, _ABORTED, _AFTER_AN_ABORT = "cold", "aborted", "after an aborted stream"


def probes(recipe: Recipe) -> list[Probe]:
    made = []
    for _ in range(3 if recipe.deep else 1):
        recall = Recall(recipe.random, items=9, unique=not recipe.is_for_a_baseline)
        sentences = recall.sentences(5)
        others = "\n".join([recall.lines[0], *prompts.numbered_list(recipe.random, 9)[1:]])
        texts = {
            _COLD: recall.prompt(3),
            "repeated": recall.prompt(3),
            "extended": recall.prompt(5),
            "with a middle part removed": recall.opening + " ".join(sentences[3:]) + recall.question,
            "with a middle part changed": recall.prompt(3).replace("\n".join(recall.lines), others),
            "with another ending": recall.body(4) + " The next morning,",
        }
        requests = {name: Request.raw(text, temperature=0, max_tokens=_TOKENS) for name, text in texts.items()}
        requests[_ABORTED] = requests["with another ending"].but(stream=True, abort_after=3)
        requests[_AFTER_AN_ABORT] = requests["extended"]
        made += [Probe(name, request) for name, request in requests.items()]
    return made


def ask(prober: Prober) -> None:
    if prober.info.slow_to_launch:
        raise Skip("a script keeps no cache between launches")
    planned = prober.planned(NAME, probes)
    route = prober.with_neutral_settings(planned[0].request).route
    kept = [p for p in planned if prober.info.can("stream", route=route) or p.name not in (_ABORTED, _AFTER_AN_ABORT)]
    prober.send(NAME, [Probe(probe.name, prober.with_neutral_settings(probe.request, route)) for probe in kept])


def judge(inputs: JudgeInput) -> Judgement:
    exchanges = [exchange for exchange in answered_by(inputs, NAME) if not exchange.request.abort_after]
    require_low_noise(inputs)
    cold = [exchange for exchange in exchanges if exchange.probe == _COLD]
    warm = [exchange for exchange in exchanges if exchange.probe != _COLD]
    level = inputs.budget.level(NAME, tests=len(warm) + 2)
    if not cold or not warm:
        raise Skip("the engine did not answer both with a cold cache and with a warm one")
    if inputs.exceeds_noise(cold, level):
        raise Inconclusive("the engine is wrong on its prompt even with a cold cache")
    bad = [exchange for exchange in warm if inputs.exceeds_noise([exchange], level)]
    checked = f"{len(warm)} requests that share a prefix with an earlier one"
    if not bad and not inputs.exceeds_noise(warm, level):
        return Judgement(checked)
    involved = bad or warm
    when = ", ".join(dict.fromkeys(exchange.probe for exchange in bad)) or "reused"
    scale = overall_noise(inputs.choices(involved))
    problem = finding(
        "cache",
        f"The engine is right on a new prompt, but wrong when it comes again ({when}).",
        [*involved, *cold],
        spot=inputs.worst_spot(involved),
        measures=[Measure(name="noise with a warm cache", value=scale, limit=inputs.calibration.tolerance)],
        value=round(scale, 3),
    )
    return Judgement(checked, [problem])


CHECK = Check(NAME, ("cache",), judge, ask, probes=probes)
