"""Turns the findings of a run file into regressions of a baseline. It needs no model."""

from gencheck.checks import regressions, text
from gencheck.checks.table import CHECKS
from gencheck.judging.findings import TOLD_APART_BY
from gencheck.records.baseline import Baseline, Regression
from gencheck.records.errors import GencheckError
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.run import Run

_SHOW_WITHOUT_A_MODEL = (
    *text.CHECK.finds,
    "eos-ignored",
    "eos-padding",
    "tool-call",
    "reasoning",
    "engine-error",
    "refused",
)
_ALSO_THE_MODELS = ("loop", "run-on")


def added(baseline: Baseline, run: Run, wanted: str | None) -> list[Regression]:
    """Of the finding `wanted`, else of each error, else of each warning. One that it has already is not added twice."""
    problems = [found for found in run.findings if found.severity != "info" and wanted in (None, found.id)]
    problems = [found for found in problems if found.severity == "error"] or problems
    if not problems:
        has = ", ".join(found.id for found in run.findings if found.severity != "info")
        raise GencheckError(
            f"The run has no finding {wanted}; choose from {has}."
            if has
            else "The run found no fault; add one that failed."
        )
    by_id = {exchange.id: exchange for exchange in run.exchanges if not exchange.is_redacted}
    made = [_regression(baseline, found, by_id.get(found.example or "")) for found in problems]
    if not any(made):
        raise GencheckError(
            f"The run has no request on which {problems[0].id} shows for sure without the model; "
            "add your prompt with gencheck record --prompts, and use a run file that is not redacted."
        )
    for regression in filter(None, made):
        alike = (each.model_copy(update={"summary": regression.summary}) for each in baseline.regressions)
        baseline.regressions += [regression] * (regression not in list(alike))
    return list(filter(None, made))


def _regression(baseline: Baseline, found: Finding, example: Exchange | None) -> Regression | None:
    params = {name: found.params[name] for name in [TOLD_APART_BY.get(found.id, "")] if found.params.get(name)}
    made, shown = Regression(finding=found.id, summary=found.summary, params=params), found.reproduction
    if shown and shown.is_exact:
        return made.model_copy(update={"request": shown.request, "expected": shown.expected})
    if not example:
        return None
    if check := next((c for c in CHECKS if c.name == example.check and c.depth != "quick"), None):
        has_its_prompts = any(probe.check == check.name for probe in baseline.probes) or not check.needs_reference
        return made.model_copy(update={"check": check.name}) if has_its_prompts else None
    is_about_its_prompt = found.id == "chat-template" and found.evidence.prompts and not example.request.is_plain
    if is_about_its_prompt and found.evidence.prompts:
        made.notes = {"prompt": found.evidence.prompts.expected}
    elif (
        example.check == regressions.NAME
        or found.id not in _SHOW_WITHOUT_A_MODEL
        or not _shows_in_its_text(found, example)
    ):
        return None
    return made.model_copy(update={"request": example.request})


def _shows_in_its_text(found: Finding, example: Exchange) -> bool:
    if found.id in ("tool-call", "reasoning", "engine-error", "refused"):
        return True
    defect = text.defect_in(example)
    return bool(defect and defect.id == found.id and (found.id not in _ALSO_THE_MODELS or found.blame == "engine"))
