"""Puts findings in order, gives each its fix, and reaches the verdict."""

from collections import defaultdict
from collections.abc import Sequence
from string import Formatter

from gencheck.checks.agreement import FEWEST_TOKENS
from gencheck.checks.table import not_made
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.exchange import OWN_CASE
from gencheck.records.finding import SEVERITIES, Finding
from gencheck.records.run import CaseResult, Run
from gencheck.runner.options import Options

# Each of these is a closer account of the same disagreement.
_ACCOUNT_FOR_NOISE = ("weights", "constant-token", "temperature", "empty")
_CHARACTERS_A_TOKEN = 3
_ANOTHER_MODELS_AGREEMENT = 0.7
_FOR_THE_MODEL = "This is no fault of the engine. Change the sampling settings, or use a larger model."
_WITHOUT_REFERENCE = "Add --model to learn whether the model would write this too. "


def conclude(run: Run, findings: Sequence[Finding], options: Options, *, has_reference: bool) -> None:
    run.findings = arranged(findings)
    for finding in run.findings:
        if not has_reference and finding.id in ("loop", "run-on", "broken-text"):
            _soften_if_a_small_model_may_do_it(run, finding)
        finding.fix = finding.fix or fix_for(finding, run.engine.remedies, has_reference)
    run.findings = arranged(run.findings)
    run.cases = _cases(run)
    if options.baseline:
        _add_what_a_baseline_cannot_tell(run)
    if any(map(run.fails_on, run.findings)):
        run.verdict = "fail"
    else:
        run.reason = _doubt(run, options, has_reference)
        run.verdict = "inconclusive" if run.reason else "pass"


def _add_what_a_baseline_cannot_tell(run: Run) -> None:
    if run.noise and run.noise.agreement < _ANOTHER_MODELS_AGREEMENT and run.findings:
        run.findings[0].evidence.notes.append(f"Check that the engine runs {run.model}, as the baseline does.")
    for finding in run.findings:
        if finding.id == "unexplained" or "--weights" in finding.fix:
            finding.fix = f"Run it with --model in place of --baseline, to look for more causes. {finding.fix}"
        elif finding.id in ("rope-base", "rope-scale"):
            finding.evidence.notes.append("A baseline holds one value of it; --model fits the engine's own.")


def arranged(findings: Sequence[Finding]) -> list[Finding]:
    """Worst first, causes before their symptoms, and each fault once."""
    merged: dict[object, Finding] = {}
    for finding in sorted(findings, key=_rank):
        apart_by = {"parameter-ignored": "parameter", "weights": "kind", "rope-scale": "scaling"}.get(finding.id, "")
        first = merged.setdefault((finding.id, finding.params.get(apart_by)), finding)
        # Broken text that is the engine's fault on some prompts is not excused on the others.
        if first is not finding and (first.severity == finding.severity or CATALOGUE[first.id].topic == "Text"):
            first.exchanges = list(dict.fromkeys(first.exchanges + finding.exchanges))
            if first.evidence.seen and first.evidence.out_of:
                first.evidence.seen = min(len(first.exchanges), first.evidence.out_of)
    kept = list(merged.values())
    unexplained = merged.get(("unexplained", None))
    if unexplained and any(map(_accounts_for_noise, kept)):
        kept.remove(unexplained)
    elif unexplained and unexplained.severity == "error":
        for symptom in [finding for finding in kept if _is_stray_symptom(finding)]:
            unexplained.evidence.notes.append(f"{symptom.id} shows too, in {', '.join(symptom.exchanges[:3])}.")
            kept.remove(symptom)
    return kept


def _is_widespread(finding: Finding) -> bool:
    return 3 * (finding.evidence.seen or 0) >= (finding.evidence.out_of or 0)


def _accounts_for_noise(finding: Finding) -> bool:
    is_about_greedy = not finding.params.get("asked")
    return (
        finding.id in _ACCOUNT_FOR_NOISE and finding.severity == "error" and is_about_greedy and _is_widespread(finding)
    )


def _is_stray_symptom(finding: Finding) -> bool:
    """Broken text on a few built-in probes, from an engine that is wrong everywhere."""
    on_probes = all(name.startswith("agreement-") for name in finding.exchanges)
    return CATALOGUE[finding.id].topic == "Text" and on_probes and not _is_widespread(finding)


def _rank(finding: Finding) -> tuple[int, int]:
    if finding.id in ("weights", "eos-ignored"):
        place = 0
    elif "gain" in finding.params:
        place = 1
    elif finding.id == "unexplained":
        place = 3
    else:  # Broken text in most replies says more than the noise does; in a few, less.
        is_occasional = 2 * (finding.evidence.seen or 0) < (finding.evidence.out_of or 0)
        place = 4 if CATALOGUE[finding.id].topic == "Text" and is_occasional else 2
    return SEVERITIES.index(finding.severity), place


def _soften_if_a_small_model_may_do_it(run: Run, finding: Finding) -> None:
    """The built-in probes are greedy, which makes healthy small models loop now and then."""
    probes = {exchange.id for exchange in run.exchanges if not exchange.is_own}
    if set(finding.exchanges) <= probes:
        finding.severity = "warning"


def fix_for(finding: Finding, remedies: dict[str, str], has_reference: bool = True) -> str:
    entry = CATALOGUE[finding.id]
    if finding.blame == "model" and entry.topic == "Text":
        return _FOR_THE_MODEL
    if finding.severity == "info":
        return ""
    opening = _WITHOUT_REFERENCE if finding.blame == "unknown" and not has_reference and entry.topic == "Text" else ""
    for template in (remedies.get(finding.id, ""), entry.fix):
        needed = {name for _, name, _, _ in Formatter().parse(template) if name}
        if template and all(finding.params.get(name) is not None for name in needed):
            return opening + template.format_map(finding.params)
    return entry.general_fix


def _cases(run: Run) -> list[CaseResult]:
    groups = defaultdict(list)
    for exchange in run.exchanges:
        if exchange.check == OWN_CASE:
            groups[exchange.probe].append(exchange)
    cases = []
    for group in groups.values():
        ids = [exchange.id for exchange in group]
        counts = {}
        for finding in run.findings:
            # Identical replies are judged once, and count as often as they came.
            texts = {(e.reply.text, e.reply.error) for e in group if e.id in finding.exchanges}
            counts[finding.id] = sum((exchange.reply.text, exchange.reply.error) in texts for exchange in group)
        seen, unanswered = {name: n for name, n in counts.items() if n}, sum(not e.answered for e in group)
        cases.append(CaseResult(prompt=group[0].request.text, exchanges=ids, seen=seen, unanswered=unanswered))
    return cases


def _doubt(run: Run, options: Options, has_reference: bool) -> str:
    results = {check.name: check for check in run.checks}
    if run.interrupted:
        return run.interrupted
    if options.collect_only:
        return "The replies were only collected; judge them with gencheck audit."
    if run.unreadable and not run.replies:
        return "No reply could be read."
    if not has_reference and results["text"].status == "skipped":
        return f"No text could be checked: {results['text'].note}."
    if not has_reference:
        return "Without --model or --baseline, only the text could be checked." if run.command == "run" else ""
    if results["agreement"].status == "skipped" and not _sampling_will_do(run):
        return f"There is too little evidence: {results['agreement'].note}."
    if "path" in results and results["path"].status == "skipped":
        return f"There is too little evidence: {results['path'].note}; give --model instead of --baseline."
    own = [exchange for exchange in run.exchanges if exchange.check == OWN_CASE]
    if own and not any(exchange.answered for exchange in own):
        return f"The engine did not answer your own request ({own[0].reply.error})."
    if skipped := not_made(options.only, run.checks):
        return f"The check {skipped.name} could not be made: {skipped.note}."
    return ""


def _sampling_will_do(run: Run) -> bool:
    """The user's own replies need no greedy ones beside them, if enough of them were found to be the model's."""
    excused = {name for finding in run.findings if finding.blame == "model" for name in finding.exchanges}
    characters = sum(len(exchange.reply.text) for exchange in run.exchanges if exchange.id in excused)
    is_enough = run.sampling or characters >= _CHARACTERS_A_TOKEN * FEWEST_TOKENS
    return bool(is_enough and (run.command == "audit" or run.cases))
