"""Prompts that can only be continued by looking back at their start, so that a lost context shows at once."""

from bisect import bisect_right
from collections.abc import Callable
from random import Random

from gencheck.checks import prompts
from gencheck.records.exchange import Exchange

_ANSWER = "answer"


class Recall:
    def __init__(self, random: Random, items: int = 12, *, unique: bool = False) -> None:
        self._random = random
        self.lines = prompts.numbered_list(random, items)
        # A unique number keeps the prompt cold on a server that an earlier run has used.
        number = (Random() if unique else random).randrange(1000, 10000)
        self.opening = f"Packing list {number}:\n" + "\n".join(self.lines) + "\n\n"
        self.question = f"\n\nHere is the same packing list again:\n{self.lines[0]}\n2."
        self._filler: list[str] = []

    def sentences(self, count: int) -> list[str]:
        """Always the same ones, so that a longer prompt extends a shorter."""
        while len(self._filler) < count:
            self._filler.append(prompts.filler(self._random))
        return self._filler[:count]

    def body(self, sentences: int) -> str:
        return self.opening + " ".join(self.sentences(sentences))

    def prompt(self, sentences: int) -> str:
        return self.body(sentences) + self.question

    @property
    def notes(self) -> dict[str, str]:
        return {_ANSWER: self.lines[1].partition(" ")[2]}

    def sentences_within(self, count_tokens: Callable[[str], int], tokens: int, ending: str | None = None) -> int:
        """The most with which the prompt, or the body with this ending, stays within so many tokens."""

        def size(sentences: int) -> int:
            return count_tokens(self.body(sentences) + (self.question if ending is None else ending))

        return max(0, bisect_right(range(tokens // 6), tokens, key=size) - 1)


def has_recalled(exchange: Exchange) -> bool:
    """For a prompt with the notes of a Recall."""
    return _ANSWER in exchange.notes and exchange.notes[_ANSWER] in exchange.reply.message.in_words.lower()
