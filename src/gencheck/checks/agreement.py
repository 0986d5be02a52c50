"""Greedy replies against the reference: is the noise what this model and precision explain?"""

from collections.abc import Sequence

import numpy as np

from gencheck.causes.table import IDS_ON_MAIN_REPLIES
from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.checks.main_probes import NAME
from gencheck.checks.wrong_replies import wrong_replies
from gencheck.records.exchange import OWN_CASE, Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.precision import describe_precision
from gencheck.records.run import Noise
from gencheck.scorers.calibration import Calibration
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.judge_input import JudgeInput
from gencheck.stats.budget import Level
from gencheck.stats.noise import Choices, break_point, excess_nats, outlier_chance, overall_noise
from gencheck.stats.thresholds import FEWEST_TOKENS, LEAST_OUTLIER_MARGIN, OUTLIER_NOISES

NOISE_TESTS = 4
"""The noise itself, outliers, wrong first tokens, and the forks from a baseline."""


def judge(inputs: JudgeInput) -> Judgement:
    greedy = [exchange for exchange, _ in inputs.scored(inputs.greedy)]
    if not greedy:
        raise Skip("no greedy reply with a known prompt could be replayed")
    calibration, declared = inputs.calibration, inputs.choices(greedy, NO_FAULT)
    level = inputs.budget.level("noise", NOISE_TESTS)
    findings = [*wrong_replies(inputs, greedy, level), *_unexplained(inputs, greedy, level)]
    if len(declared) < FEWEST_TOKENS and not findings:
        raise Skip(f"only {len(declared)} greedy tokens could be compared, and it takes {FEWEST_TOKENS}")
    left = overall_noise(inputs.choices(greedy))
    noise = Noise(
        measured=overall_noise(declared),
        under_causes=left if inputs.hypothesis != NO_FAULT else None,
        limit=calibration.warn_at,
        limit_for=calibration.precision,
        looks_like=calibration.looks_like(left),
        expected=dict(calibration.expected),
        tokens=len(declared),
        agreement=declared.agreement,
    )
    return Judgement("{} replies, {} greedy tokens", findings, noise, counts=(len(greedy), len(declared)))


def _outlier_margin(limit: float) -> float:
    return max(OUTLIER_NOISES * limit, LEAST_OUTLIER_MARGIN)


def _exceeds(choices: Choices, limit: float, calibration: Calibration, level: Level) -> bool:
    outliers = outlier_chance(choices, _outlier_margin(limit), calibration.healthy_outlier_rate)
    return outliers < level.p_value or excess_nats(choices, limit) > level.nats


def _unexplained(inputs: JudgeInput, greedy: list[Exchange], pooled: Level) -> list[Finding]:
    """The user's own replies are also judged one by one, so that the built-in probes do not dilute them."""
    calibration, own = inputs.calibration, [exchange for exchange in greedy if exchange.check == OWN_CASE]
    alone = inputs.budget.level("own prompts", tests=2 * len(own))
    for group, level in [(greedy, pooled), *(([exchange], alone) for exchange in own)]:
        if _exceeds(choices := inputs.choices(group), calibration.warn_at, calibration, level):
            return [_finding(inputs, group, choices, _exceeds(choices, calibration.fail_at, calibration, level))]
    return []


def _finding(inputs: JudgeInput, group: list[Exchange], choices: Choices, is_error: bool) -> Finding:
    calibration, noise = inputs.calibration, overall_noise(choices)
    limit, precision = calibration.warn_at, describe_precision(calibration.precision)
    allowed = {
        "promised": f"{precision} (--precision)",
        "reported": f"{precision}, which it seems to use,",
        "weights": "rounding with its own weights",
        "assumed": precision,
    }[calibration.basis]
    start = _start(inputs, group)
    where = f" from position {start} on" if start else ""
    surprise = choices.by_reply(np.minimum(choices.margins / limit, 10) - 1)
    outliers = Measure(name="outliers", value=int((choices.margins > _outlier_margin(limit)).sum()))
    return finding(
        "unexplained",
        f"The engine's tokens differ from the model's{where} by more than {allowed} can explain."
        + ("" if is_error else " Damaged weights do this, and so does a quantised KV cache."),
        [group[index] for index in np.argsort(-surprise) if surprise[index] > 0] or group,
        severity="error" if is_error else "warning",
        blame="engine" if is_error else "unknown",
        spot=inputs.worst_spot(group),
        measures=[Measure(name="noise", value=noise, limit=limit) if noise > limit else outliers],
        value=round(noise, 3),
        position=start or 0,
        looks_like=calibration.looks_like(noise),
    )


def _start(inputs: JudgeInput, exchanges: Sequence[Exchange]) -> int | None:
    scores = [inputs.reference.noise_rows(scores) for _, scores in inputs.scored(exchanges)]
    positions = np.concatenate([len(s.prompt) + np.flatnonzero(s.usable) for s in scores])
    return break_point(positions, np.concatenate([s.margins[s.usable] for s in scores]), inputs.calibration.warn_at)


CHECK = Check(NAME, ("unexplained", "wrong-reply", "weights", *IDS_ON_MAIN_REPLIES), judge, depth="quick")
