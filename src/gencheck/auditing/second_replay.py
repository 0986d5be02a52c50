"""Coarse quantisation hides small faults. With the engine's GGUF file at hand, it can be taken out of the noise."""

from contextlib import suppress
from dataclasses import replace

from gencheck.checks import agreement
from gencheck.checks.prober import Prober
from gencheck.engines.transport import is_on_this_machine
from gencheck.followup import reproduction
from gencheck.followup.fixes import with_penalty_settled
from gencheck.followup.steps import follow_up
from gencheck.judging.findings import fault_key, for_the_report
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.pipeline import CAUSES, Criteria, calibrate
from gencheck.judging.tally import Tally
from gencheck.model.gguf_file import is_gguf
from gencheck.records.errors import GencheckError
from gencheck.records.run import Run
from gencheck.records.skips import Skip
from gencheck.stats.thresholds import SECOND_REPLAY_NOISE_LEFT

_COARSE = ("6", "5", "4", "3", "2")


def replay_again(
    run: Run, tally: Tally, loader: ScorerLoader, criteria: Criteria, prober: Prober | None = None, shrink: bool = False
) -> Tally:
    """The first replay has to be with the source model, or a fine-tune's file would pass for it."""
    if _could_show_more(run, tally, loader, criteria):
        with suppress(GencheckError, Skip):  # Such as a split file. The report then says what was not checked.
            return _replayed(run, tally, loader, criteria, prober, shrink)
    return tally


def _could_show_more(run: Run, tally: Tally, loader: ScorerLoader, criteria: Criteria) -> bool:
    engine, noise, first = run.engine, run.noise, tally.judgements.get(agreement.NAME)
    if run.depth == "quick" or criteria.only or criteria.time_budget is not None:
        return False
    if run.interrupted or run.weights or loader.source.url:
        return False
    is_at_hand = is_on_this_machine(engine.target) and not engine.has_adapter and is_gguf(engine.weight_file or "")
    has_a_fault = not first or first.findings or any(f.is_cause and f.severity == "error" for f in run.findings)
    return bool(is_at_hand and not has_a_fault and noise and noise.limit_for in _COARSE and noise.left <= noise.limit)


def _replayed(
    run: Run, tally: Tally, loader: ScorerLoader, criteria: Criteria, prober: Prober | None, shrink: bool
) -> Tally:
    listener, exchanges = loader.listener, [exchange for exchange in run.exchanges if not exchange.request.images]
    listener.stage("Quantising the reference like the engine's file")
    loader.restart_quantised_like(run.engine)
    diagnosis = calibrate(loader.inputs(exchanges, run.engine), replace(criteria, precision=None), listener)
    diagnosis = with_penalty_settled(diagnosis, exchanges)
    inputs, known = diagnosis.inputs, set(map(fault_key, run.findings))
    judgement = agreement.judge(inputs)
    causes = [found for found in diagnosis.findings if found.severity == "error" and fault_key(found) not in known]
    noise = judgement.noise
    assert noise and run.noise
    # Noise alone accuses nobody here, since the engine's kernels may round in ways that are not simulated.
    if not causes or judgement.findings or noise.left > min(noise.limit, SECOND_REPLAY_NOISE_LEFT * noise.measured):
        run.noise.second_replay = noise
        return tally
    listed = for_the_report(causes, run, noise)
    run.noise, run.findings = noise, [*listed, *run.findings]
    follow_up(listed, inputs, criteria.deadline(), listener)
    if prober:
        with prober.until_lost():
            reproduction.confirm(listed, inputs, prober, shrink=shrink)
    search = tally.judgements[CAUSES]
    changed = {agreement.NAME: judgement, CAUSES: replace(search, findings=[*causes, *search.findings])}
    return replace(tally, judgements={**tally.judgements, **changed})
