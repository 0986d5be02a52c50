"""Stage 2: are the reasoning and the calls what the model writes after this prompt?"""

from collections.abc import Sequence

from gencheck.checks.base import finding
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding, Measure
from gencheck.records.request import Request
from gencheck.scorers.measuring import exceeds_noise
from gencheck.scorers.observations import Observations, distinct
from gencheck.scorers.spots import worst_spot
from gencheck.stats.budget import Level
from gencheck.stats.comparison import gain_in_tokens
from gencheck.stats.excess import excess
from gencheck.stats.noise import overall_noise

FAMILY = "tools and reasoning"
TESTS = 12
"""Up to four in each of three checks."""


def level_of(inputs: Observations) -> Level:
    return inputs.budget.level(FAMILY, TESTS)


def replayable(inputs: Observations, exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Greedy replies of free choices. Those that were asked for only to see the prompt are too short to be worth it."""
    if not inputs.scorer or not inputs.scorer.scores_any_text:
        return []
    free = [e for e in exchanges if e.answered and e.greedy and not e.request.constrained and e.token_limit != 1]
    free = [e for e in free if not e.notes.keys() & {"whole", "after_stream"} and e.request.messages]
    return [exchange for exchange, _ in inputs.scored(distinct(free))]


def with_prompt_of(inputs: Observations, exchange: Exchange, request: Request) -> Exchange:
    """The same tokens, after what the model's template makes of this request."""
    scores = inputs.scores(exchange)
    reply = exchange.reply.model_copy(update={"prompt_ids": None, "rendered_prompt": None})
    reply.token_ids, reply.calls, reply.tool_calls = scores.output if scores else None, None, False
    return exchange.model_copy(update={"request": request, "reply": reply})


def fits_better(inputs: Observations, first: Sequence[Exchange], second: Sequence[Exchange], level: Level) -> bool:
    """Whether the same tokens are clearly likelier in the second form."""
    pairs = [(inputs.scores(a), inputs.scores(b)) for a, b in zip(first, second, strict=True)]
    rows = [[inputs.reference.noise_rows(a), inputs.reference.noise_rows(b)] for a, b in pairs if a and b]
    rows = [pair for pair in rows if pair[0].count == pair[1].count]
    return bool(rows) and gain_in_tokens([pair[0] for pair in rows], [pair[1] for pair in rows]) > level.nats


def is_far_off(inputs: Observations, replies: Sequence[Exchange], level: Level) -> bool:
    return excess(inputs.noise_rows(replies), inputs.calibration.fail_at).is_over(level)


def judge_tokens(inputs: Observations, exchanges: Sequence[Exchange], level: Level) -> tuple[list[Finding], str]:
    """Of the replies whose prompt is known. Also gives the words for the check's note."""
    known = [
        e for e in exchanges if e.has_reported_prompt or (e.reply.prompt_tokens and not inputs.has_other_prompt(e))
    ]
    if not (replies := replayable(inputs, known)):
        return [], "no reply replayed"
    choices = inputs.choices(replies)
    partial = sum(bool(inputs.reference.why_not_scored(exchange)) for exchange in replies)
    note = f"{len(choices)} tokens replayed" + f", of {partial} replies only the start" * bool(partial)
    if inputs.calibration.is_too_noisy or not exceeds_noise(inputs, replies, level):
        return [], note
    noise, is_error = overall_noise(choices), is_far_off(inputs, replies, level)
    made = finding(
        "unexplained",
        "With tools or reasoning, the engine's tokens differ from the model's by more than on plain prompts.",
        replies,
        severity="error" if is_error else "warning",
        blame="engine" if is_error else "unknown",
        spot=worst_spot(inputs, replies),
        measures=[Measure(name="noise", value=noise, limit=inputs.calibration.tolerance)],
        value=round(noise, 3),
        position=0,
    )
    return [made], note
