"""Runs gencheck on one case, and measures it against a plain replay and the peers."""

import time
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

import gencheck
from benchmarks.causes.cases import LADDER_SETUP, Case
from benchmarks.kept import Outcome, source_commit
from benchmarks.scoreboard.peer_scores import by_replay
from benchmarks.scoreboard.results import Summary
from benchmarks.speed.measuring import fastest
from gencheck.model.card import ModelCard, read_card
from gencheck.records.base import Record
from gencheck.records.events import Listener
from gencheck.records.run import Run
from gencheck.records.scores import ModelChange, Replay
from gencheck.reference import replay
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import load_reference
from rig.ggufs import gguf_file

_BATCH, _SHARE_OF_A_CORE = 16, 0.9


class Rates(Record):
    """Seconds a token, to replay a run."""

    plain: float
    own: float


class Measured(Outcome):
    run: Summary
    sensitivity: dict[str, float]
    own_seconds: float | None = None
    """All but the waiting for the engine. None if other work shared the core."""
    tokens: int
    """Of all prompts and replies."""
    reads: int
    """Passes over the layers, forward or back. Each would read a streamed model once."""
    rates: Rates
    """Timed right after the run, since the speed of a virtual machine varies."""
    peers: dict[str, dict[str, float]]
    peer_seconds: float = 0
    """The engine's for the greedy replies, and those of loading the weights and replaying them."""


def measure(case: Case, run_file: Path) -> Measured:
    setup, reference = case.setup, replay.Reference
    with (
        setup.start() as url,
        patch.object(replay, "sweep", side_effect=replay.sweep) as forward,
        patch.object(reference, "_backward", autospec=True, side_effect=reference._backward) as backward,
    ):
        started = time.process_time()
        run = gencheck.run(url, setup.model, depth="quick", seed=case.seed, out=run_file, **setup.options())
        own, busy = run.seconds["total"] - run.seconds["engine"], time.process_time() - started
    card, peers, peer_seconds = read_card(setup.model), {}, 0.0
    if case.rung or case.name == LADDER_SETUP:
        greedy = [exchange for exchange in run.exchanges if exchange.greedy and exchange.answered]
        weights = ReferenceOptions(weights=str(gguf_file(setup.weights, model=setup.model)))
        started = time.perf_counter()
        peers, _ = by_replay(load_reference(card, weights, Listener()), greedy)
        peer_seconds = time.perf_counter() - started + sum(exchange.reply.seconds or 0 for exchange in greedy)
    return Measured(
        key=case.key,
        commit=source_commit(),
        rates=_rates_of(run),
        run=Summary.of(run),
        sensitivity=run.sensitivity,
        own_seconds=own if busy > _SHARE_OF_A_CORE * own else None,
        tokens=sum(len(each.prompt + each.output) for each in _replays(card, run)),
        reads=backward.call_count + sum(bool(call.args[0]) for call in forward.call_args_list),
        peers=peers,
        peer_seconds=round(peer_seconds, 1),
    )


def _replays(card: ModelCard, run: Run) -> list[Replay]:
    encode, answered = card.vocabulary.encode_continuation, (e for e in run.exchanges if e.answered)
    return [
        Replay(tuple(card.prompt_ids(e.request)), tuple(e.reply.token_ids or encode(e.reply.text))) for e in answered
    ]


def _rates_of(run: Run) -> Rates:
    """The plain replay is transformers' forward pass in float32, on padded batches of like lengths."""
    replays = _replays(card := read_card(str(run.model)), run)
    rows = sorted((torch.tensor(each.prompt + each.output) for each in replays), key=len)
    model = AutoModelForCausalLM.from_pretrained(card.name, dtype=torch.float32)
    reference = load_reference(card, ReferenceOptions(device="cpu"), Listener())

    def plainly() -> None:
        for start in range(0, len(rows), _BATCH):
            batch = torch.nn.utils.rnn.pad_sequence(rows[start : start + _BATCH], batch_first=True)
            model(batch, use_cache=False).logits.log_softmax(-1)

    with torch.inference_mode():
        plain = fastest(plainly, 1)
    own, tokens = fastest(lambda: reference.score([(each, ModelChange()) for each in replays]), 1), sum(map(len, rows))
    return Rates(plain=plain / tokens, own=own / tokens)
