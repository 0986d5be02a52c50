"""Puts findings in order, each fault once, and gives each its fix."""

import math
import shlex
from collections.abc import Iterable
from string import Formatter

from gencheck.model.gguf_file import is_gguf
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.finding import SEVERITIES, Finding
from gencheck.records.run import Noise, Run

# Each of these is a closer account of the same disagreement as `unexplained`.
_ACCOUNT_FOR_NOISE = ("weights", "constant-token", "temperature", "empty", "wrong-reply", "intermittent", "drift")
_MAIN_PATHS = ("a batch", "decoding")  # The narrower first.
TOLD_APART_BY = {
    "parameter-ignored": "parameter",
    "repetition-penalty": "parameter",
    "rope-scale": "scaling",
    "config-field": "field",
    "chat-template": "part",
    **dict.fromkeys(("weights", "tool-call", "reasoning", "image-ignored", "image-preprocessing"), "kind"),
}
_FAULTS_WITH_ANY_MODEL = ("engine-error", "constant-token", "salad")
_ANOTHER_MODELS_AGREEMENT, _DEFAULT_ROPE_BASE = 0.7, 10_000
_FOR_THE_MODEL = "This is no fault of the engine. Change the sampling settings, or use a larger model."
_WITHOUT_REFERENCE = "Add --model to learn whether the model would write this too. "


def for_the_report(findings: Iterable[Finding], run: Run, noise: Noise | None) -> list[Finding]:
    """Copies, so that the follow-up can add to them."""
    copies = [finding.model_copy(deep=True) for finding in findings]
    if run.miniature and not run.miniature.has_own_tokenizer:
        _allow_for_a_borrowed_tokenizer(copies)
    listed = _arranged(copies)
    for finding in listed:
        finding.fix = finding.fix or fix_for(finding, run)
    if run.baseline:
        _add_what_a_baseline_cannot_tell(listed, run.model, noise)
    if run.model_was_found and run.model != run.engine.checkpoint:
        _allow_for_another_model(listed, run.model)
    for finding in listed:
        if _is_likely_a_flag(finding):
            finding.blame = "settings"
        if finding.severity == "warning" and finding.id in run.accepted:
            finding.severity = "info"
            finding.evidence.notes.append("This warning was accepted.")
    return sorted(listed, key=lambda finding: SEVERITIES.index(finding.severity))


def _is_likely_a_flag(finding: Finding) -> bool:
    """A port that does not read a value falls back to the default, or errs in some layers. It invents none."""
    params = finding.params
    if finding.blame != "engine" or "layer_type" in params:
        return False
    if finding.id == "rope-base":
        return not math.isclose(params.get("value") or _DEFAULT_ROPE_BASE, _DEFAULT_ROPE_BASE, rel_tol=0.25)
    return finding.id == "eos-suppressed" or (finding.id == "rope-scale" and (params.get("value") or 0) > 1)


def _allow_for_a_borrowed_tokenizer(findings: list[Finding]) -> None:
    for finding in (finding for finding in findings if finding.id in ("tokenizer", "bos", "chat-template")):
        finding.severity, finding.blame = "info", "model"
        finding.evidence.notes.append("The tokenizer is borrowed, and an engine may have the model's own built in.")


def _allow_for_another_model(findings: list[Finding], model: str | None) -> None:
    """The model was found by its name. A fine-tune of that name would disagree with it as a broken engine does."""
    if not (unexplained := next((finding for finding in findings if _fits_another_model(finding)), None)):
        return
    doubt = (
        "was its own reference" if is_gguf(model or "") else "was found by its name, and may not be the engine's model"
    )
    unexplained.evidence.notes.append(f"{model} {doubt}. Give --model.")
    for finding in findings:
        if finding.severity == "error" and finding.id not in _FAULTS_WITH_ANY_MODEL:
            finding.severity, finding.blame = "warning", "unknown"
    findings.sort(key=_rank)


def _fits_another_model(finding: Finding) -> bool:
    return finding.id == "unexplained" or (finding.id, finding.params.get("kind")) == ("weights", "changed")


def fault_key(finding: Finding) -> object:
    if finding.id == "layer":
        return finding.id, *map(finding.params.get, ("layer", "part", "kind"))
    by_layer_type = [finding.params["layer_type"]] if "layer_type" in finding.params else []
    return finding.id, finding.params.get(TOLD_APART_BY.get(finding.id, "")), *by_layer_type


def _add_what_a_baseline_cannot_tell(findings: list[Finding], model: str | None, noise: Noise | None) -> None:
    if noise and noise.agreement < _ANOTHER_MODELS_AGREEMENT and findings:
        findings[0].evidence.notes.append(f"Check that the engine runs {model}, as the baseline does.")
    for finding in findings:
        if finding.id == "unexplained" or "--weights" in finding.fix:
            finding.fix = f"Run it with --model in place of --baseline, to look for more causes. {finding.fix}"
        elif finding.id in ("rope-base", "rope-scale"):
            finding.evidence.notes.append("A baseline holds one value of it; --model fits the engine's own.")


def _arranged(findings: list[Finding]) -> list[Finding]:
    """Worst first, causes before their symptoms, and each fault once."""
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=_rank):
        first = merged.setdefault(fault_key(finding), finding)
        # Broken text that is the engine's fault on some prompts is not excused on the others.
        if first is not finding and (first.severity == finding.severity or CATALOGUE[first.id].topic == "Text"):
            first.exchanges = list(dict.fromkeys(first.exchanges + finding.exchanges))
            if first.evidence.seen and first.evidence.out_of:
                first.evidence.seen = min(max(first.evidence.seen, len(first.exchanges)), first.evidence.out_of)
            if not _is_widespread(first) and _is_widespread(finding):  # It was counted among other replies.
                first.evidence.seen, first.evidence.out_of = finding.evidence.seen, finding.evidence.out_of
    if ("cache", None) in merged:  # That is why some replies were wrong.
        merged.pop(("intermittent", None), None)
    if any(finding.is_cause and finding.severity == "error" for finding in merged.values()):  # That is the drift.
        merged.pop(("drift", None), None)
    of_a_path = _say_which_path(merged)
    kept = sorted(merged.values(), key=_rank)
    unexplained = merged.get(("unexplained", None), of_a_path)
    if unexplained and any(map(_accounts_for_noise, kept)):
        kept.remove(unexplained)
        unexplained = None
    unexplained = unexplained or merged.get(("drift", None))
    if unexplained and unexplained.severity == "error":
        for symptom in [finding for finding in kept if _is_minor_symptom(finding)]:
            unexplained.evidence.notes.append(f"{symptom.id} shows too, in {', '.join(symptom.exchanges[:3])}.")
            kept.remove(symptom)
        unexplained.evidence.notes = list(dict.fromkeys(unexplained.evidence.notes))  # A saved run has them already.
    return kept


def _say_which_path(merged: dict[object, Finding]) -> Finding | None:
    """A fault of the main replies that another path of the engine lacks is one finding. It stands for their noise."""
    by_path = {finding.params.get("path"): key for key, finding in merged.items()}
    keys = [by_path[path] for path in _MAIN_PATHS if path in by_path]
    if not keys:
        return None
    path, *_ = (merged.pop(key) for key in keys)
    if cause := next((each for each in merged.values() if each.is_cause and each.id != "intermittent"), None):
        cause.summary += f" It shows only in {path.params['path']}."
        return None
    merged[keys[0]] = path
    for name in ("unexplained", "intermittent") * (path.severity == "error"):
        merged.pop((name, None), None)
    return path


def _is_widespread(finding: Finding) -> bool:
    return 3 * (finding.evidence.seen or 0) >= (finding.evidence.out_of or 0)


def _accounts_for_noise(finding: Finding) -> bool:
    is_about_greedy, is_enough = (
        not finding.params.get("asked"),
        _is_widespread(finding) or finding.id == "intermittent",
    )
    return finding.id in _ACCOUNT_FOR_NOISE and finding.severity == "error" and is_about_greedy and is_enough


def _is_minor_symptom(finding: Finding) -> bool:
    """Broken text on a few built-in probes, from an engine that is wrong everywhere."""
    on_probes = all(name.startswith("agreement-") for name in finding.exchanges)
    return CATALOGUE[finding.id].topic == "Text" and on_probes and not _is_widespread(finding)


def _rank(finding: Finding) -> tuple[int, int, float, int, str]:
    if finding.id in ("weights", "eos-ignored"):
        place = 0
    elif finding.is_cause:
        place = 1
    elif finding.id == "unexplained":
        place = 3
    else:  # Broken text in most replies says more than the noise does; in a few, less.
        is_occasional = 2 * (finding.evidence.seen or 0) < (finding.evidence.out_of or 0)
        place = 4 if CATALOGUE[finding.id].topic == "Text" and is_occasional else 2
    size = -finding.params.get("gain", 0), -(finding.evidence.seen or len(finding.exchanges))
    return SEVERITIES.index(finding.severity), place, *size, finding.id


def fix_for(finding: Finding, run: Run) -> str:
    entry = CATALOGUE[finding.id]
    if finding.blame == "model" and entry.topic == "Text":
        return _FOR_THE_MODEL
    if finding.severity == "info" and (finding.blame == "model" or entry.topic != "Sampler"):
        return ""
    opening = _WITHOUT_REFERENCE if finding.blame == "unknown" and not run.reference and entry.topic == "Text" else ""
    names = {
        "weight_file": shlex.quote(run.engine.weight_file or "FILE.gguf"),
        "model": shlex.quote(run.model or "MODEL"),
    }
    values = names | finding.params
    penalty = finding.params.get("parameter") if finding.id == "repetition-penalty" else None
    remedy = penalty if penalty in ("frequency_penalty", "presence_penalty") else finding.id
    for template in (run.engine.remedies.get(remedy, ""), entry.fix):
        needed = {name for _, name, _, _ in Formatter().parse(template) if name}
        if template and all(values.get(name) is not None for name in needed):
            return opening + template.format_map(values)
    return entry.general_fix
