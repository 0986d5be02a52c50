"""Stage 2: are the reasoning and the calls what the model writes after this prompt?"""

from collections.abc import Sequence

from gencheck.causes.search_round import compare
from gencheck.checks.base import finding
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import Request
from gencheck.scorers.judge_input import JudgeInput, distinct
from gencheck.stats.budget import Level
from gencheck.stats.noise import excess_nats, overall_noise
from gencheck.stats.thresholds import PROMPT_VARIATION_NATS

FAMILY = "tools and reasoning"
TESTS = 12
"""Up to four in each of three checks."""


def level_of(inputs: JudgeInput) -> Level:
    return inputs.budget.level(FAMILY, TESTS)


def replayable(inputs: JudgeInput, exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Greedy replies of free choices. Those that were asked for only to see the prompt are too short to be worth it."""
    if not inputs.scorer or not inputs.scorer.scores_any_text:
        return []
    free = [e for e in exchanges if e.answered and e.greedy and not e.request.constrained and e.token_limit != 1]
    free = [e for e in free if not e.notes.keys() & {"whole", "after_stream"} and e.request.messages]
    return [exchange for exchange, _ in inputs.scored(distinct(free))]


def with_prompt_of(inputs: JudgeInput, exchange: Exchange, request: Request) -> Exchange:
    """The same tokens, after what the model's template makes of this request."""
    scores = inputs.scores(exchange)
    reply = exchange.reply.model_copy(update={"prompt_ids": None, "rendered_prompt": None})
    reply.token_ids, reply.calls, reply.tool_calls = scores.output if scores else None, None, False
    return exchange.model_copy(update={"request": request, "reply": reply})


def fits_better(inputs: JudgeInput, first: Sequence[Exchange], second: Sequence[Exchange], level: Level) -> bool:
    """Whether the same tokens are clearly likelier in the second form."""
    pairs = [(inputs.scores(a), inputs.scores(b)) for a, b in zip(first, second, strict=True)]
    rows = [[inputs.reference.noise_rows(a), inputs.reference.noise_rows(b)] for a, b in pairs if a and b]
    rows = [pair for pair in rows if pair[0].count == pair[1].count]
    return bool(rows) and compare([pair[0] for pair in rows], [pair[1] for pair in rows]).gain > level.nats


def is_far_off(inputs: JudgeInput, replies: Sequence[Exchange], level: Level) -> bool:
    excess = excess_nats(inputs.choices(replies), inputs.calibration.fail_at, spare_a_reply=False)
    return excess > level.nats + PROMPT_VARIATION_NATS


def judge_tokens(inputs: JudgeInput, exchanges: Sequence[Exchange], level: Level) -> tuple[list[Finding], str]:
    """Of the replies whose prompt is known. Also gives the words for the check's note."""
    known = [
        e for e in exchanges if e.has_reported_prompt or (e.reply.prompt_tokens and not inputs.has_other_prompt(e))
    ]
    if not (replies := replayable(inputs, known)):
        return [], "no reply replayed"
    choices = inputs.choices(replies)
    partial = sum(bool(inputs.reference.why_not_scored(exchange)) for exchange in replies)
    note = f"{len(choices)} tokens replayed" + f", of {partial} replies only the start" * bool(partial)
    if inputs.calibration.is_too_noisy or not inputs.exceeds_noise(replies, level):
        return [], note
    noise, is_error = overall_noise(choices), is_far_off(inputs, replies, level)
    made = finding(
        "unexplained",
        "With tools or reasoning, the engine's tokens differ from the model's by more than on plain prompts.",
        replies,
        severity="error" if is_error else "warning",
        blame="engine" if is_error else "unknown",
        spot=inputs.worst_spot(replies),
        measures=[Measure(name="noise", value=noise, limit=inputs.calibration.tolerance)],
        value=round(noise, 3),
        position=0,
    )
    return [made], note
