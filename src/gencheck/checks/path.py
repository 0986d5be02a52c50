"""Against a baseline: how much of the path was reached, and faults that putting the engine back on it would hide."""

from collections import defaultdict

import numpy as np

from gencheck.checks import text
from gencheck.checks.base import Check, Judgement, Skip, finding
from gencheck.checks.defects import find_defect
from gencheck.checks.defects.base import Sample
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.scorers.evidence import Evidence, Scored
from gencheck.scorers.recorded import BaselineScorer
from gencheck.stats import budget
from gencheck.stats.noise import fit_noise, overall_noise

NAME = "path"

_WHOLE, _FEWEST_TOKENS = 0.8, 64
_FEWEST_PATHS = 5
_LEAST_WILD_MARGIN = 2.0
# A healthy 4-bit engine leaves an 8-bit one's path at a third of the words at most.
_MOST_FORKS = 0.4
# Loops and invented turns are what a small healthy model does, once it is off the path.
_NEVER_THE_MODELS = ("constant-token", "salad", "leaked-token", "broken-text")


def _scorer(evidence: Evidence) -> BaselineScorer:
    assert isinstance(evidence.reference, BaselineScorer)
    return evidence.reference


def judge(evidence: Evidence) -> Judgement:
    scorer = _scorer(evidence)
    reached = _tokens_reached(scorer, evidence.ordinary)
    checked = f"{reached:,} of the baseline's {scorer.baseline.tokens:,} tokens were reached"
    findings = broken_off_the_path(evidence) or _wild_forks(evidence) or _too_many_forks(evidence)
    if not findings and reached < _WHOLE * scorer.baseline.tokens:
        is_quiet = overall_noise(evidence.choices(evidence.greedy)) <= evidence.allowance.limit
        if reached < _FEWEST_TOKENS or not is_quiet:
            raise Skip(f"only {checked}")
    return Judgement(checked, findings)


def _tokens_reached(scorer: BaselineScorer, exchanges: list[Exchange]) -> int:
    lengths = [scorer.baseline.tokens_of(path) for path in scorer.baseline.paths]
    return sum(
        int(scores.usable[: lengths[exchange.notes["path"]] - exchange.notes["row"]].sum())
        for exchange, scores in zip(exchanges, scorer.score(exchanges), strict=True)
        if scores
    )


def broken_off_the_path(evidence: Evidence) -> list[Finding]:
    """Nothing is known past a fork, so it takes the same defect on several paths that do not have it themselves."""
    scorer, ends = _scorer(evidence), tuple(evidence.end_tokens.values())
    own = [find_defect(Sample(scorer.text(path.ids), path.prompt or "", None, ends)) for path in scorer.baseline.paths]
    suspect = [name for name in _NEVER_THE_MODELS if sum(defect.id == name for defect in own if defect) < 2]
    groups: dict[str, dict[int, text.Seen]] = defaultdict(dict)
    for exchange, _ in evidence.scored(evidence.ordinary):
        defect = text.defect_in(exchange, ends)
        if defect and defect.id in suspect and not own[exchange.notes["path"]]:
            groups[defect.id].setdefault(exchange.notes["path"], (exchange, defect))
    seen = [pair for group in groups.values() if len(group) >= _FEWEST_PATHS for pair in group.values()]
    return text.without_reference(seen, len(scorer.baseline.paths))


def _wild_forks(evidence: Evidence) -> list[Finding]:
    """Rounding forks at near ties. A reply that goes wrong for good is one far-off token among many sound ones."""
    scorer = _scorer(evidence)
    if not scorer.baseline.has_rivals:
        return []
    noise = min(fit_noise(evidence.choices(evidence.greedy)).scale, evidence.allowance.limit)
    margin = max(_LEAST_WILD_MARGIN, 8 * noise, 8 * scorer.baseline.own_noise)
    firsts = evidence.scored([exchange for exchange in evidence.greedy if not exchange.is_resumed])
    chats = [pair for pair in firsts if pair[0].request.messages]
    raw = [pair for pair in firsts if not pair[0].request.messages]
    for what, group in (("chats", chats), ("raw prompts", raw)):
        forks = [(pair, row) for pair in group if (row := _fork(evidence, pair)) is not None]
        # With experts, a routing tie moves single tokens as far; but not the first of most replies.
        wild = [(p, row) for p, row in forks if _is_wild(p, row, margin) and not (scorer.has_experts and row)]
        if len(wild) >= max(_FEWEST_PATHS, len(forks) / 2):
            (exchange, scores), row = wild[0]
            where = (
                "at once" if all(row == 0 for _, row in wild) else f"after {np.median([r for _, r in wild]):.0f} tokens"
            )
            summary = f"In {len(wild)} of {len(group)} {what} the engine leaves the model's path {where}, "
            return [
                finding(
                    "unexplained",
                    summary + "for a token that no rounding would choose.",
                    [exchange for (exchange, _), _ in wild],
                    spot=evidence.spot(exchange, scores, row),
                    out_of=len(group),
                    value=round(len(wild) / len(group), 3),
                    position=0,
                )
            ]
    return []


def _fork(evidence: Evidence, pair: Scored) -> int | None:
    scores = evidence.reference.comparable(pair[1])
    rows = np.flatnonzero(scores.usable & (scores.tokens != scores.top_ids[:, 0]))
    return int(rows[0]) if len(rows) else None


def _is_wild(pair: Scored, row: int, margin: float) -> bool:
    scores = pair[1]
    is_unlisted = scores.tokens[row] not in scores.top_ids[row]
    # An unlisted token's margin is only known to be at least the last listed one's.
    return bool(scores.margins[row] > (max(_LEAST_WILD_MARGIN, margin / 2) if is_unlisted else margin))


def _too_many_forks(evidence: Evidence) -> list[Finding]:
    """All that a baseline without logprobs can tell of the maths."""
    choices = evidence.choices(evidence.greedy)
    forks, allowed = round((1 - choices.agreement) * len(choices)), _MOST_FORKS * len(choices)
    if _scorer(evidence).baseline.has_rivals or budget.poisson_tail(forks, allowed) >= budget.level("noise"):
        return []
    return [
        finding(
            "unexplained",
            "The engine leaves the trusted engine's path more often than rounding can explain.",
            evidence.greedy,
            spot=evidence.worst_spot(evidence.greedy),
            measures=[Measure(name="share of words that differ", value=1 - choices.agreement, limit=_MOST_FORKS)],
            value=round(1 - choices.agreement, 3),
            position=0,
        )
    ]


CHECK = Check(NAME, ("unexplained", *_NEVER_THE_MODELS), judge, depth="quick")
