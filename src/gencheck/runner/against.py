""" "Works there, fails here": the same requests to a second engine, and how the two differ."""

from dataclasses import replace

from gencheck.checks.probing import Probing
from gencheck.records.errors import EngineLost, GencheckError
from gencheck.records.events import Listener
from gencheck.records.exchange import Exchange
from gencheck.records.run import CANCELLED, Difference, Run, SettingReading
from gencheck.runner.audit import audit_run
from gencheck.runner.examination import new_run
from gencheck.runner.live import opened, run_engine
from gencheck.runner.model_side import ModelSide
from gencheck.runner.options import Options

_PROMPT_CAUSES = ("bos", "chat-template", "tokenizer")
# These need requests in flight together, or were chosen for the first engine's own faults and routes.
_NOT_RESENT = ("concurrency", "fix", "stops", "parameters", "structured")


def run_both(target: object, options: Options, listener: Listener) -> Run:
    # What is known of the first engine's weights says nothing of the second's.
    second = replace(options, launch=None, weights=None, precision=None, served_name=None, engine_options={})
    run = run_engine(target, options, listener)
    if run.interrupted:
        return run
    try:
        run.against = _same_requests(run, replace(second, model=run.model), listener)
    except GencheckError as error:
        error.run = run
        raise
    run.differences = [*_prompt_differences(run, run.against), *_setting_differences(run, run.against)]
    return run


def _same_requests(run: Run, options: Options, listener: Listener) -> Run:
    collected = new_run("run", options)
    with opened(options.against, options, listener) as engine:
        collected.engine, collected.depth, collected.seed = engine.info, run.depth, run.seed
        probing = Probing(engine, ModelSide(options, listener).card, [], listener)
        try:
            for exchange in run.exchanges:
                if exchange.check not in _NOT_RESENT:
                    sent = probing.send_one(exchange.check, exchange.probe, exchange.request.but(route=None))
                    collected.exchanges.append(
                        exchange.model_copy(update={"request": sent.request, "reply": sent.reply})
                    )
        except (EngineLost, KeyboardInterrupt) as error:
            collected.interrupted = str(error) or f"{CANCELLED}."
    return audit_run(collected, options, listener)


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

    return span(first)[0] <= span(second)[1] * 1.02 and span(second)[0] <= span(first)[1] * 1.02
