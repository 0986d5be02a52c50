"""Finds the first bad version, skipping those that do not start."""

import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from gencheck.checks.table import named
from gencheck.engines.launching import running
from gencheck.engines.processes import last_words
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import Run, Trial
from gencheck.runner.examination import new_run
from gencheck.runner.live import INTERRUPTED
from gencheck.runner.options import Options
from gencheck.sweep.trying import Attempt, attempt, blame

_SETUP_SECONDS = 3600
_NO_GOOD_VERSION = (
    "No version is good, so this is no regression among them. "
    "Next, try older versions, the flags with gencheck matrix, "
    "another machine or build, and gencheck lint on the model."
)


def run_bisection(
    versions: Sequence[str],
    target: str | None,
    setup: str | None,
    follow: str | None,
    options: Options,
    listener: Listener,
) -> Run:
    """`versions` go from old to new."""
    _validate(versions, [options.launch, target, options.python, setup], follow, options)
    if follow and not options.baseline:
        options = replace(options, only=[*options.only, follow])
    run, tried = new_run("bisect", options), dict[int, Attempt]()
    run.culprit = []

    def result(index: int) -> Attempt:
        if index not in tried:
            tried[index] = _try_version(versions[index], target, setup, follow, options, listener)
        return tried[index]

    try:
        _search(run, versions, result)
    except KeyboardInterrupt:
        run.interrupted = run.reason = f"{INTERRUPTED}; start again with the versions that are still in doubt."
    run.trials = [tried[index].trial for index in sorted(tried)]
    return run


def _validate(versions: Sequence[str], commands: list[str | None], follow: str | None, options: Options) -> None:
    if len(versions) < 2 or len(set(versions)) < len(versions):
        raise GencheckError("--versions needs two or more different versions, oldest first, such as 1.0,1.1,1.2.")
    if not any("{version}" in command for command in commands if command):
        raise GencheckError("Nothing depends on the version; put {version} in --launch or --setup.")
    if not (options.model or options.baseline):
        raise GencheckError("There is nothing to judge by; give --model or --baseline.")
    if follow and follow.partition(":")[0] not in CATALOGUE:
        raise GencheckError(f"There is no finding {follow}; gencheck explain lists them.")
    if follow and all(check.depth != "quick" for check in named([follow])) and options.baseline:
        raise GencheckError(f"A baseline cannot show {follow}; give --model instead.")


def _search(run: Run, versions: Sequence[str], result: Callable[[int], Attempt]) -> None:
    def first_judged(order: Sequence[int]) -> int | None:
        return next((index for index in order if result(index).passed or result(index).failed), None)

    bad = first_judged(range(len(versions) - 1, -1, -1))
    if bad is None:
        run.reason = "No version could be judged; see why below."
        return
    if result(bad).passed:
        run.verdict = "pass" if bad == len(versions) - 1 else "inconclusive"
        run.reason = f"The newest version that could be judged, {versions[bad]}, is good."
        return
    good = first_judged(range(bad))
    if good is None or result(good).failed:
        blame(run, result(bad), [], _NO_GOOD_VERSION)
        return
    while (middle := first_judged(sorted(range(good + 1, bad), key=lambda i: abs(2 * i - good - bad)))) is not None:  # type: ignore[operator]
        good, bad = (middle, bad) if result(middle).passed else (good, middle)
    skipped = (
        f" {', '.join(versions[good + 1 : bad])} could not be judged, and may be bad too." if bad > good + 1 else ""
    )
    blame(
        run,
        result(bad),
        [versions[bad]],
        f"The first bad version is {versions[bad]}; {versions[good]} is good.{skipped}",
    )


def _try_version(
    version: str, target: str | None, setup: str | None, follow: str | None, options: Options, listener: Listener
) -> Attempt:
    def filled(text: str | None) -> str | None:
        return text and text.replace("{version}", version)

    values = {"version": version}
    listener.stage(f"Setting {version} up")
    if setup and (problem := _failure_of(filled(setup) or "")):
        return Attempt(
            trial=Trial(values=values, outcome="did-not-start", note=f"{version}: its set-up failed ({problem}).")
        )
    options = replace(options, launch=filled(options.launch), python=filled(options.python))
    return attempt(filled(target), options, values, listener, follow)


def _failure_of(command: str) -> str | None:
    with tempfile.TemporaryFile() as log, running(command, log) as process:
        try:
            return last_words(log) if process.wait(_SETUP_SECONDS) else None
        except subprocess.TimeoutExpired:
            return "it took more than an hour"
