"""Does the engine compute what it did when a baseline was recorded, or what another set-up does?

There are three answers: the same, different by what other kernels give, and different by more.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gencheck.checks import length, main_probes
from gencheck.checks.base import Check, Judgement, finding
from gencheck.records.coverage import CHATS, RAW_PROMPTS, group_of
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure, Severity
from gencheck.records.precision import Precision
from gencheck.records.scores import Scores
from gencheck.records.setup import Setup
from gencheck.records.skips import Skip
from gencheck.scorers.calibration import noise_in
from gencheck.scorers.hypothesis import NO_FAULT
from gencheck.scorers.observations import Observations, Scored
from gencheck.scorers.spots import worst_spot
from gencheck.stats.excess import excess
from gencheck.stats.kernels import allowance_between
from gencheck.stats.mismatch import mismatch_of
from gencheck.stats.thresholds import FEWEST_TOKENS, NOISE_FLOOR, TOLERANCE_FACTOR

NAME = "drift"
OF_ANOTHER_SETUP = "the other set-up"

Groups = dict[str | int, list[Scored]]
"""Chats, raw prompts, and the long prompts of each length."""


def check_of(earlier: Setup, name: str, promised: Precision | None) -> Check:
    """`name` completes "from those of …"."""
    return Check(NAME, (NAME,), lambda inputs: _judge(inputs, earlier, name, promised), depth="quick")


def _judge(inputs: Observations, earlier: Setup, name: str, promised: Precision | None) -> Judgement:
    replies = [e for e in inputs.of(main_probes.NAME, length.NAME) if e.greedy and not e.is_resumed]
    scored = [(e, inputs.rows_to_judge(scores)) for e, scores in inputs.scored(replies, NO_FAULT)]
    groups: Groups = defaultdict(list)
    for pair in scored:
        groups[pair[0].notes.get("mark") or group_of(pair[0])].append(pair)
    setup, rows = Setup.of(inputs.engine, inputs.exchanges, promised), _rows(scored)
    limit, level = allowance_between(setup, earlier).limit, inputs.budget.level("noise", 2 * (len(groups) + 1))
    tests = [_rows(group) for group in (scored, *groups.values()) if group]
    is_beyond = any(excess(each, limit, inputs.calibration.healthy_outlier_rate).is_over(level) for each in tests)
    if not is_beyond and len(mismatch_of(rows)) < FEWEST_TOKENS:
        raise Skip("too few tokens had logprobs on both sides")
    checked = f"the logprobs of {len(mismatch_of(rows)):,} tokens, against those of {name}"

    def limit_of(group: Sequence[Scored]) -> float:
        return limit if is_beyond else _limit_of_repeats(inputs, group, scored) or limit

    differing = {kind: group for kind, group in groups.items() if noise_in(_rows(group)) > limit_of(group)}
    if not (is_beyond or differing):
        return Judgement(checked)
    involved = [pair for group in differing.values() for pair in group] or scored
    severity: Severity = "error" if is_beyond else "warning" if setup.is_the_engine_of(earlier) else "info"
    how = "by more than other kernels would" if is_beyond else "but no more than other kernels would"
    summary = f"The engine's logprobs differ from those of {name}{',' * (not is_beyond)} {how}."
    made = _finding(inputs, involved, f"{summary} {_where(groups, differing, limit_of)}".strip(), severity)
    made.evidence.measures = [Measure(name="noise", value=made.params["value"], limit=limit)]
    made.params |= {"changes": (changes := setup.changes_from(earlier)), "where": list(differing)}
    made.evidence.notes.append(
        f"It reports {'; '.join(changes)}." if changes else "It reports the same version and settings."
    )
    made.fix = "" if inputs.knows_the_model else "Run gencheck with the model's weights, to learn which side is right."
    return Judgement(checked, [made])


def _rows(scored: Sequence[Scored]) -> list[Scores]:
    return [scores for _, scores in scored]


def _limit_of_repeats(inputs: Observations, group: Sequence[Scored], scored: Sequence[Scored]) -> float | None:
    """None if they were not repeated, and may have come from the cache."""
    own, every = ([n for e, _ in each if (n := inputs.reference.repeat_noise(e))] for each in (group, scored))
    if not (own or (every and all(exchange.request.extra for exchange, _ in group))):
        return None
    # A cached prompt may take another kernel, so some repeats can be far noisier than the others.
    return TOLERANCE_FACTOR * float(max(np.quantile(each, 0.75) for each in (own, every) if each)) + NOISE_FLOOR


def _where(groups: Groups, differing: Groups, limit_of: Callable[[Sequence[Scored]], float]) -> str:
    short = [kind for kind in (CHATS, RAW_PROMPTS) if kind in differing]
    if not short:
        marks = sorted(kind for kind in differing if isinstance(kind, int))
        return f"It shows only on long prompts, first at about {marks[0]:,} tokens." if marks else ""
    same = [kind for kind in (CHATS, RAW_PROMPTS) if len(mismatch_of(_rows(groups.get(kind, []))))]
    but = "".join(f", and not in {kind}" for kind in same if kind not in short)
    involved = [pair for kind in short for pair in differing[kind]]
    firsts = mismatch_of([replace(s, usable=s.usable & (np.arange(len(s.tokens)) == 0)) for _, s in involved])
    path = "already in prefill" if firsts.noise > limit_of(involved) else "only in decoding"
    return f"It shows in {' and '.join(short)}{but}" + (f", {path}." if len(firsts) else ".")


def _finding(inputs: Observations, involved: Sequence[Scored], summary: str, severity: Severity) -> Finding:
    exchanges: list[Exchange] = [exchange for exchange, _ in involved]
    spot = worst_spot(inputs, exchanges, NO_FAULT) if severity == "error" else None
    value = round(noise_in(_rows(involved)), 3)
    return finding(NAME, summary, exchanges, severity=severity, blame="unknown", spot=spot, value=value)
