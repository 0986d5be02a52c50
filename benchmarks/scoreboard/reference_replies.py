"""The replies that the peers compare with: transformers' own greedy `generate`."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from gencheck.model.card import ModelCard
from gencheck.records.request import Request
from rig.paths import SMOLVLM

TOP = 5
_LONGEST_BATCHED = 160

Question = tuple[tuple[int, ...], int]
"""A prompt and its limit."""


class ReferenceReply(NamedTuple):
    ids: list[int]
    top_ids: list[list[int]]


def reference_replies(card: ModelCard, requests: Sequence[Request]) -> tuple[list[ReferenceReply], float]:
    """With the seconds that it took to load the model and to generate them."""
    started = time.perf_counter()
    loader = AutoModelForImageTextToText if card.name == SMOLVLM else AutoModelForCausalLM
    model = loader.from_pretrained(card.name, dtype=torch.float32)
    questions = [(tuple(card.prompt_ids(request)), request.settings.max_tokens or 1) for request in requests]
    batches: dict[object, list[Question]] = defaultdict(list)
    for prompt, limit in dict.fromkeys(questions):
        batches[limit.bit_length() if len(prompt) <= _LONGEST_BATCHED else prompt].append((prompt, limit))
    replies: dict[Question, ReferenceReply] = {}
    for batch in batches.values():
        replies |= zip(batch, _generate(model, list(card.end_tokens), batch), strict=True)
    return [replies[question] for question in questions], time.perf_counter() - started


def _generate(model: Any, ends: list[int], batch: list[Question]) -> list[ReferenceReply]:
    width = max(len(prompt) for prompt, _ in batch)
    ids = torch.tensor([[ends[0]] * (width - len(prompt)) + list(prompt) for prompt, _ in batch])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in batch])
    output = model.generate(
        ids,
        attention_mask=mask,
        do_sample=False,
        max_new_tokens=max(limit for _, limit in batch),
        eos_token_id=ends,
        pad_token_id=ends[0],
        output_logits=True,
        return_dict_in_generate=True,
    )
    tops = torch.stack([logits.topk(TOP).indices for logits in output.logits], dim=1).tolist()
    replies = []
    for row, top_ids, (_, limit) in zip(output.sequences[:, width:].tolist(), tops, batch, strict=True):
        length = next((place + 1 for place, token in enumerate(row[:limit]) if token in ends), limit)
        replies.append(ReferenceReply(row[:length], top_ids[:length]))
    return replies
