"""A run against a live engine: ask, calibrate, let the checks ask, judge, follow up, conclude."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from gencheck.causes.diagnosis import Diagnosis
from gencheck.checks import copying, errors, images, length, paths, text
from gencheck.checks.base import Check, Judgement, require_steady_replies
from gencheck.checks.prober import Prober
from gencheck.checks.table import CHECKS, named, selected
from gencheck.engines.opening import opened
from gencheck.engines.registry import model_of
from gencheck.examination import Source, examine
from gencheck.followup import fixes, reproduction
from gencheck.judging.announced import Announced
from gencheck.judging.clock import Clock, TimeIsUp
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import (
    Criteria,
    conclude,
    judge,
    list_findings,
    with_images_calibrated,
)
from gencheck.judging.rerun import Rerun
from gencheck.judging.tally import Tally
from gencheck.judging.verdict import COVERAGE, Doubt
from gencheck.model.hub import small_files_folder, weights_folder
from gencheck.options import Options
from gencheck.records.engine_info import EngineInfo
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import OWN_CASE
from gencheck.records.installed import has_torch
from gencheck.records.run import CANCELLED, ONLY_COLLECTED, OUT_OF_TIME, Run
from gencheck.records.skips import Skip
from gencheck.runner import served_model
from gencheck.runner.baseline_run import BaselineRun
from gencheck.runner.kind_of_run import KindOfRun
from gencheck.runner.model_run import ModelRun
from gencheck.runner.own_prompts import OwnPrompts
from gencheck.runner.self_run import SelfRun
from gencheck.scorers.observations import Observations

_NO_TIME = Skip(OUT_OF_TIME)


def run_engine(
    target: object,
    options: Options,
    listener: Listener,
    rerun: Rerun | None = None,
    *,
    after: object = None,
    other: Run | None = None,
) -> Run:
    """`after` is the first engine, if this one is the second of --against. The user's key is that one's.

    `other` is a run of another set-up with no reference, which this one is compared with.
    """
    clock, announced = Clock(options.time_budget, options.max_time), Announced(listener)
    try:
        with clock.interrupting():
            return _run(target, options, announced, rerun or options.as_command("run", target), clock, after, other)
    except TimeIsUp:
        raise GencheckError("--max-time ran out before the engine could be asked; raise it.") from None


def _run(
    target: object, options: Options, listener: Announced, rerun: Rerun, clock: Clock, after: object, other: Run | None
) -> Run:
    started, checks = time.monotonic(), selected(options.depth, options.only)
    options = options if options.baseline else replace(options, model=options.model or model_of(target))
    kind, wanted = _kind_of_run(options, rerun, after or target, listener, other), options.for_engine
    if after:
        wanted = replace(wanted, key=wanted.key.for_second_server("GENCHECK_AGAINST_API_KEY", target, after))
    checks = [check for check in CHECKS if check in (*checks, *named(kind.required_checks))]
    goes_far = length.CHECK in checks and (options.depth == "deep" or length.NAME in options.only)
    options = replace(options, only=[*options.only, *kind.required_checks])
    run = options.new_run("run")
    with opened(target, wanted, options.for_launch, listener) as engine:
        engine.info.precision = served_model.declared_precision(engine.info)
        if not (options.baseline or options.collect_only or options.no_reference or kind.card):
            model, rerun = _model_of_the_engine(engine.info, rerun, listener)
            kind = _kind_of_run(replace(options, model=model), rerun, after or target, listener, other)
            run.model_was_found = bool(model)
        further = paths.for_this_engine(engine.info) * (not kind.recorded) + [copying.CHECK] * goes_far
        checks = list(dict.fromkeys([*checks, *kind.own_checks, *further]))
        run.model, run.engine, criteria = kind.model_name, engine.info, replace(options.for_judging(rerun), clock=clock)
        prober = Prober(engine, kind.card, listener, options.for_probes, run.exchanges, recorded=kind.recorded)
        prober.reads_logprobs_by_id = isinstance(kind, ModelRun) and bool(kind.card)
        with _keeping_what_was_collected(run, prober, criteria, listener):
            kind.start(engine.info)
            if options.collect_only:
                _collect(run, prober, kind, checks, criteria)
            else:
                with prober.until_lost():
                    kind.ask(prober)
                examine(_LiveEngine(run, checks, criteria, prober, kind, shrink=options.shrink))
        run.engine = prober.info
        run.seconds = {"total": round(time.monotonic() - started, 1), "engine": round(prober.seconds_waited, 1)}
    return run


def _kind_of_run(options: Options, rerun: Rerun, target: object, listener: Listener, other: Run | None) -> KindOfRun:
    if options.baseline:
        return BaselineRun(options.baseline, options.model, options.precision, options.only)
    own = OwnPrompts(options.requests, options.raw, options.repeat)
    loader, criteria = ScorerLoader(options.for_scorer(target), listener), options.for_judging(rerun)
    if options.no_reference or not (loader.card or options.collect_only):
        return SelfRun(loader, own, criteria, other)
    return ModelRun(loader, own, criteria, collect_only=options.collect_only)


def _model_of_the_engine(engine: EngineInfo, rerun: Rerun, listener: Listener) -> tuple[str | None, Rerun]:
    """The model if it is on this machine, and the command that names it. Nothing is downloaded unasked."""
    served = f"It serves {engine.served_name}. " if engine.served_name else ""
    if has_torch() and (model := served_model.model_on_this_machine(engine)):
        listener.note(f"{served}Using {model} as the model; --model names another.")
        return model, rerun.but(model=model)
    if has_torch() and (file := served_model.file_as_the_model(engine)):
        listener.note(f"Using {file} as the model. With --model SOURCE, its conversion is checked too.")
        return file, rerun
    download = served_model.model_to_download(engine)
    question = download and f"{served}Download {download.name} ({download.size / 1e9:.1f} GB) to judge it by?"
    if download and has_torch() and listener.confirm(str(question), unasked=False):
        weights_folder(download.name, small_files_folder(download.name), Listener())
        return download.name, rerun.but(model=download.name)
    size = f" (it downloads {download.size / 1e9:.1f} GB)" if download else ""
    listener.note(f"{served}Without --model, the engine is only compared with itself. For a verdict{size}:")
    listener.command(str(rerun.but(model=download.name if download else "MODEL")))
    return None, rerun.but(model=download.name) if download else rerun


class _LiveEngine(Source):
    def __init__(
        self, run: Run, checks: Sequence[Check], criteria: Criteria, prober: Prober, kind: KindOfRun, *, shrink: bool
    ) -> None:
        super().__init__(run, checks, criteria, prober.listener)
        self._prober, self._kind, self._shrink = prober, kind, shrink
        self.can_ask_for_more, self._left_out = kind.can_ask_for_more, list[str]()

    def inputs(self) -> Observations:
        return self._kind.inputs(self._prober)

    @property
    def weights(self) -> Mapping[str, Judgement]:
        return self._kind.weights_judgements

    def ask_for_more(self, diagnosis: Diagnosis) -> bool:
        asked = len(self._prober.exchanges)
        if self.criteria.clock.is_late:
            self._left_out.append("the search for a cause")
            return False
        with self._prober.until_lost():
            self._kind.ask_more(self._prober, diagnosis)
        return len(self._prober.exchanges) > asked

    def settled(self, diagnosis: Diagnosis) -> Diagnosis:
        with self._prober.until_lost():
            fixes.send_neutral_penalty(self._prober, diagnosis)
        return fixes.with_penalty_settled(diagnosis, self._prober.exchanges)

    def judged(self, diagnosis: Diagnosis, of_causes: Tally) -> tuple[Observations, Tally]:
        prober, not_asked = self._prober, dict[str, Skip]()
        prober.calibrated = diagnosis.inputs
        with prober.until_lost():
            _let_checks_ask(prober, self._kind, self.checks, self.criteria, not_asked)
        self._left_out += ["the search for a cause"] * bool(diagnosis.not_tried and self.criteria.clock.is_late)
        self._left_out += [name for name, skip in not_asked.items() if skip is _NO_TIME]
        inputs = _with_images(diagnosis.inputs, prober, self.criteria)
        tally = judge(inputs, self.checks, self.listener, not_asked) + of_causes
        with prober.until_lost():
            fixes.send_fixes(prober, tally.findings)
        tally += judge(inputs.with_exchanges(prober.exchanges[len(inputs.exchanges) :]), (), self.listener)
        tally += Tally.of_lost(prober.without_reply)
        self._kind.fail_on_regressions(tally.findings)
        return inputs.with_exchanges(prober.exchanges), tally

    def reproduce(self, inputs: Observations) -> None:
        with self._prober.until_lost():
            shrink = self._shrink and not self.criteria.clock.is_late
            reproduction.confirm(self.run.findings, inputs, self._prober, shrink=shrink)
        left_out = (
            self._left_out and f"{OUT_OF_TIME}, so these were left out: {', '.join(dict.fromkeys(self._left_out))}."
        )
        self.run.interrupted = self._prober.lost or left_out or None


def _with_images(inputs: Observations, prober: Prober, criteria: Criteria) -> Observations:
    """With every exchange so far, and further images until each cause has had its chance to be confirmed."""
    while True:
        inputs = with_images_calibrated(inputs.with_exchanges(prober.exchanges), criteria, prober.listener)
        # The noise cannot be measured on a sampled reply, so the probes then stand in for it.
        if inputs.images and (inputs.images.unconfirmed or not images.has_enough_tokens(inputs)):
            with prober.until_lost(), suppress(Skip):
                images.ask_to_confirm(prober, [name for name, _ in inputs.images.unconfirmed])
        if len(prober.exchanges) == len(inputs.exchanges):
            return inputs


def _collect(run: Run, prober: Prober, kind: KindOfRun, checks: Sequence[Check], criteria: Criteria) -> None:
    with prober.until_lost():
        kind.ask(prober)
        prober.calibrated = kind.inputs(prober)
        _let_checks_ask(prober, kind, checks, criteria, {})
    run.interrupted = prober.lost
    _conclude_unjudged(
        run, prober, criteria, Doubt(COVERAGE, run.interrupted or f"{ONLY_COLLECTED}.", "audit"), Tally()
    )


def _writes_garbage(inputs: Observations) -> bool:
    if inputs.knows_the_model:
        return inputs.calibration.is_too_noisy and bool(text.beyond_doubt(inputs))
    return bool(inputs.scorer and not (inputs.card and inputs.card.miniature) and text.beyond_doubt(inputs))


def _let_checks_ask(
    prober: Prober, kind: KindOfRun, checks: Sequence[Check], criteria: Criteria, not_asked: dict[str, Skip]
) -> None:
    inputs = prober.calibrated
    writes_garbage = inputs and _writes_garbage(inputs)
    for check in checks:
        try:
            if check.ask:
                kind.require_support(check, prober)
                if inputs and not check.explains_intermittent_faults:
                    require_steady_replies(inputs)
                if criteria.clock.is_late:
                    raise _NO_TIME
                if writes_garbage:
                    raise Skip("the engine writes garbage on ordinary prompts")
                if list(criteria.only) != [OWN_CASE]:
                    check.ask(prober)
                    kind.after_asking(check, prober)
        except Skip as skip:
            not_asked[check.name] = skip
    errors.ask_again_after_an_error(prober)


def _conclude_unjudged(run: Run, prober: Prober, criteria: Criteria, doubt: Doubt, found: Tally) -> None:
    tally = Tally.of_unjudged(run.exchanges, "collected") + Tally.of_lost(prober.without_reply)
    list_findings(run, found)
    conclude(run, Tally(tally.coverage, found.judgements, cases=tally.cases), criteria, [doubt])


@contextmanager
def _keeping_what_was_collected(run: Run, prober: Prober, criteria: Criteria, announced: Announced) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as interruption:
        late = f"{OUT_OF_TIME} at this stage, and the rest was left out: {announced.latest_stage}."
        run.interrupted = late if isinstance(interruption, TimeIsUp) else f"{CANCELLED}."
        can_audit = run.exchanges and not run.baseline and criteria.rerun.options.get("out")
        doubt = Doubt(COVERAGE, run.interrupted, "audit" if can_audit else "again")
        _conclude_unjudged(run, prober, criteria, doubt, announced.tally)
    except GencheckError as error:
        _conclude_unjudged(run, prober, criteria, Doubt(COVERAGE, str(error)), announced.tally)
        error.run = run if run.exchanges else None
        raise
