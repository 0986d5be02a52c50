"""Each tool's verdict on every case. A peer's settings are chosen in hindsight, from the very runs that it judges."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from benchmarks.scoreboard import infer_check
from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.rates import best_threshold
from benchmarks.scoreboard.results import Result, tokens_of
from gencheck.records.finding import Finding

_CLIPS = (0.5, 1, 2, 5, 10, float("inf"))

Statistics = dict[str, list[float]]
"""By name, one number for each case. Higher is worse."""


@dataclass(frozen=True)
class Verdicts:
    tool: str
    setting: str
    alarms: list[bool]
    tokens: list[int]
    seconds: list[float]


def problems(result: Result) -> list[Finding]:
    return [finding for finding in result.run.findings if finding.severity != "info"]


def of_gencheck(cases: Sequence[Case], results: Sequence[Result]) -> Verdicts:
    def raises_alarm(case: Case, result: Result) -> bool:
        ids = [finding.id for finding in problems(result)]
        # An engine that needs one further check may have other faults, which do not count for it.
        if not case.is_quick:
            return case.setup.expect in ids
        return bool(ids) or (not case.is_faulty and not result.run.passed)

    return Verdicts(
        "gencheck",
        "any error or warning",
        list(map(raises_alarm, cases, results)),
        [sum(map(tokens_of, result.run.exchanges)) for result in results],
        [result.run.seconds["total"] for result in results],
    )


def of_peers(cases: Sequence[Case], results: Sequence[Result]) -> Iterator[Verdicts]:
    runs = [result.pairs for result in results]
    comparisons = iter(infer_check.compare([pair for pairs in runs for pair in pairs]))
    compared = [list(islice(comparisons, len(pairs))) for pairs in runs]
    tokens = [sum(pair.engine_tokens for pair in pairs) for pairs in runs]
    seconds = [sum(pair.engine_seconds + pair.reference_seconds for pair in pairs) for pairs in runs]

    unequal = [fmean(pair.engine_text.strip() != pair.reference_text.strip() for pair in pairs) for pairs in runs]
    for setting, alarms in _settings(cases, {"share of replies that differ": unequal}):
        yield Verdicts("Exact match", setting, alarms, tokens, seconds)

    statistics = {
        "failure rate": [fmean(each.is_failure for each in run) for run in compared],
        "flip rate": [fmean(each.answer_flipped for each in run) for run in compared],
        "mean similarity": [-fmean(each.similarity for each in run) for run in compared],
    }
    for setting, alarms in _settings(cases, statistics):
        yield Verdicts("infer-check", setting, alarms, tokens, seconds)

    far = [fmean(not pair.fork_is_close for pair in pairs) for pairs in runs]
    for setting, alarms in _settings(cases, {"share of far forks": far}):
        yield Verdicts("Top five", setting, alarms, tokens, seconds)

    margins = [[margin for pair in pairs for margin in pair.margins] or [0.0] for pairs in runs]
    statistics = {
        "not clipped" if clip == _CLIPS[-1] else f"clipped at {clip}": [fmean(min(m, clip) for m in r) for r in margins]
        for clip in _CLIPS
    }
    seconds = [sum(pair.engine_seconds for pair in result.pairs) + result.replay_seconds for result in results]
    for setting, alarms in islice(_settings(cases, statistics), 1, None):
        yield Verdicts("Token-DiFR", setting, alarms, tokens, seconds)


def _settings(cases: Sequence[Case], statistics: Statistics) -> Iterator[tuple[str, list[bool]]]:
    yield "any failing prompt", [score > 0 for score in next(iter(statistics.values()))]
    for setting, group_of in (
        ("best single threshold", lambda _: None),
        ("best for each model and precision", lambda case: (case.setup.model, case.precision)),
    ):
        tried = {name: _at_best_thresholds(cases, scores, group_of) for name, scores in statistics.items()}
        name = min(tried, key=lambda name: _mistakes(cases, tried[name]))
        yield setting + (f" ({name})" if len(tried) > 1 else ""), tried[name]


def _at_best_thresholds(cases: Sequence[Case], scores: list[float], group_of: Callable[[Case], Hashable]) -> list[bool]:
    groups: dict[Hashable, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for case, score in zip(cases, scores, strict=True):
        if case.is_quick:  # The others mostly look healthy on the peers' requests, and would only mislead the choice.
            groups[group_of(case)][case.is_faulty].append(score)
    thresholds = {group: best_threshold(*sides) for group, sides in groups.items()}
    return [score > thresholds[group_of(case)] for case, score in zip(cases, scores, strict=True)]


def _mistakes(cases: Sequence[Case], alarms: list[bool]) -> tuple[int, int]:
    wrong = [alarm for case, alarm in zip(cases, alarms, strict=True) if alarm != case.is_faulty]
    return len(wrong), sum(wrong)
