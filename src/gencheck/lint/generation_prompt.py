"""The generation prompt has to open the turn as the template itself opens one of the assistant's."""

from collections.abc import Iterator

from gencheck.model.card import ModelCard
from gencheck.model.turns import ANSWER, QUESTION
from gencheck.records.finding import Evidence, Finding, PromptDifference
from gencheck.records.message import Message
from gencheck.records.texts import shared_length


def wrong_opening(card: ModelCard) -> Iterator[Finding]:
    if not (template := card.template):
        return
    prompt, bare = (template.render([QUESTION], generation_prompt=wanted) for wanted in (True, False))
    turn = template.render([QUESTION, Message(role="assistant", content=ANSWER)], generation_prompt=False)
    opening = turn.rpartition(ANSWER)[0]
    start = shared_length(bare, opening)
    expected, seen = ("".join(text[start:].split()) for text in (opening, prompt))
    # Either may go further, into the model's reasoning or a channel. So they have to agree only as far as both go.
    marks = card.chat_format.reasoning
    expected, seen = (text.partition("<think>")[0].partition("</think>")[0] for text in (expected, seen))
    if not expected or (seen and (expected.startswith(seen) or seen.startswith(expected) or marks)):
        return
    what = "opens the reply otherwise than it opens an assistant's turn" if seen else "has no generation prompt"
    yield Finding(
        id="chat-template",
        severity="warning" if seen else "error",
        blame="model",
        summary=f"The chat template {what}.",
        evidence=Evidence(prompts=PromptDifference(expected=opening, seen=prompt)),
        fix=f"Under add_generation_prompt, the template has to write {opening[start:]!r}.",
    )
