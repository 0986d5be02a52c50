"""The replies that the peers compare with: transformers' own greedy `generate`, in float32."""

import hashlib
import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.scoreboard.results import FOLDER
from gencheck.model.card import ModelCard
from gencheck.records.base import Record
from gencheck.records.files import save_record
from gencheck.records.request import Request

TOP = 5
_LONGEST_BATCHED = 160

Question = tuple[tuple[int, ...], int]
"""A prompt and its limit."""


class ReferenceReply(Record):
    ids: list[int]
    top_ids: list[list[int]]
    seconds: float


def reference_replies(card: ModelCard, requests: Sequence[Request]) -> list[ReferenceReply]:
    questions = [(tuple(card.prompt_ids(request)), request.settings.max_tokens or 1) for request in requests]
    new = [question for question in dict.fromkeys(questions) if not _file(card, question).exists()]
    short = [question for question in new if len(question[0]) <= _LONGEST_BATCHED]
    for batch in filter(None, [short, *([question] for question in new if question not in short)]):
        for question, reply in zip(batch, _generate(card, batch), strict=True):
            save_record(reply, _file(card, question))
    return [ReferenceReply.model_validate_json(_file(card, question).read_text()) for question in questions]


def _file(card: ModelCard, question: Question) -> Path:
    (folder := FOLDER / "reference").mkdir(parents=True, exist_ok=True)
    return folder / f"{hashlib.sha256(repr((card.name, question)).encode()).hexdigest()[:16]}.json"


@lru_cache(maxsize=1)
def _model(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _generate(card: ModelCard, batch: list[Question]) -> list[ReferenceReply]:
    model, ends, width = _model(card.name), list(card.end_tokens), max(len(prompt) for prompt, _ in batch)
    ids = torch.tensor([[ends[0]] * (width - len(prompt)) + list(prompt) for prompt, _ in batch])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in batch])
    started = time.perf_counter()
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
    seconds = (time.perf_counter() - started) / len(batch)
    tops = torch.stack([logits.topk(TOP).indices for logits in output.logits], dim=1).tolist()
    replies = []
    for row, top_ids, (_, limit) in zip(output.sequences[:, width:].tolist(), tops, batch, strict=True):
        length = next((place + 1 for place, token in enumerate(row[:limit]) if token in ends), limit)
        replies.append(ReferenceReply(ids=row[:length], top_ids=top_ids[:length], seconds=seconds))
    return replies
