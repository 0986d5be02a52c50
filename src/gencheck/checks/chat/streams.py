"""A streamed reply against the whole one, where the model wrote of itself and the two may have forked."""

from collections.abc import Iterator, Sequence

from gencheck.checks.chat.findings import about_parsing, raw_text
from gencheck.checks.chat.forced import difference
from gencheck.checks.chat.reasoning import marks_of
from gencheck.checks.chat.structure import was_cut
from gencheck.model.markup import without_space
from gencheck.records.exchange import Exchange
from gencheck.records.finding import Finding
from gencheck.records.texts import is_subsequence
from gencheck.scorers.observations import Observations

_HELD_BACK = 16  # Characters. At the limit a stream may keep what could start a tag.


def stream_problems(inputs: Observations, exchanges: Sequence[Exchange]) -> Iterator[Finding]:
    by_id, marks = {exchange.id: exchange for exchange in exchanges}, marks_of(inputs)
    again = {exchange.notes.get("after_stream"): exchange for exchange in exchanges if exchange.answered}
    for streamed in exchanges:
        whole = by_id.get(streamed.notes.get("whole", ""))
        if not whole or not streamed.answered or streamed.request.forced:
            continue
        is_opened = marks.is_open_after(whole.reply.rendered_prompt or whole.notes.get("prompt", ""))
        if is_opened and _flat(whole) == without_space(marks.opening) + _flat(streamed):
            continue  # The whole reply only repeats the tag with which the prompt ends.
        second = again.get(streamed.id, whole)
        found = difference(second.reply.message, streamed.reply.message, marks)
        is_repeatable = not difference(whole.reply.message, second.reply.message, marks)
        if found and is_repeatable and _is_no_fork(inputs, whole, streamed, was_repeated=second is not whole):
            what = "leaves markup unparsed in the content" if found[1] == "unparsed" else found[2]
            summary = f"In a stream, the engine {what}; the whole reply is right."
            made = about_parsing(inputs, streamed, found[0], summary, "stream")
            if made.evidence.parsing:
                made.evidence.parsing.wrote = raw_text(inputs, whole)
            made.exchanges.append(whole.id)
            yield made


def _flat(exchange: Exchange) -> str:
    reply = exchange.reply
    return without_space("".join([reply.reasoning or "", reply.text, *map(str, reply.calls or ())]))


def _is_no_fork(inputs: Observations, whole: Exchange, streamed: Exchange, *, was_repeated: bool) -> bool:
    """It is the same text, filed otherwise or with something missing; or the model leaves no doubt about any token."""
    ours, theirs = _flat(whole), _flat(streamed)
    if was_cut(whole) and ours.startswith(theirs) and 0 < len(ours) - len(theirs) <= _HELD_BACK:
        return False
    is_broken = any(call.values is None for call in streamed.reply.calls or ()) and not was_cut(streamed)
    is_unparsed = any(call.name in streamed.reply.text for call in whole.reply.calls or ())
    if is_broken or ours in theirs or (was_repeated and (is_unparsed or is_subsequence(theirs, ours))):
        return True
    scores = inputs.scores(whole) if inputs.scorer and inputs.scorer.scores_any_text else None
    leads = scores.top_logits[:-1, 0] - scores.top_logits[:-1, 1] if scores else None
    return leads is not None and bool((leads > inputs.calibration.decisive_margin).all())
