"""Scores from a baseline. A reply is scored along the recorded path, up to and including its first fork."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gencheck.records.baseline import LOGIT_UNIT, Baseline, RecordedPath
from gencheck.records.chat_format import ChatFormat, ReasoningFormat
from gencheck.records.exchange import FIX, OWN_CASE, Exchange, Reply
from gencheck.records.request import Request
from gencheck.records.scores import NO_TOKEN, ModelChange, Scores
from gencheck.scorers.base import Scorer
from gencheck.scorers.engine_paths import lists_its_reasoning
from gencheck.scorers.hypothesis import Hypothesis
from gencheck.stats.mismatch import mismatch_of

_REASONING = ("<think>", "<|channel|>")
_MARKER = re.compile(rb"<\|\w+\|>|</?think>")
_ANY_END = re.compile(rb"<[^\s<>]{2,40}>")
_LINE_ENDS = (b"\n", b"\r\n", b"\n\n")

_Followed = tuple[list[int], int, tuple[int, ...]]
"""A reply's tokens, how many of them are known for sure, and the rows of those that its text did not show."""


class BaselineScorer(Scorer):
    scores_any_text = False

    def __init__(self, baseline: Baseline, description: str) -> None:
        self.baseline, self.description = baseline, description
        self.end_tokens, self.pad_id = baseline.end_tokens, baseline.pad_id
        self.is_chat_model, self.has_experts = baseline.is_chat_model, baseline.has_experts
        self.has_logits, self.earlier = baseline.has_real_ids, baseline.setup
        self._pieces = {token: text.encode("latin-1", "replace") for token, text in baseline.pieces.items()}
        self._ids = {piece: token for token, piece in self._pieces.items()}
        self.paths = [*baseline.paths, *baseline.further_paths]
        self._by_prompt = {path.prompt: place for place, path in reversed(list(enumerate(self.paths)))}
        self._scored: dict[object, Scores | None] = {}

    @property
    def chat_format(self) -> ChatFormat | None:
        return self.baseline.chat.format if self.baseline.chat else None

    def notes_for(self, request: Request) -> dict[str, Any]:
        """They tie its reply to the path that starts from its prompt."""
        if not request.messages:
            place = self._by_prompt.get(request.prompt) if request.prompt else None
            return {} if place is None else {"path": place, "row": 0}
        for probe in self.baseline.own_probes:
            if (probe.request.messages, probe.request.template_arguments) == (
                request.messages,
                request.template_arguments,
            ):
                return probe.notes
        places = (
            place for place, path in enumerate(self.paths) if request.is_plain and path.messages == request.messages
        )
        return {} if (place := next(places, None)) is None else {"path": place, "row": 0}

    def prompt_up_to(self, exchange: Exchange, scores: Scores, row: int) -> str | None:
        path, row = self._path(exchange), exchange.first_row + row
        return path.prompt + self.text(path.ids[:row]) if path.prompt and row in path.resumable else None

    def piece(self, token: int) -> bytes:
        return self._pieces.get(token, "…".encode())

    def id_printed_as(self, text: str) -> int | None:
        """Text that the baseline lacks is some token outside its rows."""
        piece, is_whole = text.encode("utf-8", "replace"), text and "\ufffd" not in text
        return self._ids.get(piece, -2 - zlib.crc32(piece)) if is_whole else None

    def can(self, hypothesis: Hypothesis) -> bool:
        return hypothesis.model_change == ModelChange() and not hypothesis.edits and not hypothesis.slot

    def expected_noise(self, precision: str, exchanges: Sequence[Exchange]) -> float:
        return self.baseline.noise[precision]

    def own_noise(self, exchanges: Sequence[Exchange]) -> float:
        return self.baseline.own_noise

    def repeat_noise(self, exchange: Exchange) -> float | None:
        return self._path(exchange).repeat_noise

    def noise_by_path(self, exchanges: Sequence[Exchange]) -> dict[int, float]:
        """Of the replies that have logprobs, and start where their path does."""
        scored = ((self._place(e), self._scores(e)) for e in exchanges if e.greedy and not e.is_resumed)
        noises = {place: mismatch_of([self.noise_rows(s)]).noise for place, s in scored if s and place is not None}
        return {place: round(noise, 4) for place, noise in noises.items() if noise}

    def why_not_scored(self, exchange: Exchange) -> str | None:
        if exchange.reply.tool_calls:  # The user's own is judged as a call, and its tokens by resuming its path.
            return None if exchange.check == OWN_CASE and exchange.reply.calls else "tool-call"
        if self._place(exchange) is None:
            return "no-prompt"
        return "reasoning-withheld" if self._is_withheld(exchange) else None

    def logits(self, exchanges: Sequence[Exchange], hypotheses: Sequence[Hypothesis]) -> list[list[Scores | None]]:
        return [[self._under(exchange, hypothesis.recorded) for exchange in exchanges] for hypothesis in hypotheses]

    def rows_reached(self, exchange: Exchange) -> set[int]:
        """The rows of its path that a reply settles, its end token included."""
        if not (scores := self._scores(exchange)):
            return set()
        known, is_on_path = int(scores.usable.sum()), (scores.tokens[:-1] == scores.top_ids[:-1, 0]).all()
        ends = known == scores.count and is_on_path and scores.top_ids[-1, 0] in self.end_tokens
        count = known + bool(ends and exchange.reply.finish_reason == "stop")
        return set(self._rows(self._path(exchange), exchange, max(1, count)).tolist())

    def _path(self, exchange: Exchange) -> RecordedPath:
        place = self._place(exchange)
        assert place is not None
        return self.paths[place]

    def _place(self, exchange: Exchange) -> int | None:
        return exchange.notes.get("path")

    def _scores(self, exchange: Exchange) -> Scores | None:
        key = exchange.content, self._place(exchange), exchange.first_row
        if key not in self._scored:
            scores = self._follow(exchange)
            self._scored[key] = scores and self._with_logprobs(scores, exchange)
        return self._scored[key]

    def _under(self, exchange: Exchange, cause: str | None) -> Scores | None:
        scores = self._scores(exchange)
        # Each row counts once. A request that is sent again to try a fix stands alone.
        if scores and exchange.check != FIX and (repeated := exchange.notes.get("repeated_rows")):
            scores = scores.only(~np.isin(self._rows(self._path(exchange), exchange, len(scores.tokens)), repeated))
        if not scores or not cause:
            return scores
        if cause not in (path := self._path(exchange)).shifts:
            return None
        shifts = np.array(path.shifts[cause])[self._rows(path, exchange, len(scores.tokens))] * LOGIT_UNIT
        # Only the first few tokens were recorded under the cause, so the choice among them is all that counts.
        unknown = ((0, 0), (0, scores.top_logits.shape[1] - shifts.shape[1]))
        logits = scores.top_logits + np.pad(shifts, unknown, constant_values=-20)
        is_chosen = (scores.top_ids == scores.tokens[:, None])[:, : shifts.shape[1]]
        chosen = (logits[:, : shifts.shape[1]] * is_chosen).sum(axis=1)
        if scores.logprobs is not None and scores.logprob_ids is not None:
            is_shifted = (scores.logprob_ids[:, :, None] == scores.top_ids[:, None, : shifts.shape[1]]).any(axis=2)
            scores = replace(scores, logprobs=np.where(is_shifted, scores.logprobs, np.nan))
        scores = replace(scores, known_rivals=shifts.shape[1])
        return scores.with_logits(logits, np.where(is_chosen.any(axis=1), chosen, scores.chosen)).only(
            is_chosen.any(axis=1)
        )

    def _rows(self, path: RecordedPath, exchange: Exchange, count: int) -> np.ndarray:
        return np.minimum(exchange.first_row + np.arange(count), len(path.top_ids) - 1)

    def _follow(self, exchange: Exchange) -> Scores | None:
        reply = exchange.reply
        if not exchange.answered or reply.tool_calls or self._place(exchange) is None or self._is_withheld(exchange):
            return None
        path, start = self._path(exchange), exchange.first_row
        ids = reply.token_ids if self.baseline.has_real_ids else self._listed(reply)
        output, known, hidden = self._from_ids(path, start, ids) if ids else self._from_text(path, start, exchange)
        rows, tokens = self._rows(path, exchange, len(output) + 1), np.array([*output, NO_TOKEN])
        top_ids, logits = np.array(path.top_ids)[rows], np.array(path.top_logits, dtype=np.float32)[rows] * LOGIT_UNIT
        end_logit = np.array(path.end_logit, dtype=np.float32)[rows] * LOGIT_UNIT
        # Past a fork nothing is known, so the end token is put on a par with the best.
        on_path = np.cumprod([True, *(tokens[:-1] == top_ids[:-1, 0])]).astype(bool)
        usable = np.arange(len(tokens)) < known
        scores = Scores(
            prompt=(*(path.prompt_ids or [0]), *path.ids[:start]),
            tokens=np.full_like(tokens, NO_TOKEN),
            chosen=logits[:, 0],
            top_ids=top_ids,
            top_logits=logits,
            log_total=np.array(path.log_total, dtype=np.float32)[rows] * LOGIT_UNIT,
            end_logit=np.where(on_path, end_logit, logits[:, 0] - 1e-3),
            usable=usable,
            hidden=hidden,
            known_rows=min(int(on_path.sum()), len(path.top_ids) - start),
        )
        return replace(scores.choosing(tokens), usable=usable)

    def _listed(self, reply: Reply) -> list[int]:
        """The tokens of a reply with reasoning. Its logprobs show the markers that its parsed text lacks."""
        entries = reply.logprobs if not self.baseline.has_real_ids and lists_its_reasoning(reply) else None
        return [self.id_printed_as(entry.text) or NO_TOKEN - 1 for entry in entries or ()]

    def _is_withheld(self, exchange: Exchange) -> bool:
        return not self._listed(exchange.reply) and self._written(exchange) is None

    def _written(self, exchange: Exchange) -> str | None:
        """With any reasoning put back between the path's own markers. None if the engine withholds it."""
        path, reply = self._path(exchange), exchange.reply
        if reply.reasoning is None:
            start = self.text(path.ids[:4])
            reasons = (path.prompt or "").rstrip().endswith(_REASONING) or start.lstrip().startswith(_REASONING)
            is_withheld = exchange.request.messages and reasons and not reply.text.lstrip().startswith(start.strip())
            return None if is_withheld else reply.text
        marks = (self.chat_format and self.chat_format.reasoning) or ReasoningFormat()
        recorded = self.text(path.ids[exchange.first_row :])
        expected = "" if marks.is_open_after(path.prompt or "") else re.escape(marks.opening.strip())
        if not reply.reasoning or not (opening := re.match(rf"\s*{expected}\s*", recorded)):
            return None
        closing = re.search(rf"\s*{re.escape(marks.closing.strip())}\s*", recorded)
        answer = (closing[0] if closing else marks.closing) + reply.text.lstrip()
        return opening[0] + reply.reasoning.strip() + (answer if reply.text else "")

    def _from_ids(self, path: RecordedPath, start: int, ids: list[int]) -> _Followed:
        shared = next(
            (i for i, (token, row) in enumerate(zip(ids, path.top_ids[start:], strict=False)) if token != row[0]), None
        )
        return ids, min(len(ids), len(path.top_ids) - start) if shared is None else shared + 1, ()

    def _from_text(self, path: RecordedPath, start: int, exchange: Exchange) -> _Followed:
        rest, output, is_opening = (self._written(exchange) or "").encode("utf-8", "replace"), list[int](), True
        for row in path.top_ids[start:]:
            own, is_end = self.piece(row[0]), row[0] in self.end_tokens
            if is_opening and not rest.startswith(own) and rest[:1].strip():
                spaced = own[: len(own) - len(own.lstrip())] + rest  # Servers strip the space at a reply's start.
                rest = max(spaced, rest, key=lambda text: any(map(bytes.strip, self._fitting(row, text).values())))
            is_opening = is_opening and not own.strip()
            if not rest:
                break
            if rest in _LINE_ENDS and rest != own:  # A script may print one after its reply.
                has_ended = is_end and exchange.reply.finish_reason != "length"
                return [*output, *self._named(b"" if has_ended else rest)], len(output), ()
            if not is_end and _MARKER.fullmatch(own) and not rest.startswith(own[:2]):
                rest = own + rest  # Special tokens are left out of a text.
            if is_end and not own and (shown := _ANY_END.match(rest)):  # A trusted engine did not name its end token.
                return [*output, row[0], *self._named(rest.replace(shown[0], b""))], len(output) + 1, ()
            if is_end and not (own and rest.startswith(own)):
                after = path.after_end.strip().encode()
                if len(after) > 2 and rest.strip()[: len(after)] == after[: len(rest.strip())]:
                    return [*output, row[0], *self._named(rest)], len(output) + 1, (len(output),)
            # The longest stored token that the text starts with, unless the path itself goes on to fit.
            fitting = list(self._fitting(row, rest))
            onward = b"".join(map(self.piece, path.ids[start + len(output) :][:2]))
            token = (
                row[0]
                if row[0] in fitting and rest.startswith(onward)
                else max(fitting, key=lambda t: len(self.piece(t)), default=None)
            )
            if token is None:
                is_cut = own.startswith(rest) or rest.startswith("\ufffd".encode())
                return [*output, *self._named(rest[:8]), *self._named(rest[8:])], len(output) + (not is_cut), ()
            output.append(token)
            rest = rest[len(self.piece(token)) :]
            if token != row[0] or is_end:
                # A shorter token that fits as well is the path's own, as far as a text can show.
                is_ambiguous = token != row[0] and row[0] in fitting
                return [*output, *self._named(rest)], len(output) - is_ambiguous, ()
        return [*output, *self._named(rest)], len(output), ()

    def _fitting(self, row: list[int], text: bytes) -> dict[int, bytes]:
        return {token: piece for token in row if (piece := self.piece(token)) and text.startswith(piece)}

    def _named(self, text: bytes) -> list[int]:
        """Ids for text off the path: padding as it is, and anything else as one new token."""
        if not text:
            return []
        for filler in (*self.end_tokens, *([] if self.pad_id is None else [self.pad_id])):
            if (piece := self._pieces.get(filler)) and not text.replace(piece, b""):
                return [filler] * text.count(piece)
        token = -2 - len(self._pieces)
        self._pieces[token] = text
        return [token]
