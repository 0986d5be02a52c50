"""The replies that the peers compare with: the reference's own greedy ones."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gencheck.records.request import Request
from gencheck.reference.decoder import Decoder
from gencheck.reference.replay import Reference

TOP = 5
_LONGEST_BATCHED = 160

Question = tuple[tuple[int, ...], int]
"""A prompt and its limit."""


class ReferenceReply(NamedTuple):
    ids: list[int]
    top_ids: list[list[int]]


def reference_replies(reference: Reference, requests: Sequence[Request]) -> tuple[list[ReferenceReply], float]:
    """With the seconds that it took to generate them."""
    started = time.perf_counter()
    questions = [(tuple(reference.card.prompt_ids(request)), request.settings.max_tokens or 1) for request in requests]
    batches: dict[object, list[Question]] = defaultdict(list)
    for prompt, limit in dict.fromkeys(questions):
        may_be_padded = reference.can_pack and len(prompt) <= _LONGEST_BATCHED
        batches[limit.bit_length(), may_be_padded or len(prompt)].append((prompt, limit))
    replies: dict[Question, ReferenceReply] = {}
    for batch in batches.values():
        replies |= zip(batch, _generate(reference, batch), strict=True)
    return [replies[question] for question in questions], time.perf_counter() - started


def _generate(reference: Reference, batch: list[Question]) -> list[ReferenceReply]:
    decoder, replies = Decoder(reference), [ReferenceReply([], []) for _ in batch]
    rows: Sequence[Sequence[int]] = [prompt for prompt, _ in batch]
    unfinished = set(range(len(batch)))
    while unfinished:
        logits = decoder.next_logits(rows)
        tops = np.argpartition(-logits, range(TOP), axis=1)[:, :TOP].tolist()
        for place in list(unfinished):
            replies[place].ids.append(tops[place][0])
            replies[place].top_ids.append(tops[place])
            if tops[place][0] in reference.card.end_tokens or len(replies[place].ids) == batch[place][1]:
                unfinished.remove(place)
        rows = [top[:1] for top in tops]
    return replies
