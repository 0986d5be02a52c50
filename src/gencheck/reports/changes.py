"""What changed between two saved runs."""

from gencheck.records.finding import SEVERITIES, Finding
from gencheck.records.run import Run
from gencheck.reports import text as words

_VERDICTS = ("pass", "inconclusive", "fail")


def is_worse(old: Run, new: Run) -> bool:
    """By its verdict, or by an error or a warning that is new or graver."""
    before = {_key(found): found.severity for found in reversed(old.findings)}
    if any(SEVERITIES.index(f.severity) < SEVERITIES.index(before.get(_key(f), "info")) for f in new.findings):
        return True
    if old.command == new.command == "conform":  # A difference that is known hides no model that is no longer judged.
        judged = [{trial.model for trial in run.trials if trial.outcome in ("pass", "fail")} for run in (old, new)]
        return bool(new.interrupted or (judged[0] - judged[1]) & {trial.model for trial in new.trials})
    return _VERDICTS.index(new.verdict) > _VERDICTS.index(old.verdict)


def _key(finding: Finding) -> tuple[object, ...]:
    return finding.id, *map(finding.params.get, ("parameter", "field", "miniature"))


def describe_changes(old: Run, new: Run) -> list[str]:
    lines = [f"Verdict: {old.verdict} before, {new.verdict} now."]
    before, after = ({_key(f): f for f in run.findings} for run in (old, new))
    lines += [f"New {f.severity} {f.id}: {f.summary}" for key, f in after.items() if key not in before]
    lines += [f"Gone: {f.id}. {f.summary}" for key, f in before.items() if key not in after]
    for key in (key for key in after if key in before):
        was, now = (f"{f.severity}, value {f.params.get('value')}" for f in (before[key], after[key]))
        lines.append(
            f"Still there: {' '.join(map(str, filter(None, key)))}"
            + ("." if was == now else f" (was {was}; now {now}).")
        )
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
        | {
            str(trial.model): words.outcome_of(run, trial).rstrip(":")
            for trial in run.trials
            if run.command == "conform"
        }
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
