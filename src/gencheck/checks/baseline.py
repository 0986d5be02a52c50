"""Checks that enough of a baseline was compared, and finds faults that resuming after each fork would hide."""

from collections import defaultdict

import numpy as np

from gencheck.checks import text
from gencheck.checks.agreement import NOISE_TESTS
from gencheck.checks.base import Check, Judgement, finding
from gencheck.checks.defects import find_defect
from gencheck.checks.defects.base import Sample
from gencheck.checks.defects.replies import defect_in
from gencheck.checks.wrong_replies import outlier_margin, outlier_rows
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.scores import Scores
from gencheck.records.skips import Inconclusive
from gencheck.scorers.baseline import BaselineScorer
from gencheck.scorers.measuring import far_forks, noise_of
from gencheck.scorers.observations import Observations
from gencheck.scorers.spots import spot_at, worst_spot
from gencheck.stats import thresholds
from gencheck.stats.budget import poisson_tail

NAME = "path"

# Loops and invented turns are what a small healthy model does, once it has forked.
_NEVER_THE_MODELS = ("constant-token", "salad", "leaked-token", "broken-text")


def _scorer(inputs: Observations) -> BaselineScorer:
    assert isinstance(inputs.reference, BaselineScorer)
    return inputs.reference


def judge(inputs: Observations) -> Judgement:
    scorer = _scorer(inputs)
    compared = _tokens_compared(scorer, [exchange for exchange in inputs.main_replies if not exchange.is_own])
    checked = f"{compared:,} of the baseline's {scorer.baseline.tokens:,} tokens were compared"
    findings = broken_after_forks(inputs) or _forks_to_outliers(inputs) or _too_many_forks(inputs)
    findings = findings or _wrong_on_own_prompts(inputs)
    if not findings and compared < thresholds.LEAST_BASELINE_SHARE * scorer.baseline.tokens:
        is_noisy = noise_of(inputs, inputs.greedy) > inputs.calibration.warn_at
        if compared < thresholds.FEWEST_BASELINE_TOKENS or is_noisy:
            raise Inconclusive(f"only {checked}")
    return Judgement(checked, findings)


def _tokens_compared(scorer: BaselineScorer, exchanges: list[Exchange]) -> int:
    lengths = [scorer.baseline.tokens_of(path) for path in scorer.baseline.paths]
    return sum(
        int(scores.usable[: lengths[exchange.notes["path"]] - exchange.notes["row"]].sum())
        for exchange, scores in zip(exchanges, scorer.score(exchanges), strict=True)
        if scores
    )


def broken_after_forks(inputs: Observations) -> list[Finding]:
    """Nothing is known past a fork, so it takes the same defect on several paths that do not have it themselves."""
    scorer, ends = _scorer(inputs), tuple(inputs.end_tokens.values())
    own = [find_defect(Sample(scorer.text(path.ids), path.prompt or "", None, ends)) for path in scorer.baseline.paths]
    suspect = [name for name in _NEVER_THE_MODELS if sum(defect.id == name for defect in own if defect) <= 1]
    groups: dict[str, dict[int, text.Seen]] = defaultdict(dict)
    for exchange, _ in inputs.scored(inputs.main_replies):
        defect = defect_in(exchange, ends)
        if defect and defect.id in suspect and not own[exchange.notes["path"]]:
            groups[defect.id].setdefault(exchange.notes["path"], (exchange, defect))
    common = [group for group in groups.values() if len(group) >= thresholds.FEWEST_BROKEN_PATHS]
    return text.without_reference([pair for group in common for pair in group.values()], len(scorer.baseline.paths))


def _wrong_on_own_prompts(inputs: Observations) -> list[Finding]:
    """Each counts on its own, as it does with a model."""
    scorer, ends = _scorer(inputs), tuple(inputs.end_tokens.values())
    own = [exchange for exchange, _ in inputs.scored([e for e in inputs.main_replies if e.is_own])]
    broken = [(e, defect) for e in own if (defect := defect_in(e, ends)) and defect.id in _NEVER_THE_MODELS]
    paths = [scorer.paths[exchange.notes["path"]] for exchange, _ in broken]
    recorded = [find_defect(Sample(scorer.text(path.ids), path.prompt or "", None, ends)) for path in paths]
    findings = text.without_reference([pair for pair, too in zip(broken, recorded, strict=True) if not too], len(own))
    far = [exchange for exchange in own if exchange.greedy and far_forks(inputs, inputs.choices([exchange]))]
    if len(far) > scorer.has_experts and not findings:
        summary = "On your own prompt the engine forks from the baseline to a token that no rounding would choose."
        value = round(len(far) / len(own), 3)
        findings.append(finding("unexplained", summary, far, spot=worst_spot(inputs, far), value=value, position=0))
    return findings


def _forks_to_outliers(inputs: Observations) -> list[Finding]:
    """Rounding forks at near ties. A reply that goes wrong for good shows as one outlier among many right tokens."""
    scorer = _scorer(inputs)
    if not scorer.baseline.has_rivals:
        return []
    margin = outlier_margin(inputs)
    firsts = inputs.scored([exchange for exchange in inputs.greedy if not exchange.is_resumed])
    for what, is_chat in (("chats", True), ("raw prompts", False)):
        group = [(exchange, scores) for exchange, scores in firsts if bool(exchange.request.messages) == is_chat]
        forks = [(e, s, row) for e, s in group if (row := _fork(scorer.noise_rows(s))) is not None]
        # With experts, a routing tie moves single tokens as far; but not the first of most replies.
        far = [(e, s, row) for e, s, row in forks if outlier_rows(s, margin)[row] and not (scorer.has_experts and row)]
        if len(far) >= max(thresholds.FEWEST_BROKEN_PATHS, len(forks) / 2):
            rows = [row for *_, row in far]
            where = f"after {np.median(rows):.0f} tokens" if any(rows) else "at once"
            summary = f"In {len(far)} of {len(group)} {what} the engine forks from the baseline {where}, "
            summary += "to a token that no rounding would choose."
            involved, value = [exchange for exchange, *_ in far], round(len(far) / len(group), 3)
            spot = spot_at(inputs, *far[0])
            return [finding("unexplained", summary, involved, spot=spot, out_of=len(group), value=value, position=0)]
    return []


def _fork(scores: Scores) -> int | None:
    rows = np.flatnonzero(scores.usable & (scores.tokens != scores.top_ids[:, 0]))
    return int(rows[0]) if len(rows) else None


def _too_many_forks(inputs: Observations) -> list[Finding]:
    """All that a baseline without logprobs can tell of the forward pass."""
    choices, most = inputs.choices(inputs.greedy), thresholds.MOST_WORD_FORKS
    chance = poisson_tail(round((1 - choices.agreement) * len(choices)), most * len(choices))
    if _scorer(inputs).baseline.has_rivals or chance >= inputs.budget.level("noise", NOISE_TESTS).p_value:
        return []
    return [
        finding(
            "unexplained",
            "The engine forks from the trusted engine's replies more often than rounding can explain.",
            inputs.greedy,
            spot=worst_spot(inputs, inputs.greedy),
            measures=[Measure(name="share of words that differ", value=1 - choices.agreement, limit=most)],
            value=round(1 - choices.agreement, 3),
            position=0,
        )
    ]


CHECK = Check(NAME, ("unexplained", *_NEVER_THE_MODELS), judge, depth="quick")
