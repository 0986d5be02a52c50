"""Greedy replies against the reference: is the noise what this model and precision explain?"""

from collections import Counter

import numpy as np

from gencheck.causes.table import IDS_ON_MAIN_REPLIES
from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.main_probes import NAME
from gencheck.checks.wrong_replies import wrong_replies
from gencheck.records.exchange import IMAGES, OWN_CASE, Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.precision import OTHER_KERNELS, describe_precision
from gencheck.records.run import Noise
from gencheck.records.scores import ModelChange
from gencheck.records.skips import Inconclusive, Skip
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.logprobs import has_rivals
from gencheck.scorers.measuring import break_point, noise_of
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import worst_spot
from gencheck.stats.budget import Level
from gencheck.stats.excess import excess, outlier_margin
from gencheck.stats.mismatch import mismatch_of
from gencheck.stats.thresholds import FEWEST_TOKENS

NOISE_TESTS = 6
"""The noise in tokens and in logprobs, a break, outliers, wrong first tokens, and the forks from a baseline."""


def judge(inputs: Observations) -> Judgement:
    greedy = [exchange for exchange, _ in inputs.scored(inputs.greedy)]
    measured = [exchange for exchange, _ in inputs.scored(inputs.measured)]
    if not inputs.knows_the_model and not inputs.calibration.uses_logprobs and not measured:
        raise Skip("with no reference it needs logprobs, which the engine does not give")
    if not measured:
        raise Skip("no greedy reply with a known prompt could be replayed")
    calibration, declared = inputs.calibration, inputs.choices(greedy or measured, NO_FAULT)
    mismatch = mismatch_of(inputs.noise_rows(measured, NO_FAULT))
    level = inputs.budget.level("noise", NOISE_TESTS)
    findings = [*_unexplained(inputs, measured, level), *wrong_replies(inputs, greedy, level)]
    if findings and _counts_prompts_otherwise(inputs, measured):
        if inputs.card and inputs.card.miniature and not inputs.card.miniature.has_own_tokenizer:
            raise Inconclusive("the engine reads the borrowed tokenizer otherwise; make the miniature with --tokenizer")
        findings[0].evidence.notes.append("The engine counts most raw prompts otherwise, so its tokenizer may differ.")
    if not inputs.knows_the_model and inputs.reference.earlier:  # That is drift, which has a check of its own.
        findings = [found for found in findings if found.id != "unexplained"]
    if len(declared) < FEWEST_TOKENS and not findings:
        raise Skip(f"only {len(declared)} greedy tokens could be compared, and it takes {FEWEST_TOKENS}")
    left, is_replayed = (
        noise_of(inputs, measured),
        inputs.hypothesis.but(cache=ModelChange(), cache_noise=0) != NO_FAULT,
    )
    noise = Noise(
        measured=noise_of(inputs, measured, NO_FAULT),
        under_causes=left if is_replayed else None,
        limit=calibration.warn_at,
        limit_for=OTHER_KERNELS if calibration.basis == "kernels" else calibration.precision,
        looks_like=calibration.looks_like(left),
        expected=dict(calibration.expected),
        tokens=len(declared),
        agreement=declared.agreement,
        mismatch=mismatch.size or None,
        why_no_logprobs=calibration.why_no_logprobs,
        smallest_fault=max(0.0, calibration.warn_at**2 - left**2) ** 0.5,
    )
    checked = "{} replies, {} greedy tokens" if greedy else "{} replies, {} tokens with logprobs"
    return Judgement(checked, findings, noise, counts=(len(greedy or measured), len(declared)))


def _counts_prompts_otherwise(inputs: Observations, measured: list[Exchange]) -> bool:
    """One offset on all of them is only another way to count."""
    raw = [
        (e.reply.prompt_tokens, s) for e, s in inputs.scored(measured) if e.request.prompt and not e.reply.prompt_ids
    ]
    offsets = Counter(counted - len(scores.prompt) for counted, scores in raw if counted)
    is_counted = inputs.knows_the_model and inputs.engine.counts_are_exact
    return is_counted and 2 * max(offsets.values(), default=0) < offsets.total()


def _exceeds(inputs: Observations, group: list[Exchange], limit: float, level: Level) -> bool:
    return excess(inputs.noise_rows(group), limit, inputs.calibration.healthy_outlier_rate).is_over(level)


def _unexplained(inputs: Observations, measured: list[Exchange], pooled: Level) -> list[Finding]:
    """The user's own replies, and those to images, are also judged one by one, so that others do not dilute them."""
    calibration, own = inputs.calibration, [exchange for exchange in measured if exchange.check in (OWN_CASE, IMAGES)]
    alone = inputs.budget.level("own prompts", tests=2 * len(own))
    # The small error of a fitted RoPE value grows with the position too.
    can_break = calibration.uses_logprobs and not inputs.hypothesis.model_change.has_fitted_rope
    can_break &= not inputs.is_about_images  # The kind of image decides how long a prompt is.
    for group, level in [(measured, pooled), *(([exchange], alone) for exchange in own)]:
        has_a_break = group is measured and can_break and break_point(inputs, group)
        if has_a_break or _exceeds(inputs, group, calibration.warn_at, level):
            # Where no temperature is known, tokens that stray may have been drawn at a low one.
            sure = [e for e in group if e.request.settings.greedy or (calibration.uses_logprobs and has_rivals(e))]
            is_error = bool(sure) and _exceeds(inputs, sure, calibration.fail_at, level)
            return [_finding(inputs, group, is_error=is_error)]
    return []


def _finding(inputs: Observations, group: list[Exchange], *, is_error: bool) -> Finding:
    calibration, choices, noise = inputs.calibration, inputs.choices(group), noise_of(inputs, group)
    limit, precision = calibration.warn_at, describe_precision(calibration.precision)
    allowed = {
        "promised": f"{precision} (--precision)",
        "reported": f"{precision}, which it seems to use,",
        "weights": "rounding with its own weights",
        "assumed": precision,
        "kernels": "other kernels",
    }[calibration.basis]
    start = None if inputs.is_about_images else break_point(inputs, group)
    what = "logprobs" if noise == mismatch_of(inputs.noise_rows(group)).noise else "tokens"
    where = f" from position {start} on" if start else " on prompts with images" * inputs.is_about_images
    other = "a coarsely quantised vision tower" if inputs.is_about_images else "a quantised KV cache"
    other = other if all(e.request.settings.greedy or has_rivals(e) for e in group) else "a low temperature"
    weights = "An unknown kernel does" if calibration.basis == "weights" else "Damaged weights do"
    surprise = excess(inputs.noise_rows(group), limit).by_reply
    outliers = Measure(name="outliers", value=int((choices.margins > outlier_margin(limit)).sum()))
    whereabouts, layers = calibration.whereabouts, ", ".join(map(str, calibration.whereabouts.layers))
    made = finding(
        "unexplained",
        f"The engine's {what} differ from the model's{where} by more than {allowed} can explain."
        + f" That leans most on layer{'s' * (',' in layers)} {layers}, counting from 0." * bool(layers)
        + ("" if is_error else f" {weights} this, and so does {other}."),
        [group[index] for index in np.argsort(-surprise) if surprise[index] > 1] or group,
        severity="error" if is_error else "warning",
        blame="engine" if is_error else "unknown",
        spot=worst_spot(inputs, group),
        measures=[Measure(name="noise", value=noise, limit=limit) if noise > limit or start else outliers],
        value=round(noise, 3),
        position=start or 0,
        looks_like=calibration.looks_like(noise),
        layers=list(whereabouts.layers),
    )
    if calibration.basis == "kernels":
        made.summary = f"Asked the same twice, the engine's {what} differ by more than other kernels can explain."
        made.fix = "Run gencheck on each replica alone. If the engine quantises its KV cache, give --precision fp8."
    made.evidence.by_layer, made.evidence.notes = dict(whereabouts.by_layer), list(whereabouts.notes)
    return made


CHECK = Check(NAME, ("unexplained", "wrong-reply", "weights", *IDS_ON_MAIN_REPLIES), judge, depth="quick")
