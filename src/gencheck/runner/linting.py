"""Checks a model's own files. Of weights, it fetches a few rows at most."""

from collections.abc import Callable, Iterable, Iterator

from gencheck.checks.base import Judgement
from gencheck.checks.weights import NAME, compare_weights
from gencheck.judging.pipeline import conclude
from gencheck.judging.tally import Tally
from gencheck.lint import conversion, declarations, end_tokens, generation_prompt
from gencheck.model.card import ModelCard, read_card
from gencheck.model.hub import has_weights
from gencheck.model.template import TemplateRefuses
from gencheck.options import Options
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.coverage import JUDGED, Coverage
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.finding import SEVERITIES, Finding
from gencheck.records.run import Run
from gencheck.records.skips import Inconclusive, Skip

RULES: dict[str, Callable[[ModelCard], Iterable[Finding]]] = {
    "end tokens": end_tokens.disagreements,
    "BOS": declarations.doubled_bos,
    "generation prompt": generation_prompt.wrong_opening,
    "AutoTokenizer": declarations.auto_tokenizer,
    "sampling defaults": declarations.sampling_defaults,
    "RoPE base": declarations.rope_base_in_the_newer_field,
    "RoPE scaling": declarations.rope_scaling,
}


def lint_model(name: str, options: Options, listener: Listener) -> Run:
    """`options.model` is the source of a GGUF file."""
    card = read_card(name, trust_remote_code=options.trust_remote_code)
    if options.model and not card.gguf:
        raise GencheckError(f"--model names the source of a GGUF file, and {name} is none; leave it out.")
    source = read_card(options.model, trust_remote_code=options.trust_remote_code) if options.model else None
    card, not_made = _as_far_as_it_goes(card)
    judgements = {rule: not_made.get(rule) or _judged(find, card) for rule, find in RULES.items()} | not_made
    judgements |= dict(_of_a_gguf(card, source, listener))
    outcomes = (JUDGED if judgement.outcome == "made" else "skipped" for judgement in judgements.values())
    run, tally = options.new_run("lint"), Tally(Coverage.of(("model files", each) for each in outcomes), judgements)
    run.model, run.findings = name, sorted(tally.findings, key=lambda finding: SEVERITIES.index(finding.severity))
    for finding in run.findings:
        finding.fix = finding.fix or ("" if finding.severity == "info" else CATALOGUE[finding.id].fix)
    return conclude(run, tally, options.for_judging())


def _as_far_as_it_goes(card: ModelCard) -> tuple[ModelCard, dict[str, Judgement]]:
    """A clone without Git LFS lacks the vocabulary. Also gives the rules that cannot do without it."""
    try:
        card.vocabulary  # noqa: B018 - it is loaded on first use
    except GencheckError as error:
        if card.gguf:
            raise
        why, card = str(error).rstrip("."), card.with_added_tokens_only()
        not_made = {"vocabulary": Skip(why), "AutoTokenizer": Skip("it needs the vocabulary")}
        if "add_bos_token" not in card.tokenizer_config:
            not_made["BOS"] = Skip("it needs the vocabulary")
        if card.template and not card.vocabulary.added:
            not_made["end of turn"] = Inconclusive(f"no file gives the ids of the special tokens. {why}")
        return card, {rule: Judgement.of_skip(skip) for rule, skip in not_made.items()}
    return card, {}


def _judged(find: Callable[[ModelCard], Iterable[Finding]], card: ModelCard) -> Judgement:
    try:
        findings = list(find(card))
    except Skip as skip:
        return Judgement.of_skip(skip)
    except TemplateRefuses as error:
        findings = [Finding(id="chat-template", blame="model", summary=str(error))]
    return Judgement(f"{len(findings)} found" if findings else "nothing found", findings)


def _of_a_gguf(card: ModelCard, source: ModelCard | None, listener: Listener) -> Iterator[tuple[str, Judgement]]:
    if not source:
        if card.gguf:
            yield "tensors", Judgement.of_skip(Skip("give --model SOURCE to compare them with the source model's"))
        return
    yield "header against its source", _judged(lambda file: conversion.differences(file, source), card)
    if not (source.gguf or source.lacks_weights or has_weights(source.folder)):
        note = f"{source.name} holds no weights; give its Hugging Face name, or fill it with hf download"
        yield "tensors", Judgement.of_skip(Inconclusive(note))
        return
    try:
        judgements = compare_weights(source, card.name, listener)
    except GencheckError as error:
        if not source.lacks_weights:
            raise
        judgements = {NAME: Judgement.of_skip(Inconclusive(str(error).rstrip(".")))}
    for name, judgement in judgements.items():
        yield "tensors against their source" if name == NAME else name, judgement
