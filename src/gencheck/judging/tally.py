"""What the checks made of one batch of exchanges. Tallies add up, so a large audit is judged like one run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from gencheck.checks.base import Judgement
from gencheck.judging.findings import fault_key
from gencheck.judging.ledger import Entry, cases_of, coverage_of, entries
from gencheck.records.batching import in_batches
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.coverage import EXCUSED, JUDGED, Coverage
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.run import CaseResult

MOST_EXAMPLES, MOST_LISTED_IDS = 200, 100_000
_MOST_BYTES_OF_EXAMPLES = 2 * 2**20


@dataclass(frozen=True)
class Tally:
    coverage: Coverage = field(default_factory=Coverage)
    judgements: Mapping[str, Judgement] = field(default_factory=dict)
    """By the name of the check."""
    troubled: Sequence[Exchange] = ()
    """Examples of the requests that failed, were refused or needed a retry."""
    cases: Sequence[CaseResult] = ()

    @classmethod
    def of(cls, ledger: Sequence[Entry], judgements: Mapping[str, Judgement] | None = None) -> "Tally":
        troubled = [
            e
            for e, outcome in ledger
            if outcome not in EXCUSED and (e.reply.retried if outcome == JUDGED else not e.answered or e.reply.retried)
        ]
        return cls(coverage_of(ledger), judgements or {}, _examples(troubled), cases_of(ledger))

    @classmethod
    def of_unjudged(cls, exchanges: Sequence[Exchange], reason: str) -> "Tally":
        """A request that failed counts as that."""
        return cls.of([Entry(e, reason if e.answered else outcome) for e, outcome in entries(exchanges, None)])

    @classmethod
    def of_lost(cls, exchanges: Sequence[Exchange]) -> "Tally":
        """Requests that were in flight when the engine was lost."""
        ledger = [Entry(exchange, "no-reply") for exchange in exchanges]
        return cls(coverage_of(ledger), cases=cases_of(ledger))

    @property
    def findings(self) -> list[Finding]:
        return [finding for judgement in self.judgements.values() for finding in judgement.findings]

    def __add__(self, other: "Tally") -> "Tally":
        judgements = dict(self.judgements)
        for name, judgement in other.judgements.items():
            judgements[name] = _merged(judgements[name], judgement) if name in judgements else judgement
        troubled = _examples([*self.troubled, *other.troubled])
        return Tally(self.coverage + other.coverage, judgements, troubled, [*self.cases, *other.cases])


def _examples(troubled: Sequence[Exchange]) -> list[Exchange]:
    """Of each kind, so that many refusals cannot crowd an error out."""
    kinds = [(exchange.answered, exchange.reply.refused) for exchange in troubled]
    of_kind = ([e for e, other in zip(troubled, kinds, strict=True) if other == kind] for kind in sorted(set(kinds)))
    return [e for group in of_kind for e in next(in_batches(group, MOST_EXAMPLES, _MOST_BYTES_OF_EXAMPLES))]


def _merged(first: Judgement, second: Judgement) -> Judgement:
    """Whatever their outcomes, every finding stays."""
    gravest = max(first, second, key=lambda judgement: ("skipped", "made", "inconclusive").index(judgement.outcome))
    counts = tuple(map(sum, zip_longest(first.counts, second.counts, fillvalue=0)))
    groups: dict[object, list[Finding]] = {}
    for finding in (*first.findings, *second.findings):
        groups.setdefault((fault_key(finding), finding.severity, finding.blame), []).append(finding)
    noises = [judgement.noise for judgement in (first, second) if judgement.noise]
    return replace(
        gravest,
        findings=[_pooled(group, counts[0]) if any(counts) else group[0] for group in groups.values()],
        noise=max(noises, key=lambda noise: (noise.left > noise.limit, noise.tokens), default=None),
        sampling=first.sampling or second.sampling,
        counts=counts,
        rollouts=first.rollouts + second.rollouts
        if first.rollouts and second.rollouts
        else first.rollouts or second.rollouts,
    )


def _pooled(group: list[Finding], replies: int) -> Finding:
    first, ids = group[0], group[0].exchanges
    for other in group[1:]:
        ids = ids if len(ids) >= MOST_LISTED_IDS else (ids + other.exchanges)[:MOST_LISTED_IDS]
    if not first.evidence.out_of:
        return first.model_copy(update={"exchanges": ids})
    seen = sum(finding.evidence.seen or 0 for finding in group)
    rate = (
        {"value": round(seen / replies, 6)} if first.blame == "unknown" or CATALOGUE[first.id].topic == "Text" else {}
    )
    evidence = first.evidence.model_copy(update={"seen": seen, "out_of": replies})
    return first.model_copy(update={"exchanges": ids, "evidence": evidence, "params": first.params | rate})
