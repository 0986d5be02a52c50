"""The replay beside batched generation, a padded replay, and the weight multiplications alone."""

from collections.abc import Iterator
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed.jobs import chats, generate_batch
from benchmarks.speed.measuring import Figure, fastest
from gencheck.model.card import read_card
from gencheck.records.events import Listener
from gencheck.records.scores import ModelChange, Replay
from gencheck.reference.matmul import linear
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import load_reference
from rig.paths import SMOLLM


def replay() -> Iterator[Figure]:
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    pairs = generate_batch(model, chats(16), 64)
    generating = fastest(partial(generate_batch, model, chats(16), 64), 1)
    total, generated = sum(len(p) + len(o) for p, o in pairs), sum(len(output) for _, output in pairs)
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + o) for p, o in pairs], batch_first=True)
    reference = load_reference(read_card(SMOLLM), ReferenceOptions(device="cpu"), Listener())
    jobs = [(Replay(tuple(prompt), tuple(output)), ModelChange()) for prompt, output in pairs]
    weights = [layer.weight for layer in model.model.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {width: torch.randn(total, width) for width in {weight.shape[1] for weight in weights}}

    def multiply(product: object) -> None:
        for weight in weights:
            product(inputs[weight.shape[1]], weight)
        for rows in inputs[model.config.hidden_size][:generated].split(256):
            product(rows, model.lm_head.weight)

    with torch.inference_mode():
        plain = fastest(lambda: model(padded, use_cache=False).logits.log_softmax(-1), 2)
        limit, best_limit = (fastest(partial(multiply, product), 2) for product in (torch.nn.functional.linear, linear))
    ours = fastest(lambda: reference.score(jobs))
    yield Figure(f"Batched `generate`, 16 chats, {generated} new tokens of {total}", f"{generating:.1f} s")
    yield Figure("Plain padded replay", f"{plain:.1f} s")
    yield Figure("The weight multiplications alone: torch's default, and oneDNN", f"{limit:.2f} s, {best_limit:.2f} s")
    yield Figure("gencheck's replay", f"{ours:.2f} s")
    yield Figure("… against the multiplications: default, oneDNN", f"{ours / limit:.2f}×, {ours / best_limit:.2f}×")
    yield Figure("… faster than `generate`", f"{generating / ours:.1f}×")
