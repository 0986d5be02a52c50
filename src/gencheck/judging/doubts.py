"""What keeps a run from passing besides its ledger, and the command that would settle each."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from gencheck.checks import agreement, baseline, drift, images, regressions, sampler, weights
from gencheck.checks.base import Judgement
from gencheck.checks.table import not_made
from gencheck.judging.rerun import Rerun
from gencheck.judging.verdict import COVERAGE, Doubt, Remedy
from gencheck.model.gguf_file import is_gguf
from gencheck.records.precision import OTHER_KERNELS
from gencheck.records.run import OUT_OF_TIME, Run
from gencheck.stats.thresholds import FEWEST_TOKENS


def doubts_of(run: Run, judgements: Mapping[str, Judgement], only: Sequence[str]) -> Iterator[Doubt]:
    if run.interrupted:
        yield Doubt(COVERAGE, run.interrupted, "again" if run.unreadable else "live")
    if run.command == "run" and judgements and not (run.reference or run.no_reference):
        reason = "Without --model or --baseline, the engine could only be compared with itself."
        yield Doubt(agreement.NAME, f"{reason} With --no-reference, that can pass.", "model")
    drifted = judgements.get(drift.NAME)
    if run.no_reference and drifted and drifted.outcome == "skipped":
        yield Doubt(drift.NAME, f"The two set-ups could not be compared: {drifted.note}.", "model")
    if drift.NAME in only and not (drifted or run.no_reference):
        yield Doubt(drift.NAME, "The check drift needs a baseline from record --from.", "other checks")
    yield from _too_much_noise(run, judgements)
    measured = judgements.get(agreement.NAME)
    of_images = judgements.get(images.CHECK.name)  # If it is inconclusive, it says what it measured.
    is_measured = any(
        each.noise or (each is of_images and each.outcome == "inconclusive") for each in judgements.values()
    )
    if (
        run.reference
        and measured
        and measured.outcome != "made"
        and not is_measured
        and not _sampled_replies_will_do(run)
    ):
        yield Doubt(agreement.NAME, f"There is too little evidence: {measured.note}.", "more tokens")
    for name, judgement in judgements.items():
        if judgement.outcome == "inconclusive":
            remedies: dict[str, Remedy] = {
                baseline.NAME: "model",
                images.CHECK.name: "images",
                regressions.NAME: "again",
                sampler.NAME: "again",
            }
            remedy = remedies.get(name, "again" if run.command == "lint" else "weights")
            yield Doubt(name, f"The check {name} was inconclusive: {judgement.note}.", remedy)
    if skipped := not_made(only, run.checks):
        reason = f"The check {skipped.name} could not be made: {skipped.note}."
        yield Doubt(skipped.name, reason, "model" if "--model" in skipped.note else "other checks")


def _too_much_noise(run: Run, judgements: Mapping[str, Judgement]) -> Iterator[Doubt]:
    """It may be a quantised KV cache, or damage. Neither is a pass, even where a test cannot rule chance out."""
    for name, noise in ((name, judgement.noise) for name, judgement in judgements.items() if judgement.noise):
        if noise.left <= noise.limit or (noise.limit_for == OTHER_KERNELS and drift.NAME in judgements):
            continue
        is_of_images = name == images.CHECK.name
        reason = f"The noise{' with images' * is_of_images} is {noise.left:.3f}, over its limit of {noise.limit:.3f}."
        if not run.finding("unexplained"):
            yield Doubt(name, f"{reason} On {noise.tokens:,} tokens that may be chance.", "more tokens")
        elif any(exchange.notes.get("seems_greedy") for exchange in run.exchanges):
            yield Doubt(name, f"{reason} The replies may be sampled; if not, give --temperature 0.", "greedy")
        elif noise.limit_for == OTHER_KERNELS:
            yield Doubt(name, f"{reason} The replicas may differ, or the KV cache be quantised.", "precision")
        elif is_of_images:
            yield Doubt(name, f"{reason} The vision tower may be damaged, or coarsely quantised.", "images")
        elif run.engine.checkpoint and run.engine.precision == "bf16" and not run.precision:
            step = "If the engine quantises as it starts, as with --quantization fp8, give that as --precision."
            yield Doubt(name, f"{reason} {step}", "weights")
        else:
            yield Doubt(name, f"{reason} The weights may be damaged, or the KV cache quantised.", "weights")
    for name, judgement in judgements.items():
        if any(found.id == "unexplained" for found in judgement.findings):
            yield Doubt(name, "Some replies differ from the model's by more than the noise limit.", "weights")


def _sampled_replies_will_do(run: Run) -> bool:
    """The user's own replies need no greedy ones beside them, if enough of their tokens are the model's."""
    excused = {name for finding in run.findings if finding.blame == "model" for name in finding.exchanges}
    tokens = sum(len(exchange.tokens or ()) for exchange in run.exchanges if exchange.id in excused)
    return bool((run.sampling or tokens >= FEWEST_TOKENS) and (run.command == "audit" or run.cases))


def next_command(run: Run, remedy: Remedy, rerun: Rerun) -> str | None:
    """Words in capitals are for the user to fill in."""
    if not rerun.words:
        return None
    model, is_live = run.model or rerun.options.get("model") or "MODEL", rerun.words[0] == "run"
    if (run.interrupted or "").startswith(OUT_OF_TIME):
        rerun = rerun.but(max_time=None)
    if is_gguf(model) and run.finding(weights.NAME):
        return lint_command(model, "SOURCE")
    url = run.engine.target if "://" in run.engine.target else "URL"
    with_model, live = rerun.but(model=model, baseline=None, no_reference=None), Rerun(("run", url), {"model": model})
    file = None if run.engine.has_adapter else run.engine.weight_file
    if remedy == "weights" and file and not run.weights and not is_gguf(model):
        return lint_command(file, model)
    same = rerun if run.no_reference else with_model
    deeper = same.but(only=None) if rerun.options.get("only") else same.but(depth="deep")
    commands: dict[Remedy, Rerun] = {
        "again": rerun,
        "audit": Rerun(("audit", rerun.options.get("out") or "RUN.json")),
        "greedy": rerun.but(temperature=0),
        "live": rerun if is_live else live,
        "model": with_model,
        "images": (with_model if is_live else live).but(only=["images"], depth="deep"),
        "more tokens": deeper if is_live else live,
        "other checks": rerun.but(only=None),
        "precision": rerun.but(precision="fp8"),
        "prompt": rerun if is_live else rerun.but(prompt_file="PROMPT.txt"),
        # If the weights were compared, or are the checkpoint's, what is left is how the engine itself rounds.
        "weights": rerun.but(precision="BITS")
        if run.weights or (run.engine.checkpoint and not run.baseline)
        else with_model.but(weights="WEIGHTS", reference=None),
    }
    return str(commands[remedy])


def lint_command(file: str, model: str) -> str:
    return shlex.join(["gencheck", "lint", file, "--model", model])
