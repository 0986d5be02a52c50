"""The rule of vLLM's model tests, written anew: at the first fork, each side's token is in the other's top five."""

from dataclasses import dataclass

from benchmarks.scoreboard.reference_replies import TOP, ReferenceReply
from gencheck.engines.base import Engine
from gencheck.model.card import ModelCard
from gencheck.records.exchange import Exchange, numbered
from gencheck.records.request import Request, Settings

_BANNED = -100.0


@dataclass
class TopFive:
    """What cannot be learnt of the engine's top five counts in the engine's favour."""

    engine: Engine
    card: ModelCard

    def holds(self, exchange: Exchange, reference: ReferenceReply) -> bool:
        ids = self._ids(exchange, reference)
        # As in vLLM, a reply that only goes on for longer has no fork.
        row = next((row for row, pair in enumerate(zip(ids, reference.ids, strict=False)) if pair[0] != pair[1]), None)
        if row is None:
            return True
        if ids[row] not in reference.top_ids[row]:
            return False
        if self.engine.info.can("logprobs"):
            return self._is_in_logprobs(exchange, ids[:row], reference.ids[row])
        if self.engine.info.can("prompt_ids", "logit_bias") and exchange.reply.prompt_ids:
            return self._surfaces(exchange.reply.prompt_ids + ids[:row], ids[row], reference.ids[row])
        return True

    def _ids(self, exchange: Exchange, reference: ReferenceReply) -> list[int]:
        reply, vocabulary = exchange.reply, self.card.vocabulary
        if reply.token_ids:
            return reply.token_ids
        # Servers strip the space at a reply's start, and text need not split as it was generated.
        expected = vocabulary.decode(reference.ids, keep_special=False)
        text = expected[: len(expected) - len(expected.lstrip())] + reply.text.lstrip()
        shared = max(n for n in range(len(reference.ids) + 1) if text.startswith(vocabulary.decode(reference.ids[:n])))
        rest = text[len(vocabulary.decode(reference.ids[:shared])) :]
        return [*reference.ids[:shared], *vocabulary.encode_continuation(rest)]

    def _is_in_logprobs(self, exchange: Exchange, shared: list[int], wanted: int) -> bool:
        again = exchange.request.but(max_tokens=len(shared) + 1, logprobs=True, top_logprobs=TOP)
        entries = (exchange.reply.logprobs or self.engine.generate(again).logprobs or [])[: len(shared) + 1]
        decode = self.card.vocabulary.decode
        before = "".join(entry.text for entry in entries[:-1]).strip()
        came_again = before in (decode(shared).strip(), "".join(map(numbered, shared)))
        if len(entries) != len(shared) + 1 or not came_again or not entries[-1].best or "\ufffd" in decode([wanted]):
            return True
        spellings = decode([wanted]), decode([wanted], keep_special=False), numbered(wanted)
        return any(text in spellings for text, _ in entries[-1].best[:TOP])

    def _surfaces(self, context: list[int], chosen: int, wanted: int) -> bool:
        """An engine with no logprobs shows its ranking as one favourite after another is banned."""
        banned = [chosen]
        while len(banned) < TOP:
            settings = Settings(temperature=0, max_tokens=1, logit_bias=dict.fromkeys(banned, _BANNED))
            ids = self.engine.generate(Request(prompt_ids=context, settings=settings)).token_ids
            if not ids or ids[0] == wanted:
                return True
            banned.append(ids[0])
        return False
