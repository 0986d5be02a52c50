"""For garbage that is the model's own doing: how often the reference writes it too, and settings that avoid it."""

import time
from collections.abc import Sequence

from gencheck.checks.defects.replies import defect_in
from gencheck.checks.text import unlikely_stretch
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.request import Request
from gencheck.scorers.local import LocalScorer
from gencheck.scorers.observations import Observations

_SAMPLES = 8
_LONGEST = 512
_MOST_SECONDS = 180
_GARBAGE = ("salad", "broken-text", "leaked-token", "loop")


def study(inputs: Observations, findings: Sequence[Finding], deadline: float, listener: Listener) -> None:
    by_id = {exchange.id: exchange for exchange in inputs.exchanges}
    scorer, deadline = inputs.scorer, min(deadline, time.monotonic() + _MOST_SECONDS)
    candidates = [f for f in findings if f.blame == "model" and f.id in _GARBAGE and f.exchanges[0] in by_id]
    sampled = [f for f in candidates if not ((first := by_id[f.exchanges[0]]).greedy or first.request.images)]
    if not sampled or not isinstance(scorer, LocalScorer):
        return
    finding = max(sampled, key=lambda candidate: len(candidate.exchanges))
    exchange = by_id[finding.exchanges[0]]
    request, defect = exchange.request, defect_in(exchange)
    if request.settings.temperature is None:
        request = request.but(temperature=round(finding.evidence.measures[0].value, 2))
    length = min(exchange.token_limit or _LONGEST, _LONGEST, defect.start // 2 + 96 if defect else _LONGEST)

    def count_garbage(trial: Request) -> int | None:
        listener.stage("Sampling from the reference, to see whether it writes garbage too")
        if (replies := scorer.sample(trial, _SAMPLES, length, deadline)) is None:
            return None
        drawn = [Exchange(id="drawn", request=trial, reply=reply) for reply in replies]
        pairs = zip(drawn, scorer.score(drawn), strict=True)
        return sum(bool(defect_in(own) or (scores and unlikely_stretch(scorer, scores))) for own, scores in pairs)

    if (count := count_garbage(request)) is None:
        finding.evidence.notes.append("There was no time to sample from the reference itself.")
        return
    finding.params["reference_derails"] = count / _SAMPLES
    finding.evidence.notes.append(
        f"At the same settings the reference writes garbage in {count} of {_SAMPLES} ({length} tokens each)."
    )
    for settings in _calmer(request, finding.id):
        if count_garbage(request.but(**settings)) == 0:
            words = ", ".join(f"{name} {value:g}" for name, value in settings.items())
            finding.params["safe_settings"] = settings
            finding.fix = (
                f"This is no fault of the engine. With {words}, the reference wrote garbage in none of {_SAMPLES}."
            )
            return


def _calmer(request: Request, finding_id: str) -> list[dict[str, float]]:
    heat = request.settings.temperature or 1.0
    if finding_id == "loop":
        return [{"repetition_penalty": 1.1}, {"repetition_penalty": 1.2, "temperature": max(heat, 0.8)}]
    return [{"temperature": min(heat, 0.8), "top_p": 0.8}, {"temperature": min(heat, 0.5), "top_p": 0.7}]
