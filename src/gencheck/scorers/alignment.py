"""Recovers the tokens behind a text.

An engine may have split the text otherwise than the tokenizer would, and may have stripped special tokens or leading
space. Wherever the reference's first choice could be such a case, that reading is replayed and kept if it fits better.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from gencheck.model.vocabulary import Vocabulary
from gencheck.records.scores import Replay, Scores

_ROUNDS = 6
_LOOKAHEAD = 8
_WORTH_A_REPLAY = 1.0
_LONGER_THAN_AN_INDENT = 24


@dataclass
class AlignedReply:
    """One reply's tokens, and what is still doubtful about them."""

    replay: Replay
    spare_tokens: int | None = None
    """How many more tokens the engine counted than the text has."""
    hidden: tuple[int, ...] = ()
    doubtful: set[int] = field(default_factory=set)
    restored_spaces: set[int] = field(default_factory=set)
    """Rows with a space that the text lacks. It is a guess, from what the model writes after the declared prompt."""
    known_until: int | None = None
    settled_until: int = 0
    is_split_known: bool = False
    """The engine's logprobs list the tokens, all but the special ones."""
    why_partial: str | None = None
    """The ledger's reason, if only its start can be replayed."""

    @property
    def may_hide(self) -> bool:
        return self.spare_tokens != 0

    def restrict(self, scores: Scores, *, after_another_prompt: bool = False) -> Scores:
        doubtful = self.doubtful | self.restored_spaces if after_another_prompt else self.doubtful
        known = np.arange(len(scores.tokens)) < (len(scores.tokens) if self.known_until is None else self.known_until)
        known[[row for row in doubtful if row < len(known)]] = False
        return replace(scores.only(known), hidden=self.hidden)


class Aligner:
    def __init__(
        self, vocabulary: Vocabulary, end_ids: Sequence[int], score: Callable[[list[Replay]], list[Scores]]
    ) -> None:
        self._vocabulary, self._score = vocabulary, score
        self._ends = set(end_ids)
        self._unseen = vocabulary.special | self._ends

    def settle(self, readings: list[AlignedReply]) -> None:
        for _ in range(_ROUNDS):
            current = self._score([reading.replay for reading in readings])
            offers = [(r, s, self._next_offer(r, s)) for r, s in zip(readings, current, strict=True)]
            pending = [(reading, scores, offer) for reading, scores, offer in offers if offer]
            if not pending:
                return
            others = self._score([replace(r.replay, output=offer[1]) for r, _, offer in pending])
            for (reading, scores, (row, _)), other in zip(pending, others, strict=True):
                self._decide(reading, row, scores, other)
            readings = [reading for reading, _, _ in pending]
        # Out of rounds: nothing after another possible split is held against the engine.
        for reading, scores in zip(readings, self._score([reading.replay for reading in readings]), strict=True):
            if offer := self._next_offer(reading, scores):
                reading.known_until = offer[0]

    def until_another_reading(self, reading: AlignedReply, scores: Scores) -> Scores:
        """For scores under a fault. With it, the model may write the same text in other tokens than were settled on."""
        piece, best = self._vocabulary.piece, scores.top_ids[:, 0].tolist()
        for row in np.flatnonzero((scores.margins > _WORTH_A_REPLAY) & scores.usable):
            rest, wanted = b"".join(map(piece, scores.tokens[row:-1][:_LOOKAHEAD])), piece(best[row])
            rest = rest.lstrip() if row in reading.restored_spaces else rest
            is_unseen = best[row] not in self._ends and (best[row] in self._unseen or not _is_text(wanted))
            if (is_unseen and reading.may_hide) or (not reading.is_split_known and rest.startswith(wanted)):
                return scores.only(np.arange(len(best)) < row)
        return scores

    def _next_offer(self, reading: AlignedReply, scores: Scores) -> tuple[int, tuple[int, ...]] | None:
        """The first row that may have been the reference's own choice after all, and the tokens if it was."""
        output, piece = reading.replay.output, self._vocabulary.piece
        for row in range(reading.settled_until, len(output) if reading.known_until is None else reading.known_until):
            best = int(scores.top_ids[row, 0])
            if output[row] in self._ends:
                break
            if best == output[row]:
                continue
            if best in self._unseen:
                if reading.may_hide and (reading.spare_tokens or self._cost(scores, row) > 2 * _WORTH_A_REPLAY):
                    return row, (*output[:row], best, *output[row:])
                continue
            if reading.is_split_known:
                continue
            rest, wanted = b"".join(map(piece, output[row:])), piece(best)
            if not b"".join(map(piece, output[:row])).strip() and not rest.startswith(wanted):
                wanted = wanted.lstrip()  # Servers strip the space at a reply's start.
            if rest.startswith(wanted) and _is_text(rest[len(wanted) :]):
                if scores.margins[row : row + 3].sum() > _WORTH_A_REPLAY or wanted != piece(best):
                    copies = _copies_in_a_loop(wanted, rest)
                    after = self._vocabulary.encode_continuation(rest[copies * len(wanted) :].decode())
                    return row, (*output[:row], *[best] * copies, *after)
                reading.doubtful.add(row)
            elif row == 0 and piece(best)[:1] == b" " and rest[:1].strip() and _is_text(rest):
                return row, tuple(self._vocabulary.encode_continuation(" " + rest.decode()))
            elif rest.startswith(wanted) or wanted.startswith(rest):
                reading.doubtful.add(row)
            elif not _is_text(wanted) and scores.margins[row] > _WORTH_A_REPLAY and _is_text(piece(output[row])):
                reading.known_until = row  # Some engines drop bytes that make no character.
                break
        return None

    def _decide(self, reading: AlignedReply, row: int, current: Scores, other: Scores) -> None:
        inserted = int(other.tokens[row])
        before, after = self._cost(current, row), self._cost(other, row, forgive_unseen=True)
        if inserted in self._unseen:
            better = after < 5 and after < (before + 0.5 if reading.spare_tokens else before / 2)
        else:
            better = after < before
        reading.settled_until = row + 1
        if better:
            reading.replay = replace(reading.replay, output=tuple(other.output))
            shift = other.count - current.count
            reading.doubtful = {r + shift if r >= row else r for r in reading.doubtful}
            if reading.known_until is not None:
                reading.known_until += shift
            if inserted in self._unseen:
                reading.hidden += (row,)
                reading.spare_tokens = reading.spare_tokens and reading.spare_tokens - 1
            elif self._vocabulary.decode(other.output) != self._vocabulary.decode(current.output):
                reading.restored_spaces.add(row)
            if inserted in self._ends:
                reading.known_until = row + 1

    def _cost(self, scores: Scores, row: int, *, forgive_unseen: bool = False) -> float:
        """How badly the next tokens fit, against the best token that a text could show."""
        rows = slice(row, min(row + _LOOKAHEAD, scores.count))
        unseen = np.isin(scores.top_ids[rows], list(self._unseen))
        margins = np.maximum(np.where(unseen, -np.inf, scores.top_logits[rows]).max(axis=1) - scores.chosen[rows], 0)
        return float(margins[~unseen[:, 0]].sum() if forgive_unseen else margins.sum())


def _copies_in_a_loop(piece: bytes, text: bytes) -> int:
    """The tokenizer merges a run of one token, such as a line end, into longer ones. 1 if there is no such run."""
    run = re.match(b"(?:%b){%d,}" % (re.escape(piece), _LONGER_THAN_AN_INDENT), text)
    return run.end() // len(piece) if run and piece and _is_text(piece) else 1


def _is_text(content: bytes) -> bool:
    return content.decode("utf-8", "ignore").encode() == content
