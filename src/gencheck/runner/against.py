""" "Works there, fails here": the same requests to a second engine, and how the two differ."""

from dataclasses import replace

from gencheck.auditing.earlier_runs import audit_run
from gencheck.checks.base import Skip
from gencheck.checks.prober import Prober
from gencheck.engines.opening import opened
from gencheck.judging.loading import ScorerLoader
from gencheck.judging.rerun import Rerun
from gencheck.options import Options
from gencheck.records.errors import EngineLost, GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import FIX, Exchange
from gencheck.records.run import CANCELLED, Difference, Run, SettingReading
from gencheck.records.secrets import ApiKey
from gencheck.runner.live import run_engine

_PROMPT_CAUSES = ("bos", "chat-template", "tokenizer")
# These need requests in flight together, or were chosen for the first engine's own faults and routes.
_NOT_RESENT = ("concurrency", FIX, "stops", "parameters", "structured")
_ROOM_BETWEEN_INTERVALS = 1.02


def run_both(target: object, options: Options, listener: Listener, rerun: Rerun | None = None) -> Run:
    run = run_engine(target, options, listener, rerun)
    if run.interrupted:
        return run
    # What is known of the first engine's weights says nothing of the second's.
    second = replace(
        options, model=run.model, launch=None, weights=None, precision=None, served_name=None, engine_options={}
    )
    try:
        run.against = _same_requests(run, target or options.launch, second, listener)
    except GencheckError as error:
        error.run = run
        raise
    run.differences = [*_prompt_differences(run, run.against), *_setting_differences(run, run.against)]
    return run


def _same_requests(run: Run, first: object, options: Options, listener: Listener) -> Run:
    collected, source = options.new_run("run"), options.for_scorer(first)
    key = ApiKey.for_second_server("GENCHECK_AGAINST_API_KEY", options.against, first)
    with opened(options.against, replace(options.for_engine, key=key), None, listener) as engine:
        collected.engine, prober = engine.info, Prober(engine, ScorerLoader(source, listener).card, listener)
        try:
            for exchange in run.exchanges:
                if exchange.check not in _NOT_RESENT:
                    sent = prober.send_one(exchange.check, exchange.probe, exchange.request.but(route=None))
                    collected.exchanges.append(
                        exchange.model_copy(update={"request": sent.request, "reply": sent.reply})
                    )
        except (EngineLost, KeyboardInterrupt) as error:
            collected.interrupted = str(error) or f"{CANCELLED}."
    skip = Skip("its requests are not sent to a second engine")
    not_asked = {check.name: skip for check in run.checks if check.name in _NOT_RESENT}
    rerun = replace(options, against=None).as_command("run", options.against)
    return audit_run(collected, options, listener, rerun, source=source, not_asked=not_asked)


def _prompt_differences(here: Run, there: Run) -> list[Difference]:
    theirs: dict[str, Exchange] = {exchange.id: exchange for exchange in there.exchanges}
    counts = [(e.reply.prompt_tokens, theirs[e.id].reply.prompt_tokens, e.id) for e in here.exchanges if e.id in theirs]
    differences = [
        Difference(what=f"prompt tokens, {name}", here=str(a), there=str(b))
        for a, b, name in counts
        if a and b and a != b
    ][:1]
    for name in _PROMPT_CAUSES:
        found = [run.finding(name) for run in (here, there)]
        if any(found):
            seen = [
                (f.evidence.prompts.seen if f.evidence.prompts else f.summary) if f else "as the model declares"
                for f in found
            ]
            differences += [Difference(what=name, here=seen[0], there=seen[1])] * (seen[0] != seen[1])
    return differences


def _setting_differences(here: Run, there: Run) -> list[Difference]:
    theirs = {(reading.client, reading.name): reading for reading in there.sampling}
    differences = [
        Difference(what=f"{ours.name}, {ours.client}", here=f"{ours.applied:.3g}", there=f"{other.applied:.3g}")
        for ours in here.sampling
        if (other := theirs.get((ours.client, ours.name))) and not _overlap(ours, other)
    ]
    for name in ("repetition-penalty", "rope-base", "rope-scale", "attention-window"):
        values = [_fitted(run, name) for run in (here, there)]
        if values[0] != values[1] and not any(d.what.startswith(name.replace("-", "_")) for d in differences):
            differences.append(Difference(what=name, here=values[0], there=values[1]))
    return differences


def _fitted(run: Run, finding_id: str) -> str:
    if not (found := run.finding(finding_id)):
        return "as declared"
    return found.summary if found.params.get("value") is None else f"{found.params['value']:g}"


def _overlap(first: SettingReading, second: SettingReading) -> bool:
    def span(reading: SettingReading) -> list[float]:
        return [float("inf") if reading.name == "top_k" and end <= 0 else end for end in (reading.low, reading.high)]

    return max(span(first)[0], span(second)[0]) <= min(span(first)[1], span(second)[1]) * _ROOM_BETWEEN_INTERVALS
