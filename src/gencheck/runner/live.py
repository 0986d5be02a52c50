"""A run against a live engine: ask, score, diagnose, try the fixes, ask the rest, judge."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gencheck.checks import path
from gencheck.checks.probing import Probing
from gencheck.checks.table import selected
from gencheck.engines.base import Engine
from gencheck.engines.launching import launched, log_path
from gencheck.engines.registry import model_of, open_engine, takes_constructor_options
from gencheck.records.errors import EngineLost, GencheckError
from gencheck.records.events import Listener
from gencheck.records.run import CANCELLED, Run
from gencheck.runner import asking, fixes, reproduction
from gencheck.runner.examination import Examination, new_run
from gencheck.runner.model_side import ModelSide
from gencheck.runner.options import Options
from gencheck.runner.walking import BaselineSide


def run_engine(target: object, options: Options, listener: Listener) -> Run:
    options = replace(options, model=options.model or (None if options.baseline else model_of(target)))
    options = replace(options, depth="quick") if options.baseline else options
    run, started = new_run("run", options), time.monotonic()
    side = BaselineSide(options, listener) if options.baseline else ModelSide(options, listener)
    checks = selected(options.depth, options.only) + ([path.CHECK] if options.baseline else [])
    examination = Examination(run, checks, side, listener)
    card, run.model = side.card, side.model_name
    with opened(target, options, listener) as engine, _keeping_what_was_collected(run):
        run.engine = engine.info
        probing = Probing(engine, card, run.exchanges, listener, options.seed, options.depth, options.concurrency)
        side.start(engine.info)
        with _surviving_the_engine(run):
            asking.ask_first(probing, side, options)
        probing.evidence = examination.diagnose()
        with _surviving_the_engine(run):
            if not run.interrupted:
                if asking.ask_remaining_probes(probing, options):
                    probing.evidence = examination.diagnose()
                fixes.send_fixes(probing, examination.first_findings())
                probing.evidence = examination.weigh_fixes()
                examination.ask(probing)
        examination.judge()
        with _surviving_the_engine(run):
            reproduction.attach(run, examination.evidence, probing if options.shrink and not run.interrupted else None)
        run.seconds = {"total": round(time.monotonic() - started, 1), "engine": round(probing.seconds_waited, 1)}
    return run


@contextmanager
def opened(target: object, options: Options, listener: Listener) -> Iterator[Engine]:
    if target is None and not options.launch:
        raise GencheckError("There is nothing to check; give a URL, KIND:ARGUMENT, or --launch with a command.")
    with ExitStack() as stack:
        if options.launch:
            log = log_path(options.launch_log)
            listener.note(f"Starting the server; its log will be in {log}.")
            target = stack.enter_context(launched(options.launch, target, log, options.timeout))
        if options.engine_options and isinstance(target, str) and not takes_constructor_options(target):
            listener.note("Engine options go to a library's constructor, so this target does not use them.")
        listener.stage("Reaching the engine")
        engine = open_engine(target, options.for_engine)
        yield engine if engine is target else stack.enter_context(engine)


@contextmanager
def _surviving_the_engine(run: Run) -> Iterator[None]:
    """If the engine dies, what it had answered is still judged."""
    try:
        yield
    except EngineLost as error:
        if not any(exchange.answered for exchange in run.exchanges):
            raise
        run.interrupted = str(error)
        if run.verdict == "pass":
            run.verdict, run.reason = "inconclusive", run.interrupted


@contextmanager
def _keeping_what_was_collected(run: Run) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        run.interrupted = f"{CANCELLED}; gencheck audit can judge what its run file holds."
        if run.verdict != "fail":
            run.verdict, run.reason = "inconclusive", run.interrupted
    except GencheckError as error:
        run.verdict, run.reason = "inconclusive", str(error)
        error.run = run if run.exchanges else None
        raise
