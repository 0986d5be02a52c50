"""Whether an engine is sound enough to record a baseline from."""

import tempfile
from collections import Counter
from pathlib import Path

from gencheck.checks import text
from gencheck.checks.defects.base import Defect
from gencheck.engines.base import Engine
from gencheck.model.card import ModelCard
from gencheck.options import Options
from gencheck.records.baseline import Baseline, save_baseline
from gencheck.records.coverage import CHATS, RAW_PROMPTS, group_of
from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.run import Run
from gencheck.runner.live import run_engine
from gencheck.scorers.engine_paths import has_ended
from gencheck.stats import thresholds

# The share of replies in which a small healthy model may show each. Anything else may show in one.
_EXCUSED = {"loop": 0.6, "run-on": 0.6, "broken-text": 0.2, "empty": 0.25}
_CHECK_IT = "check it with gencheck run"


def _untrusted(target: str, problem: str, step: str = _CHECK_IT) -> GencheckError:
    return GencheckError(f"{target} cannot be trusted for a baseline, since {problem}; {step}.")


def require_sound_text(exchanges: list[Exchange], target: str, card: ModelCard | None) -> None:
    answered = [exchange for exchange in exchanges if exchange.answered]
    if len(answered) < thresholds.LEAST_JUDGED * len(exchanges):
        error = next(exchange.reply.error for exchange in exchanges if not exchange.answered)
        raise _untrusted(target, f"it answers only {len(answered)} of {len(exchanges)} requests ({error})")
    # Servers wrap a base model's chats in a stock template, which it then imitates.
    for_chats = _CHECK_IT + ("" if card else ", or add --model if it serves a base model")
    if defect := _inexcusable_defect(answered):
        raw = [exchange for exchange in answered if not exchange.request.messages]
        raise _untrusted(target, f"a reply {defect.what}", _CHECK_IT if _inexcusable_defect(raw) else for_chats)
    closed = [e for e in answered if e.notes["closed"] and e.request.messages and (not card or card.template)]
    if len(closed) > 2 and all(has_ended(e, card) is False and not _reasons(e) for e in closed):
        raise _untrusted(target, "it never stops", for_chats)
    for group in _kinds(answered).values():
        replies = [exchange.reply.text.strip() for exchange in group]
        texts = Counter(reply for reply in replies if len(reply) >= thresholds.LEAST_COPIED_CHARACTERS)
        if (same := max(texts.values(), default=0)) > max(2, len(group) / 2):
            raise _untrusted(target, f"it gives the same reply to {same} different prompts")


def require_every_kind(exchanges: list[Exchange], baseline: Baseline, target: str) -> None:
    """A baseline without its chats would pass an engine that gets every chat wrong."""
    recorded = {path.name for path in baseline.paths}
    for kind, group in _kinds(exchanges).items():
        if (count := sum(e.probe in recorded for e in group)) < thresholds.LEAST_JUDGED_IN_A_GROUP * len(group):
            problem = f"only {count} of its {len(group)} {kind} gave text to record"
            raise _untrusted(target, problem, "turn its reasoning off, or record from --model")


def _kinds(exchanges: list[Exchange]) -> dict[str, list[Exchange]]:
    return {kind: [e for e in exchanges if group_of(e) == kind] for kind in (CHATS, RAW_PROMPTS)}


def _inexcusable_defect(answered: list[Exchange]) -> Defect | None:
    defects = [defect for exchange in answered if (defect := text.defect_in(exchange))]
    kinds = [defect.id if defect.id in _EXCUSED else "" for defect in defects]
    too_common = [kind for kind in kinds if kinds.count(kind) > max(1, _EXCUSED.get(kind, 0) * len(answered))]
    return defects[kinds.index(too_common[0])] if too_common else None


def _reasons(exchange: Exchange) -> bool:
    return exchange.reply.reasoning is not None or "<think>" in exchange.reply.text


def require_a_pass(engine: Engine, baseline: Baseline) -> Run:
    """An engine that samples, or that goes another way from a prefix, would leave a baseline that nothing passes."""
    with tempfile.TemporaryDirectory() as folder:
        save_baseline(baseline, file := Path(folder, "baseline.json"))
        run = run_engine(engine, Options(baseline=str(file), depth="quick"), Listener())
    if run.was_cancelled:
        raise KeyboardInterrupt
    if run.interrupted:
        raise GencheckError(run.interrupted)
    if run.noise and run.noise.agreement < thresholds.LEAST_SELF_AGREEMENT:
        problem = f"it repeats only {run.noise.agreement:.0%} of its own greedy tokens"
        raise _untrusted(engine.info.target, problem, "see that it decodes greedily at temperature 0")
    if run.verdict == "fail":
        raise _untrusted(engine.info.target, f"it fails against its own replies ({run.findings[0].id})")
    if run.verdict == "inconclusive":
        raise _untrusted(engine.info.target, f"it does not pass against its own replies ({first_line(run.reason)})")
    return run
