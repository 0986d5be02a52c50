"""The scoreboard as Markdown: the tools side by side, then what gencheck said of each set-up."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from benchmarks.page import folded, table
from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.judges import Verdicts, of_gencheck, of_peers, problems
from benchmarks.scoreboard.rates import interval
from benchmarks.scoreboard.results import Result


def render(cases: Sequence[Case], results: Sequence[Result]) -> str:
    ours, peers = of_gencheck(cases, results), list(of_peers(cases, results))
    rows = [_row(cases, ours, _named_first(cases, results)), *(_row(cases, peer, "none") for peer in peers)]
    header = ["Tool", "Setting", "Faults caught", "Of those that quick reaches", "False alarms", "Causes named first"]
    header += ["Engine tokens", "Seconds"]
    details = [_faulty(cases, results, ours, peers), _healthy(cases, results)]
    return "\n\n".join([table(header, rows), folded("Every set-up", "\n\n".join(details))])


def said(result: Result) -> str:
    words = [f"`{f.id}`" + (" (warning)" if f.severity == "warning" else "") for f in problems(result)]
    return ", ".join(dict.fromkeys(words)) or result.run.verdict


def _rate(hits: Sequence[bool]) -> str:
    low, high = interval(sum(hits), len(hits))
    return f"{sum(hits)} of {len(hits)} ({low:.0%} to {high:.0%})"


def _row(cases: Sequence[Case], verdicts: Verdicts, named: str) -> list[str]:
    caught, false = (
        [alarm for case, alarm in zip(cases, verdicts.alarms, strict=True) if case.is_faulty == side]
        for side in (True, False)
    )
    costs = [f"{median(values):,.0f}" for values in (verdicts.tokens, verdicts.seconds)]
    quick = [alarm for case, alarm in zip(cases, verdicts.alarms, strict=True) if case.is_faulty and case.is_quick]
    return [
        verdicts.tool,
        verdicts.setting,
        _rate(caught),
        f"{sum(quick)} of {len(quick)}",
        _rate(false),
        named,
        *costs,
    ]


def _named_first(cases: Sequence[Case], results: Sequence[Result]) -> str:
    return _rate(
        [
            [finding.id for finding in problems(result)[:1]] == [case.setup.expect]
            for case, result in zip(cases, results, strict=True)
            if case.setup.expect not in (None, "unexplained")
        ]
    )


def _faulty(cases: Sequence[Case], results: Sequence[Result], ours: Verdicts, peers: Sequence[Verdicts]) -> str:
    at_their_best = {peer.tool: peer for peer in peers}.values()
    rows = []
    for index, (case, result) in enumerate(zip(cases, results, strict=True)):
        if expect := case.setup.expect:
            found, drawn = result.run.finding(expect), case.setup.value
            value = f"{found.params['value']:,g} for {drawn:,g}" if found and drawn else ""
            others = ", ".join(peer.tool for peer in at_their_best if peer.alarms[index])
            verdict = said(result) if ours.alarms[index] else f"**missed** ({said(result)})"
            name = case.name + ("" if case.is_quick else f", `--only {case.setup.options()['only'][0]}`")
            rows.append([name, f"`{expect}`", verdict, value, others])
    return table(
        ("Faulty set-up", "Cause", "gencheck said", "Fitted", "Peers that catch it"),
        rows,
    )


def _healthy(cases: Sequence[Case], results: Sequence[Result]) -> str:
    by_name = defaultdict(list)
    for case, result in zip(cases, results, strict=True):
        if not case.is_faulty:
            by_name[case.name].append(result)
    rows = []
    for name, runs in by_name.items():
        noises = [result.run.noise for result in runs if result.run.noise]
        closest = max(noises, key=lambda noise: noise.measured / noise.limit, default=None)
        noise = f"{closest.measured:.3f} of {closest.limit:.3f}" if closest else ""
        rows.append([name, len(runs), "; ".join(dict.fromkeys(map(said, runs))), noise])
    return table(("Healthy set-up", "Runs", "gencheck said", "Noise nearest its limit"), rows)
