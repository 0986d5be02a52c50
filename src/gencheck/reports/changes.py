"""What changed between two saved runs."""

from gencheck.records.finding import SEVERITIES
from gencheck.records.run import Run
from gencheck.reports import text as words

_VERDICTS = ("pass", "inconclusive", "fail")


def is_worse(old: Run, new: Run) -> bool:
    """By its verdict, or by an error or a warning that is new or graver."""
    before = {(found.id, found.params.get("parameter")): found.severity for found in reversed(old.findings)}
    return _VERDICTS.index(new.verdict) > _VERDICTS.index(old.verdict) or any(
        SEVERITIES.index(found.severity)
        < SEVERITIES.index(before.get((found.id, found.params.get("parameter")), "info"))
        for found in new.findings
    )


def describe_changes(old: Run, new: Run) -> list[str]:
    lines = [f"Verdict: {old.verdict} before, {new.verdict} now."]
    before, after = ({(f.id, f.params.get("parameter")): f for f in run.findings} for run in (old, new))
    lines += [f"New {f.severity} {f.id}: {f.summary}" for key, f in after.items() if key not in before]
    lines += [f"Gone: {f.id}. {f.summary}" for key, f in before.items() if key not in after]
    for key in (key for key in after if key in before):
        was, now = (f"{f.severity}, value {f.params.get('value')}" for f in (before[key], after[key]))
        lines.append(f"Still there: {key[0]}" + ("." if was == now else f" (was {was}; now {now})."))
    facts = [
        {
            "Coverage": run.coverage.in_words("judged"),
            "Engine": words.engine_words(run),
            "Model": run.model,
            "Depth": run.depth,
            "Seed": run.seed,
        }
        | {"Noise": run.noise and f"{run.noise.measured:.3f}"}
        | {f"Check {check.name}": check.outcome for check in run.checks if check.name != "coverage"}
        | run.versions
        for run in (old, new)
    ]
    lines += [
        "{}: {} before, {} now.".format(name, *("none" if value is None else value for value in values))
        for name in facts[1] | facts[0]
        if len(set(values := [each.get(name) for each in facts])) > 1
    ]
    earlier = {(e.id, e.request.text): e.reply.text for e in old.exchanges if e.greedy}
    same = [earlier[key] == e.reply.text for e in new.exchanges if (key := (e.id, e.request.text)) in earlier]
    if same:
        lines.append(f"{sum(same)} of {len(same)} greedy replies are the same; healthy engines fork at near ties.")
    return [words.one_line(line) for line in lines]
