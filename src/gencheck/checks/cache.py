"""The prompt cache: cold, repeated, extended, with a middle part removed, and after an aborted stream."""

from gencheck.checks import prompts
from gencheck.checks.base import Check, Judgement, Skip, answered_by, finding, require_sound_basics
from gencheck.checks.probing import Probe, Probing
from gencheck.checks.recall import Recall
from gencheck.records.finding import Measure
from gencheck.records.request import Request
from gencheck.scorers.evidence import Evidence
from gencheck.stats.noise import overall_noise

NAME = "cache"

_TOKENS = 28
_COLD = "cold"


def ask(probing: Probing) -> None:
    if probing.info.slow_to_launch:
        raise Skip("a script keeps no cache between launches")
    random = probing.random(NAME)
    for _ in range(3 if probing.deep else 1):
        recall = Recall(random, items=9, unique=True)
        sentences = recall.sentences(5)
        others = "\n".join([recall.lines[0], *prompts.numbered_list(random, 9)[1:]])
        texts = {
            _COLD: recall.prompt(3),
            "repeated": recall.prompt(3),
            "extended": recall.prompt(5),
            "with a middle part removed": recall.opening + " ".join(sentences[3:]) + recall.question,
            "with a middle part changed": recall.prompt(3).replace("\n".join(recall.lines), others),
            "with another ending": recall.body(4) + " The next morning,",
        }
        requests = {
            name: probing.spelled_out(Request.raw(text, temperature=0, max_tokens=_TOKENS))
            for name, text in texts.items()
        }
        probes = [Probe(name, request) for name, request in requests.items()]
        if probing.info.can("stream", route=requests[_COLD].route):
            probes.append(Probe("aborted", requests["with another ending"].but(stream=True, abort_after=3)))
            probes.append(Probe("after an aborted stream", requests["extended"]))
        probing.send(NAME, probes)


def judge(evidence: Evidence) -> Judgement:
    exchanges = [exchange for exchange in answered_by(evidence, NAME) if not exchange.request.abort_after]
    require_sound_basics(evidence)
    cold = [exchange for exchange in exchanges if exchange.probe == _COLD]
    warm = [exchange for exchange in exchanges if exchange.probe != _COLD]
    if not cold or evidence.misfits(cold):
        raise Skip("the engine is wrong on this prompt even with a cold cache")
    bad = [exchange for exchange in warm if evidence.misfits([exchange])]
    checked = f"{len(warm)} requests that share a prefix with an earlier one"
    if not bad and not evidence.misfits(warm):
        return Judgement(checked)
    involved = bad or warm
    when = ", ".join(dict.fromkeys(exchange.probe for exchange in bad)) or "reused"
    scale = overall_noise(evidence.choices(involved))
    problem = finding(
        "cache",
        f"The engine is right on a new prompt, but wrong when it comes again ({when}).",
        [*involved, *cold],
        spot=evidence.worst_spot(involved),
        measures=[Measure(name="noise with a warm cache", value=scale, limit=evidence.tolerance)],
        value=round(scale, 3),
    )
    return Judgement(checked, [problem])


CHECK = Check(NAME, ("cache",), judge, ask)
