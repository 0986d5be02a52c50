"""Runs gencheck on one case, and measures it against a plain replay and the peers."""

import gc
import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

import gencheck
from benchmarks.causes.cases import LADDER_SETUP, Case
from benchmarks.scoreboard.peer_scores import by_replay
from benchmarks.scoreboard.results import Summary
from gencheck.model.card import ModelCard, read_card
from gencheck.records.base import Record
from gencheck.records.run import Run
from gencheck.reference import replay
from gencheck.reference.options import ReferenceOptions
from rig.ggufs import gguf_file

_BATCH = 16


class Measured(Record):
    run: Summary
    sensitivity: dict[str, float]
    own_seconds: float
    """All but the waiting for the engine."""
    replay_seconds: float
    reads: int
    """Passes over the layers, forward or back. Each would read a streamed model once."""
    peers: dict[str, dict[str, float]]


def measure(case: Case, run_file: Path) -> Measured:
    setup, reference = case.setup, replay.Reference
    with (
        setup.start() as url,
        patch.object(replay, "sweep", side_effect=replay.sweep) as forward,
        patch.object(reference, "_backward", autospec=True, side_effect=reference._backward) as backward,
    ):
        run = gencheck.run(url, setup.model, depth="quick", seed=case.seed, out=run_file, **setup.options())
    reads = backward.call_count + sum(bool(call.args[0]) for call in forward.call_args_list)
    del forward, backward
    gc.collect()
    card, peers = read_card(setup.model), {}
    if case.rung or case.name == LADDER_SETUP:
        greedy = [exchange for exchange in run.exchanges if exchange.greedy and exchange.answered]
        peers, _ = by_replay(card, greedy, ReferenceOptions(weights=str(gguf_file(setup.weights, model=setup.model))))
    return Measured(
        run=Summary.of(run),
        sensitivity=run.sensitivity,
        own_seconds=run.seconds["total"] - run.seconds["engine"],
        replay_seconds=_plain_replay(card, run),
        reads=reads,
        peers=peers,
    )


def _plain_replay(card: ModelCard, run: Run) -> float:
    """The seconds of transformers' forward pass over every prompt and reply, in padded batches of like lengths."""
    model = AutoModelForCausalLM.from_pretrained(card.name, dtype=torch.float32)
    texts = [
        card.prompt_ids(e.request) + (e.reply.token_ids or card.vocabulary.encode_continuation(e.reply.text))
        for e in run.exchanges
        if e.answered
    ]
    rows, started = [torch.tensor(ids) for ids in sorted(texts, key=len)], time.perf_counter()
    with torch.inference_mode():
        for start in range(0, len(rows), _BATCH):
            batch = torch.nn.utils.rnn.pad_sequence(rows[start : start + _BATCH], batch_first=True)
            model(batch, use_cache=False).logits.log_softmax(-1)
    return time.perf_counter() - started
