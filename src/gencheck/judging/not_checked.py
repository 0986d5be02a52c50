"""What a pass could not see. It is said under the headline."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from gencheck.checks import weights
from gencheck.checks.table import CHECKS
from gencheck.judging.doubts import lint_command
from gencheck.model.gguf_file import is_gguf
from gencheck.records.coverage import CHATS, RAW_PROMPTS
from gencheck.records.exchange import RENDERED_IN_CODE
from gencheck.records.precision import describe_precision
from gencheck.records.run import Noise, Run
from gencheck.records.scores import OWN_WEIGHTS
from gencheck.scorers.honesty import NONE_GIVEN

OF_A_MINIATURE = "Faults that need trained weights or the real size, such as an overflow, a race or a damaged file."


class _Measured(Protocol):
    @property
    def noise(self) -> Noise | None: ...

    @property
    def sensitivity(self) -> Mapping[str, float]: ...


def not_checked(run: Run) -> Iterator[str]:
    for check in run.checks:
        if check.status == "skipped" and (run.command == "lint" or check.name == weights.NOT_COMPARED):
            yield f"{check.name[:1].upper()}{check.name[1:]}: {check.note}."
        if weights.CALIBRATED in (check.note or ""):
            yield "Whether each tensor of the checkpoint is the source's, since its quantiser may have changed them."
        if weights.BY_A_SAMPLE in (check.note or ""):
            yield "Damage to a part of a tensor, or a slight fine-tune: only a few rows of the source were fetched."
    if run.command == "lint":
        return
    if run.no_reference or run.was_checked_for_drift:
        yield "Whether the model would write these tokens: a fault that every request shares needs --model."
        yield from _checks_left_out(run)
        return
    if not run.reference:
        yield "Whether the model would write these tokens. Only the text was checked; add --model."
        return
    if run.miniature:
        yield OF_A_MINIATURE
        if unseen := run.miniature.unseen:
            yield f"What hardly moves this miniature's logits: the config's {', '.join(unseen)}."
    if any(RENDERED_IN_CODE in exchange.notes for exchange in run.exchanges):
        yield "How chats are rendered: for this model the engine does that in code, so its own prompts were replayed."
    yield from _of_the_weights(run)
    yield from too_small_to_see([run])
    if run.noise and (why := run.noise.why_no_logprobs) not in (None, NONE_GIVEN):
        yield f"Logprobs were not used, since {why}."
    for group, what in ((CHATS, "Chats and the chat template"), (RAW_PROMPTS, "Raw prompts")):
        if run.command == "run" and run.coverage.groups.keys() & {CHATS, RAW_PROMPTS} == {CHATS, RAW_PROMPTS} - {group}:
            yield f"{what}: none was sent."
    yield from _checks_left_out(run)


def _checks_left_out(run: Run) -> Iterator[str]:
    made = {check.name for check in run.checks if check.status != "skipped"}
    if run.command == "run" and (left := [check.name for check in CHECKS if check.name not in made]):
        listed = {check.name for check in run.checks}
        why = "--verbose says why" if listed >= set(left) else "see --depth and --only"
        yield f"The checks {', '.join(left)} ({why})."


def too_small_to_see(runs: Iterable[_Measured]) -> Iterator[str]:
    """For the least sensitive of these runs."""
    runs = list(runs)
    bounds = [run.noise.smallest_fault for run in runs if run.noise and run.noise.smallest_fault]
    named = [
        f"{words} {max(1, round(100 * max(run.sensitivity[kind] for run in runs)))}% off"
        for kind, words in (("rope-base", "a RoPE base"), ("layer", "a typical block"))
        if runs and all(kind in run.sensitivity for run in runs)
    ]
    if bounds and named:
        seen = ", or ".join(named) + "," * (len(named) > 1)
        yield f"Very small faults. But {seen} would have been seen."
    elif bounds:
        yield f"A fault that adds less than {max(bounds):.2g} logits of noise."


def _of_the_weights(run: Run) -> Iterator[str]:
    model, noise = run.model or "", run.noise
    if is_gguf(model):
        yield f"A bad conversion, since the GGUF file was its own reference. Run {lint_command(model, 'SOURCE')}"
    if not noise:
        yield "Small faults in the forward pass, since there were too few greedy tokens to measure the noise."
    elif noise.limit_for == OWN_WEIGHTS or any(check.name == weights.NAME for check in run.checks):
        return
    elif not (run.precision or run.engine.precision):
        yield (
            "Faults within the noise of 4-bit weights. The engine's precision is unknown, so that limit was assumed; "
            f"its noise looks like {describe_precision(noise.looks_like)}. Give --precision if it is finer than 4 bits."
        )
    elif noise.limit_for != "32" and not run.weights:
        step = "--model and --weights compare" if run.baseline else "--weights compares"
        yield f"Faults within the noise of {describe_precision(noise.limit_for)}; {step} each tensor."
