"""A bug report, ready for an engine's tracker."""

import json
import re
from collections.abc import Iterator

from gencheck.records.finding import Finding, Reproduction
from gencheck.records.request import DEFAULT_MAX_TOKENS
from gencheck.records.run import Run
from gencheck.reports import text as words

_SPECIAL = re.compile(r"([\\`*_\[\]<>|~&$!#@])")
_LONGEST_TEXT, _LONGEST_PROMPT, _MOST_IN_DETAIL = 1500, 12_000, 3


def _prose(text: object) -> str:
    """Markup and mentions are escaped, and links are broken."""
    escaped = _SPECIAL.sub(
        lambda m: {"<": "&lt;", ">": "&gt;", "&": "&amp;", "@": "@&#8203;"}.get(m[0], "\\" + m[0]), words.one_line(text)
    )
    return escaped.replace("://", "\\://")


def _block(text: str, language: str = "text") -> str:
    """The fence is longer than any run of backticks inside."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{words.safe(text)}\n{fence}"


def _table(heading: list[object], rows: list[list[object]]) -> str:
    lines = [" | ".join(map(_prose, row)) for row in (heading, *rows)]
    return "\n".join(f"| {line} |" for line in (lines[0], " | ".join(["---"] * len(heading)), *lines[1:]))


def render(run: Run) -> str:
    return "\n\n".join(_sections(run)) + "\n"


def _sections(run: Run) -> Iterator[str]:
    yield f"# {run.verdict.upper()}: {_prose(words.headline(run))}"
    yield _prose(words.coverage_line(run))
    if run.interrupted and run.interrupted != run.reason:
        yield _prose(f"The run ended early: {run.interrupted}")
    if run.next_command:
        yield from ("Next:", _block(run.next_command, "sh"))
    if run.not_checked:
        yield from ("Not checked:", "\n".join(f"- {_prose(line)}" for line in run.not_checked))
    for finding in (finding for finding in run.findings if finding.severity != "info"):
        yield from _finding(run, finding)
    facts = {
        "Engine": words.engine_words(run) if run.engine.kind != "unknown" else None,
        "Launched with": run.launch,
        "Its sampling defaults": words.settings_words(run.engine.defaults),
        "Served as": run.engine.served_name,
        "Engine options": ", ".join(run.engine.constructor),
        "Read as": ". ".join(run.read_as),
        "Model": run.model,
        "Reference": run.reference,
        "Noise": words.noise_line(run),
        **words.rollout_lines(run),
        "Versions": ", ".join(f"{name} {version}" for name, version in run.versions.items()),
        "Run": run.depth and f"depth {run.depth}, seed {run.seed}, {run.started}",
    }
    yield from ("## Set-up", _table(["", ""], [[name, value] for name, value in facts.items() if value]))
    if run.reference:
        yield words.ABOUT_THE_METHOD
    if run.command_line:
        yield from ("This report was made by:", _block(run.command_line, "sh"))
    if run.cases:
        yield "\n".join(
            f"- Own prompt {place}: {_prose(words.case_line(case))}" for place, case in enumerate(run.cases, 1)
        )
    for place, case in enumerate(run.cases[:_MOST_IN_DETAIL], 1):
        if exchange := words.first_exchange(run, case):
            yield f"## Own prompt {place}"
            for label, text in words.case_details(exchange).items():
                yield from (f"{label}:", _block(text[:_LONGEST_PROMPT]))
    if run.trials:
        yield from _trials(run)
    for finding in (finding for finding in run.findings if finding.severity == "info"):
        yield from _finding(run, finding)
    if run.sampling:
        rows: list[list[object]] = [
            [reading.client, reading.name, *words.reading_cells(reading)] for reading in run.sampling
        ]
        yield from ("## Sampling", _table(["Client", "Setting", "Asked", "Applied", "95% interval"], rows))
    if run.against:
        yield f"## The same checks on {_prose(words.engine_words(run.against))}"
        yield _prose(f"{run.against.verdict.upper()}: {words.headline(run.against)} {words.coverage_line(run.against)}")
        yield _table(["Difference", "Here", "There"], [[d.what, d.here, d.there] for d in run.differences])
        yield _prose(words.sides_line(run))
    if run.checks:
        yield from ("## Checks", _table(["Check", "Result", ""], [[c.name, c.outcome, c.note] for c in run.checks]))


def _trials(run: Run) -> Iterator[str]:
    models = words.has_several_models(run)
    rows: list[list[object]] = [
        [
            *[t.model] * models,
            *(value or "–" for value in t.values.values()),
            f"{words.outcome_of(run, t)} {words.found_in(run, t)}",
        ]
        for t in run.trials
    ]
    yield _table([*["model"] * models, *run.trials[0].values, "result"], rows)
    if notes := words.trial_notes(run):
        yield "\n".join(f"- {_prose(note)}" for note in notes)


def _finding(run: Run, finding: Finding) -> Iterator[str]:
    evidence = finding.evidence
    yield f"## {finding.severity}: {_prose(finding.id)} ({words.blame(finding)})"
    yield _prose(finding.summary)
    facts = [
        words.seen_line(finding),
        *map(words.measure_line, evidence.measures),
        *evidence.notes,
        words.trial_line(finding),
    ]
    if any(facts):
        yield "\n".join(f"- {_prose(fact)}" for fact in facts if fact)
    if evidence.prompts:
        yield from (
            "The model's prompt:",
            _block(evidence.prompts.expected),
            "The engine's:",
            _block(evidence.prompts.seen),
        )
    if parsing := evidence.parsing:
        yield from ("The model wrote:", _block(parsing.wrote)) if parsing.wrote else ()
        yield from ("The client got:", _block(parsing.got))
    if finding.commands:
        yield from ("**To see it again:**", _block("\n".join(map(words.one_line, finding.commands)), "sh"))
    if finding.reproduction:
        yield from _reproduction(run, finding.reproduction)
    if finding.fix:
        yield f"**Fix.** {_prose(finding.fix.replace('; --markdown writes the report', ''))}"


def _reproduction(run: Run, found: Reproduction) -> Iterator[str]:
    yield f"**{words.reproduction_title(found)}**"
    if found.call:
        yield _block(words.curl_line(run, found.call), "sh")
    elif (
        run.engine.snippet
        and not (found.request.images or found.may_mislead)
        and found.request.settings.given().keys() <= {"temperature", "max_tokens"}
        and found.request.settings.greedy
    ):
        request, engine = found.request, run.engine
        names = {
            "model": engine.served_name or run.model,
            "prompt": found.rendered or request.prompt,
            "max_tokens": request.settings.max_tokens or DEFAULT_MAX_TOKENS,
        }
        yield _block(
            "".join(f"{name} = {value!a}\n" for name, value in names.items()) + "\n" + run.engine.snippet, "python"
        )
    else:
        yield _block(json.dumps(found.request.model_dump(exclude_defaults=True), indent=2), "json")
    if found.expected:
        yield from ("**Expected**, by the reference:", _block(found.expected[-_LONGEST_TEXT:]))
    yield from ("**Seen:**", _block(found.seen[:_LONGEST_TEXT]))
