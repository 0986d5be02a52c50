"""Each peer's verdict on every case. Its thresholds are chosen in hindsight, from the very runs that it judges."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.peer_scores import KL, PEERS, TOKEN_DIFR
from benchmarks.scoreboard.rates import best_threshold
from benchmarks.scoreboard.results import Result

Alarms = dict[str, bool]
"""By the key of each case that the peer could score."""

_GROUPINGS: dict[str, Callable[[Case], Hashable]] = {
    "best single threshold": lambda _: None,
    "best for each model and precision": lambda case: (case.setup.model, case.setup.weights),
}


class Verdicts(NamedTuple):
    peer: str
    setting: str
    alarms: Alarms


def of_peers(cases: Sequence[Case], results: Mapping[str, Result]) -> Iterator[Verdicts]:
    for peer in PEERS:
        if not (scored := [case for case in cases if peer in results[case.key].peers]):
            continue
        statistics = {case.key: results[case.key].peers[peer].statistics for case in scored}
        by_name = {name: {key: each[name] for key, each in statistics.items()} for name in statistics[scored[0].key]}
        if peer not in (TOKEN_DIFR, KL):
            yield Verdicts(peer, "any failing prompt", {key: s > 0 for key, s in next(iter(by_name.values())).items()})
        for setting, group_of in _GROUPINGS.items():
            tried = {name: _at_best_thresholds(scored, scores, group_of) for name, scores in by_name.items()}
            name = min(tried, key=lambda name: _mistakes(scored, tried[name]))
            yield Verdicts(peer, setting + f" ({name})" * (len(tried) > 1), tried[name])


def _at_best_thresholds(
    cases: Sequence[Case], scores: dict[str, float], group_of: Callable[[Case], Hashable]
) -> Alarms:
    groups: dict[Hashable, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for case in cases:
        groups[group_of(case)][bool(case.faults)].append(scores[case.key])
    thresholds = {group: best_threshold(*sides) for group, sides in groups.items()}
    return {case.key: scores[case.key] > thresholds[group_of(case)] for case in cases}


def _mistakes(cases: Sequence[Case], alarms: Alarms) -> tuple[int, int]:
    wrong = [alarms[case.key] for case in cases if alarms[case.key] != bool(case.faults)]
    return len(wrong), sum(wrong)
