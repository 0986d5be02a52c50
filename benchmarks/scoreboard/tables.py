"""The scoreboard as Markdown: gencheck's outcomes, and the tools side by side. Every set-up is in a data file."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.page import findings_in_words, table, write_rows
from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.faults import Fault
from benchmarks.scoreboard.healthy import ON_OTHER_ENGINES
from benchmarks.scoreboard.outcomes import (
    has_a_second_error,
    has_a_wrong_cause,
    is_named_first,
    news,
    of_a_fault,
    of_a_healthy_run,
)
from benchmarks.scoreboard.peer_scores import KL
from benchmarks.scoreboard.peer_verdicts import Verdicts, of_peers
from benchmarks.scoreboard.rates import interval
from benchmarks.scoreboard.results import PeerScore, Result, Summary
from rig import mined_ports
from rig.paths import GPT2, SMOLLM

Row = Sequence[object]


def _rate(outcomes: Iterable[bool]) -> str:
    hits = list(outcomes)
    low, high = interval(sum(hits), len(hits))
    return f"{sum(hits)} of {len(hits)} ({low:.1%} to {high:.1%})"


def _costs(runs: Sequence[Summary | PeerScore]) -> tuple[str, str]:
    return f"{median(run.tokens for run in runs):,.0f}", f"{median(run.seconds for run in runs):.0f}"


def said(case: Case, run: Summary) -> str:
    """The outcome for each fault, or that of a healthy run, and the findings that bear on it."""
    outcomes = [
        of_a_fault(case, run, fault) + " and named" * is_named_first(case, run, fault) for fault in case.faults
    ] or [of_a_healthy_run(case, run)]
    found = [f for f in run.findings if any(f in news(case, run, fault) for fault in case.faults or [None])]
    return f"{', '.join(outcomes)}: {findings_in_words(found)}".removesuffix(": ")


@dataclass
class Tables:
    cases: Sequence[Case]
    results: Mapping[str, Result]

    def __post_init__(self) -> None:
        self._faults = [(case, fault) for case in self.cases for fault in case.faults]
        self._healthy = [case for case in self.cases if not case.faults]
        self._peers = list(of_peers(self.cases, self.results))

    def __str__(self) -> str:
        of_faults = (
            "Faults",
            "Caught",
            "Only a warning",
            "Inconclusive",
            "Missed",
            "Named first",
            "A wrong cause",
            "A second error",
            "Caught with a hint",
        )
        of_healthy = ("Healthy runs", "Set-ups", "False alarms", "Inconclusive", "Engine tokens", "Seconds")
        of_tools = ("Tool", "Setting", "Faults caught", "False alarms", "Seconds: with logprobs; without")
        return "\n\n".join(
            [
                table(of_faults, self._of_faults()),
                table(of_healthy, self._of_healthy_runs()),
                table(of_tools, self._of_tools()),
            ]
        )

    def write_every_setup(self, folder: Path) -> None:
        of_faults = "Fault", "Outcome", "Findings", "Value", "With a hint", "Peers that catch it"
        of_healthy = "Set-up", "Default runs", "Quick runs", "Outcomes", "Noise nearest its limit"
        write_rows(folder / "faults.csv", of_faults, self._every_fault())
        write_rows(folder / "healthy.csv", of_healthy, self._every_healthy_setup())

    def _run(self, case: Case) -> Summary:
        return self.results[case.key].run

    def _outcome(self, case: Case, fault: Fault) -> str:
        return of_a_fault(case, self._run(case), fault)

    def _with_a_hint(self, case: Case, fault: Fault) -> str:
        hinted = self.results[case.key].hinted
        return of_a_fault(case, hinted, fault) if hinted and self._outcome(case, fault) != "caught" else ""

    def _of_faults(self) -> Iterator[Row]:
        shipped = [(case, fault) for case, fault in self._faults if fault.shipped]
        groups = {
            "All": self._faults,
            "Shipped in a release": shipped,
            "Of those, on miniatures": [(case, fault) for case, fault in shipped if case.is_a_miniature],
            "Of those, held out": [(case, fault) for case, fault in shipped if case.name in mined_ports.FAULTS],
            "With no reference": [(case, fault) for case, fault in self._faults if not case.model],
        }
        for name, faults in ((name, faults) for name, faults in groups.items() if faults):
            outcomes = [self._outcome(*each) for each in faults]
            yield (
                name,
                _rate(outcome == "caught" for outcome in outcomes),
                *map(outcomes.count, ("only a warning", "inconclusive", "missed")),
                _rate(is_named_first(case, self._run(case), fault) for case, fault in faults),
                sum(has_a_wrong_cause(case, self._run(case)) for case, _ in faults),
                sum(has_a_second_error(case, self._run(case), fault) for case, fault in faults),
                outcomes.count("caught") + sum(self._with_a_hint(*each) == "caught" for each in faults),
            )

    def _of_healthy_runs(self) -> Iterator[Row]:
        for name, cases in (
            ("All", self._healthy),
            ("At the default depth", [case for case in self._healthy if case.depth == "standard"]),
            ("At the quick depth", [case for case in self._healthy if case.depth == "quick"]),
            ("Miniatures", [case for case in self._healthy if case.is_a_miniature]),
            ("With no reference", [case for case in self._healthy if not case.model]),
            ("Not on llama.cpp", [case for case in self._healthy if case.name in ON_OTHER_ENGINES]),
            (
                "Other models than SmolLM2 and GPT-2",
                [case for case in self._healthy if case.setup.model not in (SMOLLM, GPT2)],
            ),
        ):
            outcomes = [of_a_healthy_run(case, self._run(case)) for case in cases]
            yield (
                name,
                len({case.name for case in cases}),
                _rate(outcome == "false alarm" for outcome in outcomes),
                outcomes.count("inconclusive"),
                *_costs([self._run(case) for case in cases]),
            )

    def _seconds(self, peer: str | None) -> str:
        """Of healthy quick runs of SmolLM2. Those with logprobs are those that the KL divergence can score."""
        results = [self.results[c.key] for c in self._healthy if c.depth == "quick" and c.model == SMOLLM]
        groups = ([r for r in results if (KL in r.peers) == has_logprobs] for has_logprobs in (True, False))
        runs = ([r.peers[peer] if peer else r.run for r in group if not peer or peer in r.peers] for group in groups)
        return "; ".join(_costs(group)[1] if group else "none" for group in runs)

    def _of_tools(self) -> Iterator[Row]:
        caught = _rate(self._outcome(*each) == "caught" for each in self._faults)
        false = _rate(of_a_healthy_run(case, self._run(case)) == "false alarm" for case in self._healthy)
        yield "gencheck", "none", caught, false, self._seconds(None)
        for peer, setting, alarms in self._peers:
            caught = _rate(alarms[case.key] for case, _ in self._faults if case.key in alarms)
            false = _rate(alarms[case.key] for case in self._healthy if case.key in alarms)
            yield peer, setting, caught, false, self._seconds(peer)

    def _every_fault(self) -> Iterator[Row]:
        at_their_best: Iterable[Verdicts] = {verdicts.peer: verdicts for verdicts in self._peers}.values()
        for case, fault in self._faults:
            run, outcome, drawn = self._run(case), self._outcome(case, fault), case.setup.value
            fitted = next((f.params.get("value") for f in filter(fault.is_named_by, run.findings)), None)
            yield (
                ", ".join(filter(None, (case.name, fault.name))) + " (shipped)" * fault.shipped,
                outcome + ", not named first" * (not is_named_first(case, run, fault)),
                findings_in_words(news(case, run, fault)),
                f"{fitted:,g} for {drawn:,g}" if fitted and drawn else "",
                self._with_a_hint(case, fault),
                ", ".join(verdicts.peer for verdicts in at_their_best if verdicts.alarms.get(case.key)),
            )

    def _every_healthy_setup(self) -> Iterator[Row]:
        by_name = defaultdict(list)
        for case in self._healthy:
            by_name[case.name].append(case)
        for name, cases in by_name.items():
            depths, outcomes = Counter(c.depth for c in cases), Counter(said(c, self._run(c)) for c in cases)
            noises = filter(None, (self._run(case).noise for case in cases))
            nearest = max(noises, key=lambda noise: noise[0] / noise[1], default=None)
            in_words = "; ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
            yield name, depths["standard"], depths["quick"], in_words, "{} of {}".format(*nearest) if nearest else ""
