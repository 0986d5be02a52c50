"""Runs gencheck on one case, and has the peers score its replies while the engine is up."""

import gc

import gencheck
from benchmarks.kept import source_commit
from benchmarks.scoreboard.cases import Case
from benchmarks.scoreboard.outcomes import of_a_fault
from benchmarks.scoreboard.peer_scores import score
from benchmarks.scoreboard.results import Result, Summary, run_file
from gencheck.engines.base import Engine
from gencheck.engines.registry import open_engine
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.run import Run


def collect(case: Case, seed: int) -> Result:
    """A fault that the default run does not catch gets a quick run with its hint."""
    options, hinted = Options(case.model, **case.options(hinted=False)), None
    with case.setup.start() as target, open_engine(target, options.for_engine) as engine:
        try:
            summary = Summary.of(run := _run(engine, case, seed, hinted=False))
        except GencheckError as error:
            return not_run(case, seed, error)
        if case.has_a_hint and any(of_a_fault(case, summary, fault) != "caught" for fault in case.faults):
            hinted = Summary.of(_run(engine, case, seed, hinted=True))
        # Generating the reference's own replies costs more than the run, and hardly varies between repeats.
        by_text = case.number == 0 and not case.is_large
        peers = score(engine, run, options, by_text=by_text) if case.model else {}
    return Result(seed=seed, key=case.key, commit=source_commit(), run=summary, hinted=hinted, peers=peers)


def judge_again(case: Case, earlier: Result) -> Result:
    """From its kept replies, with no engine. The peers' scores, and a run with a hint, stay as they were."""
    options = {name: value for name, value in case.options(hinted=False).items() if name in ("weights", "max_memory")}
    options |= {"weights": case.setup.lasting_copy()} if case.setup.lasting_copy else {}
    can_be_judged = case.model and earlier.run.tokens
    run = gencheck.audit(run_file(case, earlier.seed), model=case.model, **options) if can_be_judged else None
    return earlier.model_copy(update={"commit": source_commit(), "run": Summary.of(run)} if run else {})


def not_run(case: Case, seed: int, why: object) -> Result:
    """It counts against gencheck, as an inconclusive run does."""
    run = Summary(verdict="inconclusive", reason=f"Not run: {why}", adapter="", findings=[], tokens=0, seconds=0)
    return Result(seed=seed, key=case.key, commit=source_commit(), run=run, peers={})


def _run(engine: Engine, case: Case, seed: int, *, hinted: bool) -> Run:
    depth, file = "quick" if hinted else case.depth, run_file(case, seed, hinted=hinted)
    run = gencheck.run(engine, case.model, depth=depth, seed=case.prompt_seed, out=file, **case.options(hinted=hinted))
    gc.collect()  # The next reference needs the memory.
    if run.was_cancelled:
        raise KeyboardInterrupt
    return run
