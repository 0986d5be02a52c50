"""Makes untrusted text safe to show, and words the things that every report says."""

import json
import re
import shlex
from typing import Any

from gencheck.records.coverage import Count
from gencheck.records.exchange import Call, Exchange
from gencheck.records.finding import Finding, Measure, Reproduction
from gencheck.records.precision import OTHER_KERNELS, describe_precision
from gencheck.records.rollouts import CLIPPED_AT, Ratios
from gencheck.records.run import Alarm, CaseResult, Run, SettingReading, Trial

# Controls, surrogates, line separators, direction marks, and what XML forbids.
_UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)

_FIRST_SENTENCE = re.compile(r"(?<=\.) (?=[A-Z]\w*,? |\w+_\w+ )")
_BLAME = {
    "engine": "the engine's fault",
    "settings": "a setting",
    "model": "the model's own doing",
    "unknown": "blame unknown",
}


def blame(finding: Finding) -> str:
    return "the weight file's fault" if (finding.id, finding.blame) == ("weights", "engine") else _BLAME[finding.blame]


def safe(text: object) -> str:
    """Line ends and tabs stay; whatever could act on a terminal or reorder a page is spelled out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def one_line(text: object) -> str:
    return safe(text).replace("\n", "\\n").replace("\t", "\\t")


def number(value: float) -> str:
    return (
        f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 0.001 or not value else f"{value:.1e}"
    )


def measure_line(measure: Measure) -> str:
    limit = "" if measure.limit is None else f" (limit {number(measure.limit)})"
    return f"{measure.name}: {number(measure.value)}{limit}"


def seen_line(finding: Finding) -> str:
    seen, total = finding.evidence.seen, finding.evidence.out_of
    if seen is None or not total:
        return ""
    return f"seen in {seen:,} of {total:,}" + (f" ({seen / total:.2%})" if total > 100 else "")


def settings_words(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def trial_line(finding: Finding) -> str:
    if not (trial := finding.fix_trial):
        return ""
    return f"Sent with {settings_words(trial.settings)}: the fault {'went away' if trial.cured else 'remained'}."


def has_several_models(run: Run) -> bool:
    """Beside the values that are tried."""
    return run.command != "conform" and len({trial.model for trial in run.trials if trial.model}) > 1


def outcome_of(run: Run, trial: Trial) -> str:
    of_a_model = (
        {"pass": "agrees", "fail": "differs:", "did-not-start": "does not load"} if run.command == "conform" else {}
    )
    return of_a_model.get(trial.outcome, trial.outcome.replace("-", " "))


def found_in(run: Run, trial: Trial) -> str:
    return trial.note if run.command == "conform" and trial.findings else ", ".join(trial.findings)


def trial_name(run: Run, trial: Trial) -> str:
    return f"{trial.model}, {trial.label}" if has_several_models(run) else trial.label


def trial_notes(run: Run) -> list[str]:
    """Why a trial has no result."""
    unjudged = [trial for trial in run.trials if trial.outcome in ("did-not-start", "inconclusive")]
    return [f"{trial_name(run, trial)}: {trial.note}" for trial in unjudged]


def case_line(case: CaseResult) -> str:
    total, not_judged = len(case.exchanges), case.not_judged
    judged = total - sum(not_judged.values())
    parts = [f"{name} seen in {count} of {total}" for name, count in case.seen.items()]
    if judged and not parts:
        parts.append(f"no fault in {judged} {'reply' if judged == 1 else 'replies'}")
    if judged < total:
        parts.append(f"judged {Count(asked=total, judged=judged, not_judged=not_judged).in_words()}")
    return "; ".join(parts)


def first_exchange(run: Run, case: CaseResult) -> Exchange | None:
    return next((e for e in run.exchanges if e.id in case.exchanges[:1] and not e.is_redacted), None)


def case_details(exchange: Exchange) -> dict[str, str]:
    """What became of one of the user's own requests."""
    rendering, reply = exchange.rendering, exchange.reply
    source = "Engine's prompt" if rendering and rendering.is_engines else "Model's prompt"
    details = {
        "Changed": " ".join(exchange.notes.get("changes", ())),
        source: rendering.prompt if rendering else "",
        "Dropped": ", ".join(rendering.dropped) if rendering else "",
        "Reply": reply.error or reply.message.in_words or "(empty)",
    }
    return {label: text for label, text in details.items() if text}


def engine_words(run: Run) -> str:
    engine = run.engine
    name = f"{engine.name} {engine.version or ''}".strip()
    return f"{name} at {engine.target}" if "://" in engine.target else engine.target or name


def headline(run: Run) -> str:
    if run.command in ("matrix", "bisect", "conform") or run.verdict == "inconclusive":
        return run.reason
    if failing := list(filter(run.fails_on, run.findings)):
        others = len({finding.id for finding in failing}) - 1
        more = f" {others} more faults were found." if others > 1 else " One more fault was found." * others
        return _FIRST_SENTENCE.split(failing[0].summary, 1)[0] + more
    if run.command == "lint":
        return "No error was found in the model's files."
    warnings = sum(finding.severity == "warning" for finding in run.findings)
    but = f", with {warnings} warning{'s' * (warnings > 1)}" if warnings else ""
    if run.was_checked_for_drift or run.no_reference:
        other = "its baseline" if run.baseline else "the other set-up"
        what = f"differs a little from {other}" if run.finding("drift") else f"computes the same as {other}"
        what = what if run.was_checked_for_drift else "shows no fault of its own"
        return f"The engine {what}{but}. It was not compared with the model."
    if any(check.name in ("agreement", "rollouts") and check.status == "pass" for check in run.checks):
        return f"The engine generates what the {'miniature' if run.miniature else 'model'} should{but}."
    if run.command == "watch" and (run.reference or run.findings):
        rare = any(finding.severity == "info" for finding in run.findings)
        return f"No alarm was raised{but}." + " A few replies had broken text." * rare
    if run.reference:
        return f"No fault was found{but}. Agreement with the model was not measured."
    return f"No broken text was found{but}. Without a model, that is all that a pass means."


def coverage_line(run: Run) -> str:
    units = {"audit": "replies", "watch": "replies", "lint": "checks", "matrix": "runs", "bisect": "runs"}
    units["conform"] = "models"
    retried = f"; {run.coverage.retried:,} needed a retry" if run.coverage.retried else ""
    line = f"Judged {run.coverage.in_words(units.get(run.command, 'requests'))}{retried}."
    return f"{_alarm_line(run.alarm)} {line}" if run.alarm else line


def tokens_line(run: Run) -> str:
    return "{:,} in prompts and {:,} in replies".format(*run.tokens_spent) * any(run.tokens_spent)


def _alarm_line(alarm: Alarm) -> str:
    where = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in alarm.slice.items()) or "all traffic"
    return (
        f"Alarm on {one_line(where)}, since {alarm.since} (reply {alarm.first_reply:,}): "
        f"{alarm.suspect:,} of {alarm.replies:,} replies looked wrong."
    )


def noise_line(run: Run) -> str:
    if not (noise := run.noise):
        return ""
    if noise.limit_for == OTHER_KERNELS:
        return f"{noise.measured:.3f} logits on {noise.tokens:,} tokens (limit {noise.limit:.3f}, for other kernels)."
    remaining = "" if noise.under_causes is None else f", and {noise.under_causes:.3f} under the causes named"
    looks = noise.looks_like if noise.looks_like.startswith("worse") else describe_precision(noise.looks_like)
    source = f" Logprobs were not used, since {noise.why_no_logprobs}." * bool(noise.why_no_logprobs)
    if second := noise.second_replay:
        source += f" With the reference quantised like the engine's file: {second.left:.3f} (limit {second.limit:.3f})."
    return (
        f"{noise.measured:.3f} logits{remaining} (limit {noise.limit:.3f}, for {describe_precision(noise.limit_for)}), "
        f"which looks like {looks}. {noise.agreement:.1%} of {noise.tokens:,} tokens are the reference's first choice."
        + source
    )


def rollout_lines(run: Run) -> dict[str, str]:
    if not (found := run.rollouts):
        return {}

    def in_words(k3: float, ratios: Ratios) -> str:
        spans = (f"{low:.3g} to {high:.3g}" for low, high in (ratios.tokens, ratios.sequences))
        outside = f"{ratios.outside:.1%} outside {1 - CLIPPED_AT:g} to {1 + CLIPPED_AT:g}"
        return f"k3 {k3:.2g}; token ratios {next(spans)} ({outside}); sequence ratios {next(spans)}."

    lines = {"Rollouts": f"{in_words(found.k3, found.ratios)} The {found.tokens:,} logprobs are {found.logprobs_are}."}
    if found.expected_ratios:
        lines["If healthy"] = in_words(found.expected_k3 or 0, found.expected_ratios)
    worst = (
        f"{t.text!r} ({t.exchange}, token {t.position}): {t.engine:.2f} for {t.model:.2f}" for t in found.worst[:3]
    )
    return lines | {"Worst": "; ".join(worst)}


def reading_cells(reading: SettingReading) -> tuple[str, str, str]:
    """Asked, applied, and the interval."""

    def shown(value: float) -> str:
        return "off" if reading.name == "top_k" and value <= 0 else f"{value:.3g}"

    asked = "not set" if reading.asked is None else shown(reading.asked)
    return asked, shown(reading.applied), f"{shown(reading.low)} to {shown(reading.high)}"


def sides_line(run: Run) -> str:
    """The last word on two engines."""
    order = ("not known", "only the second", "only the first", "both")
    placed = {str(side): [name for name in ids if name != "drift"] for side, ids in run.sides.items()}
    parts = [
        f"{', '.join(ids)}: not judged alike on the two, so it cannot be placed."
        if side == "not known"
        else f"{', '.join(ids)}: on {side}."
        for side in order
        if (ids := placed.get(side))
    ]
    if run.finding("drift"):
        errors = {found.id for its in (run, run.against or run) for found in its.findings if found.severity == "error"}
        alone = [side.removeprefix("only ") for side in order[1:3] if errors & set(placed.get(side, ()))]
        worse = f"so {alone[0]} is the worse" if len(alone) == 1 else "but nothing shows which is the worse"
        parts.append(f"The two differ, {worse}.")
    engines = {"first": run, "second": run.against or run}
    parts += [f"The {name} engine has no verdict." for name, its in engines.items() if its.verdict == "inconclusive"]
    is_clean = not any(found.severity != "info" for its in engines.values() for found in its.findings)
    return " ".join(parts) or "No fault was found on either." * is_clean


ABOUT_THE_METHOD = (
    "The reference is the same model, run in transformers on the engine's own output; a baseline holds its recorded "
    "logits. The noise is how far the engine's choices lie from it, in logits, and the limit is what rounding to the "
    "engine's precision would give."
)


def reproduction_title(found: Reproduction) -> str:
    if found.may_mislead:
        return "A request on which it was seen. A healthy engine may reply alike, so run gencheck to confirm a fix."
    title = "The smallest request found that shows it" if found.shrunk else "A request that shows it"
    return title + (". Any healthy engine of this precision gives the expected text." if found.is_exact else ":")


def curl_line(run: Run, call: Call) -> str:
    headers = [
        shlex.quote("Content-Type: application/json"),
        *['"Authorization: Bearer $API_KEY"'] * run.engine.needs_key,
    ]
    headers += [shlex.quote(f"{name}: VALUE") for name in run.engine.headers]
    parts = [
        f"curl -sS {shlex.quote(call.url)}",
        *(f"-H {each}" for each in headers),
        f"-d {shlex.quote(json.dumps(call.body))}",
    ]
    return " \\\n  ".join(parts)
