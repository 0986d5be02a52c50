"""Makes a path of an engine's greedy reply. Its tokens are known only by their text."""

import re

from gencheck.model.card import ModelCard
from gencheck.records.baseline import LOGIT_UNIT, NO_RIVAL, STORED_TOP, RecordedPath
from gencheck.records.exchange import Exchange, Reply

Row = list[tuple[str, float]]

END = ""
# With no logprobs every rival is taken to be this far behind, so that only the rate of forks counts.
_ASSUMED_LEAD = 0.7
_FAR_BEHIND = 8.0


def path_of(exchange: Exchange, card: ModelCard | None, ids: dict[str, int]) -> RecordedPath | None:
    """`ids` numbers the texts of tokens, and gains those that are new."""
    messages, ends = exchange.request.messages, {END, *(card.end_tokens.values() if card else [])}
    prompt = exchange.request.prompt or (card.as_raw_prompt(messages) if card and messages else None)
    rows = _rows(exchange.reply, ends, has_ended(exchange, card))
    return _path(exchange, prompt, rows, ids) if rows else None


def lists_its_reasoning(reply: Reply) -> bool:
    """In its logprobs. If not, they follow from tokens that cannot be seen."""
    return bool(reply.reasoning) and str(reply.reasoning).strip() in "".join(e.text for e in reply.logprobs or ())


def has_ended(exchange: Exchange, card: ModelCard | None) -> bool | None:
    """Whether the model ended the reply, as far as its length shows too. None if nothing tells."""
    reply, limit = exchange.reply, exchange.token_limit or 0
    counted = reply.completion_tokens or len(reply.token_ids or ()) or (card and card.count_tokens(reply.text))
    # A token has at least one byte, and at most about one word.
    fewest, most = (
        (counted, counted) if counted else (len(reply.text.split()), len(reply.text.encode("utf-8", "replace")))
    )
    if reply.finish_reason == "length" or fewest >= (limit if counted else 0.6 * limit):
        return False
    return True if reply.finish_reason == "stop" or most < 0.8 * limit else None


def _rows(reply: Reply, ends: set[str], has_ended: bool | None) -> list[Row]:
    """For each token, the best texts with their logprobs. The path ends where the text is no longer plain."""
    entries, last_row = reply.logprobs or [], [[(END, 0.0), (NO_RIVAL, -_ASSUMED_LEAD)]] * bool(has_ended)
    if not (entries and all(len(entry.best) > 1 for entry in entries)):
        words = re.findall(r" ?[A-Za-z]+| ?[^\sA-Za-z]|\s", reply.text)[: None if has_ended else -1]
        return [[(word, 0.0), (NO_RIVAL, -_ASSUMED_LEAD)] for word in words] + last_row
    if reply.reasoning is not None and not lists_its_reasoning(reply):
        return []
    if reply.finish_reason == "stop" and entries[-1].text.strip() not in reply.text:
        ends = ends | {entries[-1].text}
    rows, written = list[Row](), ""
    for entry in entries:
        rivals = [(piece, value) for piece, value in entry.best if piece != entry.text]
        row = [(END if text in ends else text, value) for text, value in [(entry.text, entry.logprob or 0), *rivals]]
        written += row[0][0]
        is_in_the_text = reply.reasoning or reply.text.lstrip().startswith(written.strip())
        is_hidden = row[0][0] == END and (entry is not entries[-1] or reply.finish_reason == "length")
        # A penalty, or a piece of a character, would make the path differ from the logprobs.
        if is_hidden or not (written.isascii() and is_in_the_text) or (rivals and rivals[0][1] > row[0][1]):
            return rows
        rows.append(row)
    if rows[-1][0][0] == END:
        return rows if written.strip() == reply.text.strip() else rows[:-1]
    return rows + last_row


def _path(exchange: Exchange, prompt: str | None, rows: list[Row], ids: dict[str, int]) -> RecordedPath:
    rows = [(row + [(NO_RIVAL, row[-1][1])] * STORED_TOP)[:STORED_TOP] for row in rows]
    ends = [next((value for piece, value in row if piece == END), row[-1][1] - _FAR_BEHIND) for row in rows]
    pieces = [row[0][0] for row in rows]
    return RecordedPath(
        name=exchange.probe,
        messages=exchange.request.messages,
        prompt=prompt,
        top_ids=[[ids.setdefault(piece, len(ids)) for piece, _ in row] for row in rows],
        top_logits=[[round(value / LOGIT_UNIT) for _, value in row] for row in rows],
        log_total=[0] * len(rows),
        end_logit=[round(value / LOGIT_UNIT) for value in ends],
        # Between a word and a space, any tokenizer splits the text as it was generated.
        resumable=[0, *(row for row in range(1, len(rows)) if pieces[row][:1] == " " and pieces[row - 1][-1:].strip())],
    )
