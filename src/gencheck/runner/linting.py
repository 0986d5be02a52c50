"""Checks a model's own files. It fetches no weights."""

from collections.abc import Callable, Iterable

from gencheck.diagnosis.weights import compare_weights
from gencheck.lint import conversion, declarations, end_tokens
from gencheck.model.card import ModelCard, read_card
from gencheck.model.hub import has_weights
from gencheck.model.template import TemplateRefuses
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.finding import SEVERITIES, Finding
from gencheck.records.run import CheckResult, Run
from gencheck.runner.examination import new_run
from gencheck.runner.options import Options

RULES: dict[str, Callable[[ModelCard], Iterable[Finding]]] = {
    "end tokens": end_tokens.disagreements,
    "BOS": declarations.doubled_bos,
    "AutoTokenizer": declarations.auto_tokenizer,
    "sampling defaults": declarations.sampling_defaults,
    "RoPE scaling": declarations.rope_scaling,
}


def lint_model(name: str, options: Options, listener: Listener) -> Run:
    """`options.model` is the source of a GGUF file."""
    run, card, rules = (
        new_run("lint", options),
        read_card(name, trust_remote_code=options.trust_remote_code),
        dict(RULES),
    )
    run.model = name
    if options.model:
        if not card.gguf:
            raise GencheckError(f"--model names the source of a GGUF file, and {name} is none; leave it out.")
        source = read_card(options.model, trust_remote_code=options.trust_remote_code)
        rules["header against its source"] = lambda file: conversion.differences(file, source)
        if source.gguf or has_weights(source.folder):
            rules["tensors against their source"] = lambda _: compare_weights(source, name, listener)
        else:
            run.checks.append(
                CheckResult(name="tensors", status="skipped", note="the source's weights are not on this machine")
            )
    for rule, find in rules.items():
        try:
            findings = list(find(card))
        except TemplateRefuses as error:
            findings = [Finding(id="chat-template", blame="model", summary=str(error))]
        run.findings += findings
        note = f"{len(findings)} found" if findings else "nothing found"
        run.checks.append(
            CheckResult(name=rule, status="fail" if any(map(run.fails_on, findings)) else "pass", note=note)
        )
    for finding in run.findings:
        finding.fix = finding.fix or ("" if finding.severity == "info" else CATALOGUE[finding.id].fix)
    run.findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    run.verdict = "fail" if any(map(run.fails_on, run.findings)) else "pass"
    return run
