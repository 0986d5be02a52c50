"""Checks an engine on the miniatures of many models."""

import re
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from gencheck.engines.launching import started
from gencheck.engines.processes import cleaning_up_on_sigterm
from gencheck.judging.not_checked import OF_A_MINIATURE
from gencheck.judging.rerun import Rerun
from gencheck.miniatures.making import make_miniature
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.miniature import Recipe
from gencheck.records.run import CANCELLED, Run, Trial
from gencheck.sweep.journal import Journal, key_of
from gencheck.sweep.trying import Attempt, Quiet, attempt, close
from gencheck.sweep.workers import share

_FOLDER, _FILE = "miniature", "miniature.gguf"
_SENTENCES = re.compile(r"(?<=\.) (?=[A-Z])")
_REPORT_IT = "Report it to the engine's maintainers, with these commands."


@dataclass(frozen=True)
class Conformance:
    recipes: Sequence[Recipe]
    prepare: str | None
    options: Options
    rerun: Rerun
    jobs: int = 1

    def __post_init__(self) -> None:
        launch = self.options.launch or ""
        if not re.search(r"\{(model|file)\}", launch + (self.prepare or "")):
            raise GencheckError("The commands do not name the model; put {model} where the miniature's folder goes.")
        if "{file}" in launch and "{file}" not in (self.prepare or ""):
            raise GencheckError("Nothing writes {file}; add a --prepare command that does, or launch with {model}.")

    def run(self, listener: Listener) -> Run:
        keys = [key_of(self.prepare, replace(self.options, model=repr(each)), False) for each in self.recipes]
        journal = Journal(f"gencheck-conform-{min(keys)}")  # Another engine's may be running in the same folder.
        run = self.options.new_run("conform")
        run.launch, run.depth, run.seed = self.options.launch, self.options.depth, self.options.seed
        run.command_line = str(self.rerun)
        if any(map(journal.get, keys)):
            listener.note(f"Going on from an earlier run; delete {journal.folder} to start afresh.")

        def left() -> list[tuple[str, Recipe]]:
            return [(key, recipe) for key, recipe in zip(keys, self.recipes, strict=True) if not journal.get(key)]

        try:
            with cleaning_up_on_sigterm():
                if (jobs := min(self.jobs, len(left()))) > 1:
                    share(partial(self._fill, journal), left(), jobs, listener)
                self._fill(journal, left(), listener)
        except KeyboardInterrupt:
            run.interrupted = f"{CANCELLED}; the same command goes on from here."
        finally:
            journal.discard_if_empty()
        _conclude(run, list(filter(None, map(journal.get, keys))), len(self.recipes))
        if not run.interrupted:
            journal.discard()
        return run

    def _fill(self, journal: Journal, recipes: Iterable[tuple[str, Recipe]], listener: Listener) -> None:
        with ExitStack() as stack:
            begun = ((key, stack.enter_context(self._begun(recipe, listener))) for key, recipe in recipes)
            following = next(begun, None)
            while following:
                (key, finish), following = following, next(begun, None)  # The next is prepared meanwhile.
                journal.put(key, finish())

    @contextmanager
    def _begun(self, recipe: Recipe, listener: Listener) -> Iterator[Callable[[], Attempt]]:
        """Makes the miniature and starts to prepare it. What it yields does the rest."""
        values = {"model": recipe.source}

        def without_a_run(outcome: str, note: str) -> Attempt:
            listener.note(f"{recipe.source}: {note}")
            trial = {"values": values, "model": recipe.source, "outcome": outcome, "note": note}
            return Attempt(trial=Trial.model_validate(trial))

        with tempfile.TemporaryDirectory(prefix="gencheck-") as scratch, ExitStack() as stack:
            folder, file = Path(scratch, _FOLDER), Path(scratch, _FILE)
            try:
                make_miniature(recipe, folder, Quiet(listener, recipe.source))
            except GencheckError as error:
                not_made = without_a_run("inconclusive", str(error))
                yield lambda: not_made
                return
            wait = stack.enter_context(started(_filled(self.prepare, folder, file))) if self.prepare else lambda: None

            def finish() -> Attempt:
                try:
                    if problem := wait():
                        return without_a_run("did-not-start", f"--prepare failed ({problem}).")
                    launch = _filled(self.options.launch or "", folder, file)
                    options = replace(self.options, model=str(folder), launch=launch)
                    result = attempt(None, options, values, listener)
                    if (run := result.run) and not any(each.reply.error is None for each in run.exchanges):
                        return without_a_run("did-not-start", run.findings[0].summary)  # As Ollama loads on demand.
                    return self._of(recipe, result)
                except GencheckError as error:
                    return without_a_run("inconclusive", str(error))
                finally:
                    stack.close()
                    shutil.rmtree(scratch, ignore_errors=True)

            yield finish

    def _of(self, recipe: Recipe, result: Attempt) -> Attempt:
        """With no word of the temporary folder, and without the replies."""
        result.trial.model, result.next_command = recipe.source, str(self._alone(recipe))
        if run := result.run:
            failing = list(filter(run.fails_on, run.findings))
            run.exchanges, run.findings = [], [self._shown(recipe, each) for each in failing]
            result.trial.note = " ".join(_SENTENCES.split(each.summary)[0] for each in failing)
        return result

    def _alone(self, recipe: Recipe) -> Rerun:
        return replace(self.rerun, words=("conform", recipe.source))

    def _shown(self, recipe: Recipe, finding: Finding) -> Finding:
        commands = [_filled(each, Path(_FOLDER), Path(_FILE)) for each in (self.prepare, self.options.launch) if each]
        check = replace(self.options, model=_FOLDER, launch=commands.pop(), launch_log=None).as_command("run")
        changes = {
            "summary": f"{recipe.source}: {finding.summary}",
            "params": finding.params | {"miniature": recipe.source},
            "commands": [recipe.command(_FOLDER), *commands, str(check)],
        }
        return finding.model_copy(update=changes | {"fix": _REPORT_IT, "exchanges": [], "reproduction": None})


def _filled(command: str, folder: Path, file: Path) -> str:
    """Where one stands alone, a path with spaces stays one argument."""
    for name, path in (("{model}", str(folder)), ("{file}", str(file))):
        command = shlex.quote(path).join(re.split(rf"(?<!\S){re.escape(name)}(?!\S)", command)).replace(name, path)
    return command


def _conclude(run: Run, attempts: Sequence[Attempt], planned: int) -> None:
    """A model that the engine does not load is no fault and no pass."""
    counts = Counter[str](each.trial.outcome for each in attempts)
    counts["inconclusive"] += planned - len(attempts)
    run.findings = [finding for each in attempts if each.run for finding in each.run.findings]
    run.verdict = (
        "fail" if counts["fail"] else "pass" if counts["pass"] and not counts["inconclusive"] else "inconclusive"
    )
    others = {"fail": "differs on", "did-not-start": "does not load", "inconclusive": "could not be judged on"}
    parts = [f"{words} {counts[outcome]}" for outcome, words in others.items() if counts[outcome]]
    run.reason = ", ".join([f"The engine agrees on {counts['pass']} of {planned} miniatures", *parts]) + "."
    close(run, list(attempts))
    run.checks = run.checks[:1]
    if run.verdict == "pass":
        absent = [str(each.trial.model) for each in attempts if not each.passed]
        run.not_checked = [OF_A_MINIATURE, *[f"What the engine does not load: {', '.join(absent)}."] * bool(absent)]
    elif run.verdict == "inconclusive":
        doubtful = (each.next_command for each in attempts if each.trial.outcome == "inconclusive")
        run.next_command = run.command_line if run.interrupted else next(doubtful, None)
