""" "Works there, fails here": the same checks on a second engine, and how the two differ."""

from collections import defaultdict
from dataclasses import replace

from gencheck.judging.findings import fault_key
from gencheck.judging.rerun import Rerun
from gencheck.options import Options
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.finding import Finding
from gencheck.records.run import Difference, Noise, Run, SettingReading, Side
from gencheck.runner.live import run_engine

_PROMPT_CAUSES = ("bos", "chat-template", "tokenizer")
_ROOM_BETWEEN_INTERVALS, _ROOM_BETWEEN_LIMITS = 1.02, 1.5


def run_both(target: object, options: Options, listener: Listener, rerun: Rerun | None = None) -> Run:
    """With no reference the second engine is asked first, since it stands in for one."""

    def run_the_second(model: str | None, spent: float) -> Run:
        # What is known of the first engine's weights says nothing of the second's.
        second = replace(options, model=model, launch=None, weights=None, served_name=None, engine_options={})
        second = replace(second, precision=options.precision if options.no_reference else None)
        alone = replace(second, against=None, header=()).as_command("run", options.against)
        return run_engine(options.against, _after(second, spent), listener, alone, after=target or options.launch)

    if options.no_reference:
        if (other := run_the_second(options.model, 0)).was_cancelled:
            return other
        run = run_engine(target, _after(options, other.seconds["total"]), listener, rerun, other=other)
    else:
        if (run := run_engine(target, options, listener, rerun)).interrupted:
            return run
        try:
            other = run_the_second(run.model, run.seconds["total"])
        except GencheckError as error:
            error.run = run
            raise
    run.against, run.sides = other, sides_of(run, other)
    run.differences = [*_prompt_differences(run, other), *_setting_differences(run, other)]
    return run


def _after(options: Options, seconds: float) -> Options:
    return replace(options, max_time=options.max_time and max(1, options.max_time - seconds))


def sides_of(first: Run, second: Run) -> dict[Side, list[str]]:
    sides: dict[Side, dict[str, None]] = defaultdict(dict)
    pairs: tuple[tuple[Run, Run, Side], ...] = (first, second, "only the first"), (second, first, "only the second")
    for here, there, alone in pairs:
        theirs = {fault_key(finding) for finding in there.findings if finding.severity != "info"}
        for finding in (finding for finding in here.findings if finding.severity != "info"):
            side = (
                "both" if fault_key(finding) in theirs else alone if _is_cleared(finding, here, there) else "not known"
            )
            sides[side][finding.id] = None
    return {side: list(ids) for side, ids in sides.items()}


def _is_cleared(finding: Finding, here: Run, there: Run) -> bool:
    """Whether the other engine was judged on the requests that show it, and as strictly."""
    if finding.id == "drift":
        return False
    shown = {(e.check, e.probe) for e in here.exchanges if e.id in finding.exchanges}
    not_made = {check.name for check in there.checks if check.status == "skipped"}
    judged = {(e.check, e.probe) for e in there.exchanges if e.answered and e.check not in not_made}
    # A looser limit, as behind a gateway, may hide the same noise.
    is_quieter = there.verdict != "inconclusive" and _is_plainly_quieter(there.noise, here.noise)
    if (finding.is_cause or finding.id == "unexplained") and not is_quieter:
        return bool(finding.evidence.prompts and there.passed and shown & judged)
    return bool(shown & judged)


def _is_plainly_quieter(there: Noise | None, here: Noise | None) -> bool:
    if not (there and here):
        return False
    if here.measured <= here.limit:  # The fault is in a few tokens, which only as tight a limit would show.
        return there.limit <= _ROOM_BETWEEN_LIMITS * here.limit
    return there.left <= max(here.limit, here.measured / 2)


def _prompt_differences(here: Run, there: Run) -> list[Difference]:
    texts = {exchange.id: exchange.request.text for exchange in here.exchanges}
    theirs = {exchange.id: exchange for exchange in there.exchanges if texts.get(exchange.id) == exchange.request.text}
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
