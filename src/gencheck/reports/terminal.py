"""The report in a terminal: 80 columns, and plain when piped. Nothing passes through rich's markup."""

import io
import os
import re
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gencheck.records.exchange import OWN_CASE
from gencheck.records.finding import Finding, PromptDifference, Spot
from gencheck.records.run import Run
from gencheck.records.texts import shared_length
from gencheck.reports import text as words

WIDTH = 80

_STYLES = {
    **dict.fromkeys(("fail", "error"), "bold red"),
    **dict.fromkeys(("inconclusive", "warning", "did-not-start"), "bold yellow"),
    "pass": "bold green",
    "info": "bold cyan",
}
_AROUND = 50
_MOST_LISTED, _MOST_IN_DETAIL = 5, 3
_LONGEST_TEXT = 400


class _Command(Text):
    """It stays on one line, so that it can be pasted."""


def new_console(**options: object) -> Console:
    if os.environ.get("NO_COLOR"):  # rich would still send bold and reverse.
        options.setdefault("color_system", None)
    console = Console(markup=False, highlight=False, emoji=False, **options)  # type: ignore[arg-type]
    console.width = min(WIDTH, console.width) if console.is_terminal else WIDTH
    return console


def print_run(run: Run, console: Console, *, verbose: bool = False) -> None:
    _print(_parts(run, verbose=verbose), console)


def as_text(run: Run, *, verbose: bool = False) -> str:
    return _plain(_parts(run, verbose=verbose))


def finding_as_text(finding: Finding) -> str:
    return _plain(_finding_parts(finding))


def _print(parts: Iterable[RenderableType], console: Console) -> None:
    with console.capture() as captured:
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, _Command))
    console.file.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def _plain(parts: Iterable[RenderableType]) -> str:
    buffer = io.StringIO()
    _print(parts, new_console(file=buffer, force_terminal=False))
    return buffer.getvalue()


def _line(content: object, style: str = "") -> Text:
    return Text(words.one_line(content), style)


def _labelled(rows: Iterable[tuple[str, Text | str]], indent: int = 0, width: int = 9) -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="dim", min_width=width, max_width=24, overflow="fold")
    grid.add_column(overflow="fold")
    for label, content in rows:
        if content:
            grid.add_row(_line(label), content if isinstance(content, Text) else _line(content))
    return Padding(grid, (0, 0, 0, indent), expand=False)


def _parts(run: Run, *, verbose: bool) -> Iterator[RenderableType]:
    # A note on the user's own prompt or file may be the very answer.
    is_brief = not (verbose or run.holds_own_text) and run.command == "run"
    yield Text.assemble((run.verdict.upper(), _STYLES[run.verdict]), "  ", _line(words.headline(run), "bold"))
    yield _line(words.coverage_line(run))
    if run.interrupted and run.interrupted != run.reason:
        yield _line(f"The run ended early: {run.interrupted}")
    if run.next_command:
        yield _Command(f"Next: {words.one_line(run.next_command)}")
    if run.not_checked and not is_brief:
        yield from ("", _labelled(_not_checked(run)))
    if run.cases:
        yield ""
        cases = [f"{case.prompt[:40]!r}{'…' * (len(case.prompt) > 40)}: {words.case_line(case)}" for case in run.cases]
        yield _labelled(_case_rows(run, _some(cases, 2 * _MOST_LISTED)))
    if run.trials:
        yield from ("", _trials(run))
    for finding in (finding for finding in run.findings if finding.severity != "info" or not is_brief):
        yield ""
        yield from _finding_parts(finding)
    if run.sampling and not is_brief:
        yield from ("", _sampling(run))
    yield ""
    facts = _summary(run) if is_brief and run.passed else _facts(run)
    yield _labelled([*facts, *_notes(run)] if is_brief else facts)
    if run.against:
        yield from _against(run, run.against, verbose=verbose)


def _not_checked(run: Run) -> Iterator[tuple[str, str]]:
    return (("Not checked" * (place == 0), line) for place, line in enumerate(run.not_checked))


def _summary(run: Run) -> Iterator[tuple[str, Text | str]]:
    yield "Engine", words.engine_words(run)
    yield "Model", run.model or ""
    yield (
        "Covered",
        ", ".join(check.name for check in run.checks if check.status == "pass" and check.name != "coverage"),
    )
    yield from _not_checked(run)
    if not run.reference or run.baseline:
        yield "Tokens", words.tokens_line(run)


def _notes(run: Run) -> Iterator[tuple[str, str]]:
    if notes := dict.fromkeys(finding.id for finding in run.findings if finding.severity == "info"):
        yield "Notes", f"{', '.join(notes)} (--verbose shows them)"


def _case_rows(run: Run, lines: list[str]) -> Iterator[tuple[str, str]]:
    for place, line in enumerate(lines):
        yield "Your prompt", line
        if place < _MOST_IN_DETAIL and (exchange := words.first_exchange(run, run.cases[place])):
            yield from ((label, _shortened(text)) for label, text in words.case_details(exchange).items())


def _shortened(text: str) -> str:
    """The report files hold all of it."""
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"


def _some(lines: list[str], most: int) -> list[str]:
    return lines[:most] + ([f"and {len(lines) - most:,} more"] if len(lines) > most else [])


def _finding_parts(finding: Finding) -> Iterator[RenderableType]:
    evidence = finding.evidence
    aside = ", ".join(filter(None, (words.blame(finding), words.seen_line(finding))))
    yield Text.assemble(
        (finding.severity, _STYLES[finding.severity]), " ", _line(finding.id, "bold"), (f"  {aside}", "dim")
    )
    yield Padding(_line(finding.summary), (0, 0, 0, 2), expand=False)
    rows: list[tuple[str, Text | str]] = []
    if evidence.prompts:
        rows += _prompt_rows(evidence.prompts)
    if parsing := evidence.parsing:
        rows.append(("Model wrote", _shortened(parsing.wrote or "")))
        rows += [("Client got" * (place == 0), line) for place, line in enumerate(_got_lines(parsing.got))]
    if evidence.spot and (finding.severity != "info" or OWN_CASE in evidence.spot.exchange):
        rows += _spot_rows(evidence.spot)
    rows.append(
        ("Measured", "; ".join(map(words.measure_line, evidence.measures)) if finding.severity != "info" else "")
    )
    rows += [("Note", note) for note in evidence.notes]
    rows += [("Fix", finding.fix), ("Tried", words.trial_line(finding))]
    if any(content for _, content in rows):
        yield _labelled(rows, indent=2)
    yield from (_Command(f"  $ {words.one_line(command)}") for command in finding.commands)


def _got_lines(got: str) -> list[str]:
    return _some([_shortened(part) for part in re.split(r"\n(?=(?:content|call|finish_reason): )", got)], _MOST_LISTED)


def _marked(before: str, marked: str, after: str) -> Text:
    """The brackets keep the mark where there is no colour."""
    opening = "…" * (len(before) > _AROUND) + before[-_AROUND:]
    middle = marked[:_AROUND] + "…" * (len(marked) > _AROUND)
    closing = "" if len(marked) > _AROUND else after[: _AROUND // 2] + "…" * (len(after) > _AROUND // 2)
    return Text.assemble(_line(opening), _line(f"⟦{middle}⟧", "bold reverse"), _line(closing))


def _spot_rows(spot: Spot) -> list[tuple[str, Text | str]]:
    reply = _marked(spot.before, spot.marked, spot.after) + _line(f"  ({spot.exchange})", "dim")
    return [("Reply", reply), ("Expected", f"⟦{spot.expected}⟧" if spot.expected else "")]


def _prompt_rows(prompts: PromptDifference) -> list[tuple[str, Text | str]]:
    pair = prompts.expected, prompts.seen
    starts = _first_difference(*pair)
    end = shared_length(*(text[start:][::-1] for text, start in zip(pair, starts, strict=True)))
    marked = [
        _marked(text[:start], text[start : len(text) - end], text[len(text) - end :])
        for text, start in zip(pair, starts, strict=True)
    ]
    return [("Model's", marked[0]), ("Engine's", marked[1])]


def _first_difference(expected: str, seen: str) -> tuple[int, int]:
    """Its place in each text. One of spacing counts only if there is no other."""
    ours, theirs = (re.finditer(r"\S|\Z", text) for text in (expected, seen))
    places = ((a.start(), b.start()) for a, b in zip(ours, theirs, strict=False) if a[0] != b[0])
    shared = shared_length(expected, seen)
    return next(places, (shared, shared))


def _table(*headings: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(_line(heading), overflow="fold")
    return table


def _sampling(run: Run) -> Table:
    table, client = _table("Sampling", "setting", "asked", "applied", "95% interval"), None
    for reading in sorted(run.sampling, key=lambda r: [other.client for other in run.sampling].index(r.client)):
        cells = (reading.client if reading.client != client else "", reading.name, *words.reading_cells(reading))
        table.add_row(*map(_line, cells))
        client = reading.client
    return table


def _trials(run: Run) -> Table:
    axes = list(run.trials[0].values)
    models = ["model"] if words.has_several_models(run) else []
    table = _table(*models, *axes, "result")
    for trial in run.trials:
        cells = [trial.model or ""] * len(models) + [trial.values.get(axis) or "–" for axis in axes]
        outcome = _line(words.outcome_of(run, trial), _STYLES[trial.outcome]) + _line(f" {words.found_in(run, trial)}")
        table.add_row(*map(_line, cells), outcome)
    return table


def _facts(run: Run) -> Iterator[tuple[str, Text | str]]:
    if run.engine.kind != "unknown":
        yield "Engine", words.engine_words(run)
    yield "Launched", run.launch or ""
    yield "Model", (run.model or "") + (f" ({run.reference})" if run.reference else "")
    yield "Noise", words.noise_line(run)
    yield from words.rollout_lines(run).items()
    for label, lines in (("Read as", run.read_as), ("No result", words.trial_notes(run)), ("Bad line", run.unreadable)):
        yield from ((label, line) for line in _some(lines, _MOST_LISTED))
    checks = [check for check in run.checks if check.name not in ("coverage", run.command)]  # The opening lines.
    for outcome, label in (
        ("fail", "Failed"),
        ("inconclusive", "Inconclusive"),
        ("pass", "Passed"),
        ("skipped", "Skipped"),
    ):
        by_note: dict[str, list[str]] = {}
        for check in (check for check in checks if check.outcome == outcome):
            by_note.setdefault("" if (outcome, run.verdict) == ("pass", "fail") else check.note, []).append(check.name)
        lines = [": ".join(filter(None, (", ".join(names), note))) for note, names in by_note.items()]
        yield from ((label * (place == 0), line) for place, line in enumerate(lines))
    if "engine" in run.seconds:
        yield "Time", f"{run.seconds['total']:.0f} s, {run.seconds['engine']:.0f} s of them waiting for the engine"
        yield "Tokens", words.tokens_line(run)


def _against(run: Run, other: Run, *, verbose: bool) -> Iterator[RenderableType]:
    yield from ("", _line(f"The same checks on {words.engine_words(other)}", "bold"), "")
    yield from _parts(other, verbose=verbose)
    table = _table("Differences", "first engine", "second engine")
    for difference in run.differences:
        table.add_row(*map(_line, (difference.what, difference.here[:300], difference.there[:300])))
    yield from ("", table if run.differences else _line("Their prompts and effective settings do not differ."))
    yield from ("", _line(words.sides_line(run), "bold"))
