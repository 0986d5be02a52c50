"""The main replies through the engine's other paths: read as a prompt, and alone if they had been in a batch."""

from collections.abc import Sequence
from dataclasses import replace

from gencheck.checks.base import Check, Judgement, answered_by, finding, require_low_noise, require_steady_replies
from gencheck.checks.main_probes import NAME as MAIN
from gencheck.checks.prober import Probe, Prober
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import CONTROL, OVERLAPPED, Exchange
from gencheck.records.finding import Finding, Measure, Severity
from gencheck.records.request import Request, Settings
from gencheck.records.skips import Skip
from gencheck.scorers.controls import OF_CHECK
from gencheck.scorers.hypothesis import NO_FAULT, Hypothesis
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.measuring import without_routing_ties
from gencheck.scorers.observations import Observations
from gencheck.stats.budget import LIKELIER, Level
from gencheck.stats.excess import excess
from gencheck.stats.mismatch import MOST_LOGPROBS, mismatch_of

PREFILL, ALONE = "prefill", "alone"

_REPLIES, _TOKENS, _LONGEST_PROMPT = 8, 12, 128
_TOKENS_ONE_BY_ONE = 4


def for_this_engine(engine: EngineInfo) -> list[Check]:
    """Those that every depth adds, since they cost it next to nothing."""
    return [PREFILL_CHECK] * engine.can("prompt_logprobs") + [ALONE_CHECK] * engine.batches_continuously


def _ask_to_score(prober: Prober) -> None:
    inputs, info = prober.calibrated, prober.info
    if prober.has_no_reference:
        return _ask_to_go_on(prober)
    if not (inputs and inputs.card and inputs.calibration.uses_logprobs and info.can("prompt_ids", "logprobs")):
        raise Skip("it needs --model, and an engine that takes token ids and gives logprobs")
    scored = [(e, s) for e, s in inputs.scored(inputs.greedy) if has_rivals(e) and len(s.prompt) <= _LONGEST_PROMPT]
    tokens, probes = _TOKENS if info.can("prompt_logprobs") else _TOKENS_ONE_BY_ONE, []
    settings = Settings(temperature=0, max_tokens=1, logprobs=True, top_logprobs=MOST_LOGPROBS)
    for exchange, scores in [(e, s) for e, s in scored if not e.is_own and s.count >= tokens][-_REPLIES:]:
        request = Request(prompt_ids=list(scores.prompt), given_ids=scores.output[:tokens], settings=settings)
        probes.append(Probe("scored", request, derived_from=exchange.id))
    prober.send(PREFILL, probes, alone=True)


def _ask_to_go_on(prober: Prober) -> None:
    """From the start of a control's reply, which the engine then reads as a prompt."""
    controls = [e for e in prober.sent(CONTROL) if e.notes.get(OF_CHECK) == MAIN and e.request.prompt]
    probes = []
    for control in [each for each in controls if each.probe == "opening"][:_REPLIES]:
        pieces = [entry.text for entry in control.reply.logprobs or ()]
        # Between a word and a space, any tokenizer splits the text as it was generated.
        rows = [row for row in range(1, len(pieces)) if pieces[row][:1] == " " and pieces[row - 1][-1:].isalpha()]
        for row in rows[-_TOKENS_ONE_BY_ONE:] if "".join(pieces).isascii() else ():
            request = control.request.but(prompt=control.request.text + "".join(pieces[:row]), max_tokens=1)
            probes.append(Probe("scored", prober.afresh(prober.to_compare(request)), {"row": row}, control.id))
    prober.send(PREFILL, probes, alone=True)


def _judge_by_its_controls(inputs: Observations) -> Judgement:
    counts = {exchange.id: exchange.reply.prompt_tokens for exchange in inputs.of(CONTROL)}
    scored = [
        exchange
        for exchange in answered_by(inputs, PREFILL)
        if not (before := counts.get(exchange.derived_from or ""))
        or not inputs.engine.counts_are_exact
        or exchange.reply.prompt_tokens == before + exchange.first_row
    ]
    mismatch, limit = mismatch_of(inputs.noise_rows(scored)), inputs.calibration.tolerance
    if not mismatch:
        raise Skip("the engine gave no logprobs for a given text")
    checked = f"{len(mismatch)} tokens, read as part of a prompt"
    if not _is_over(inputs, scored, NO_FAULT, limit, inputs.budget.level("noise", tests=2 * _REPLIES)):
        return Judgement(checked)
    summary = "On the same tokens, the engine's prefill and its decoding differ by more than other kernels would."
    measures = [Measure(name="noise between them", value=mismatch.noise, limit=limit)]
    return Judgement(checked, [finding("prefill-decode", summary, scored, measures=measures)])


def _is_over(
    inputs: Observations, exchanges: Sequence[Exchange], under: Hypothesis, limit: float, level: Level
) -> bool:
    """By the logprobs alone where there are any: given tokens are not this path's choice."""
    rows = [
        replace(each, temperature=1.0) if each.logprobs is not None else each
        for each in inputs.noise_rows(exchanges, under)
    ]
    return excess(rows, limit).is_over(level)


def _judge_prefill(inputs: Observations) -> Judgement:
    calibration, level = inputs.calibration, inputs.budget.level("noise", tests=2 * _REPLIES)
    if not inputs.knows_the_model:
        require_low_noise(inputs)
        return _judge_by_its_controls(inputs)
    require_steady_replies(inputs)
    limit, causes = calibration.warn_at, inputs.hypothesis.but(edits=())  # Its prompts are given as ids.
    scored = without_routing_ties(inputs, answered_by(inputs, PREFILL), limit)
    if not (mismatch := mismatch_of(inputs.noise_rows(scored, causes))):
        raise Skip("the engine gave no logprobs for a given text")
    checked, noise = f"{len(mismatch)} tokens, read as part of a prompt", calibration.noise
    is_sound = mismatch_of(inputs.noise_rows(scored, NO_FAULT)).noise <= limit
    is_sound = is_sound and not _is_over(inputs, scored, NO_FAULT, limit, LIKELIER)
    if is_sound and _is_over(inputs, scored, causes, limit, level):  # The cause that was found is not in prefill.
        return Judgement(checked, [_of_a_path("decoding", inputs, scored, is_error=True)])
    # Logprobs on both sides: far from the model their mismatch levels off, and the noise of tokens does not.
    decoded = list(filter(has_rivals, inputs.measured))
    if is_sound and _is_over(inputs, decoded, inputs.hypothesis, max(limit, 2 * mismatch.noise), level):
        return Judgement(checked, [_of_a_path("decoding", inputs, scored, is_error=calibration.is_too_noisy)])
    if noise <= limit and _is_over(inputs, scored, causes, limit, level):
        is_error = _is_over(inputs, scored, causes, calibration.fail_at, level)
        found = _of_a_path("prefill", inputs, scored, is_error=is_error)
        return Judgement(
            checked if is_error else found.summary, [found], outcome="made" if is_error else "inconclusive"
        )
    return Judgement(checked)


def _of_a_path(wrong: str, inputs: Observations, scored: list[Exchange], *, is_error: bool) -> Finding:
    origins = [exchange for exchange in inputs.exchanges if exchange.id in {each.derived_from for each in scored}]
    noises = [mismatch_of(inputs.noise_rows(each, NO_FAULT)).noise for each in (scored, origins)]
    names = "noise in prefill", "noise in decoding"
    measures = [Measure(name=n, value=v, limit=inputs.calibration.warn_at) for n, v in zip(names, noises, strict=True)]
    right = "decoding" if wrong == "prefill" else "prefill"
    summary = f"On the same tokens, the engine's {wrong} differs from the model and its {right} does not."
    severity: Severity = "error" if is_error else "warning"
    return finding("prefill-decode", summary, origins, severity=severity, measures=measures, path=wrong)


def _overlapped_and_off(inputs: Observations) -> list[Exchange]:
    overlapped = [exchange for exchange in inputs.measured if OVERLAPPED in exchange.notes]
    scored = [exchange for exchange, _ in inputs.scored(overlapped)]
    found = excess(inputs.noise_rows(scored), inputs.calibration.warn_at)
    return [scored[n] for n in found.by_reply.argsort()[::-1] if found.is_off[n]] if found.is_over(LIKELIER) else []


def _before_the_causes(inputs: Observations) -> Observations:
    """A fault in some replies may be that of the batch, so those count again."""
    return inputs.knowing(excluded=frozenset()) if inputs.calibration.intermittent_share else inputs


def _ask_alone(prober: Prober) -> None:
    if prober.calibrated and prober.calibrated.scorer:
        off = _overlapped_and_off(_before_the_causes(prober.calibrated))[:_REPLIES]
        prober.send(ALONE, [Probe(e.probe, e.request, derived_from=e.id) for e in off], alone=True)


def _judge_alone(inputs: Observations) -> Judgement:
    inputs = _before_the_causes(inputs)
    if not (off := _overlapped_and_off(inputs)):
        return Judgement("no reply that was made in a batch is in doubt")
    alone, calibration = answered_by(inputs, ALONE), inputs.calibration
    checked, limit = f"{len(alone)} replies that were wrong in a batch, asked for again", calibration.warn_at
    # One bad replica would answer most of them rightly too, but hardly all.
    is_chance = (1 - calibration.intermittent_share) ** len(alone) > LIKELIER.p_value and calibration.intermittent_share
    if is_chance or len(alone) < 2 or excess(inputs.noise_rows(alone), limit).is_over(LIKELIER):
        return Judgement(checked)
    is_error = _is_over(inputs, off, inputs.hypothesis, calibration.fail_at, inputs.budget.level("noise", _REPLIES))
    summary = "The engine is right on a request alone, but wrong when others are in flight."
    found = finding("batching", summary, off, severity="error" if is_error else "warning", path="a batch")
    return Judgement(checked, [found])


PREFILL_CHECK = Check(PREFILL, ("prefill-decode",), _judge_prefill, _ask_to_score)
ALONE_CHECK = Check(ALONE, (), _judge_alone, _ask_alone, depth="quick", explains_intermittent_faults=True)
