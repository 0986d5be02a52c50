"""Work that is measured as a whole process, or that would bloat the measuring one."""

import json
import shutil
import sys
import time
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from gencheck.checks import prompts
from gencheck.model.card import read_card
from gencheck.records.events import Listener
from gencheck.records.message import Message
from gencheck.records.scores import ModelChange, Replay
from gencheck.reference.options import ReferenceOptions
from gencheck.scorers.local import load_reference
from rig.ggufs import gguf_file
from rig.paths import SMOLLM, model_folder

SHAPES = {
    "large": {"hidden_size": 2560, "intermediate_size": 8192, "num_hidden_layers": 23, "vocab_size": 49152},
    "wide": {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 150_000},
}


def chats(count: int) -> list[list[Message]]:
    found = {repr(chat): chat for seed in range(count) for chat in prompts.open_chats(Random(seed)).values()}
    return list(found.values())[:count]


@cache
def batch_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")


def generate_batch(model: Any, batch: list[list[Message]], tokens: int) -> list[tuple[list[int], list[int]]]:
    """Greedy replies from transformers, each with its prompt."""
    tokenizer = batch_tokenizer()
    plain = [[message.model_dump() for message in chat] for chat in batch]
    inputs = tokenizer.apply_chat_template(plain, add_generation_prompt=True, padding=True, return_tensors="pt")
    rows = model.generate(**inputs, do_sample=False, max_new_tokens=tokens)[:, inputs["input_ids"].shape[1] :].tolist()
    end = tokenizer.eos_token_id
    return [
        (ids[mask.bool()].tolist(), row[: row.index(end) + 1] if end in row else row)
        for ids, mask, row in zip(inputs["input_ids"], inputs["attention_mask"], rows, strict=True)
    ]


def generate(path: str) -> None:
    model, asked = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), chats(64)
    replies = [reply for start in range(0, 64, 16) for _, reply in generate_batch(model, asked[start : start + 16], 96)]
    decode = read_card(SMOLLM).vocabulary.decode
    records = (
        {"messages": [m.model_dump() for m in chat], "text": decode(reply, keep_special=False), "temperature": 0}
        | {"max_tokens": 96, "finish_reason": "stop" if reply[-1] == 2 else "length"}
        for chat, reply in zip(asked, replies, strict=True)
    )
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def make_random_model(shape: str, place: str) -> None:
    folder = Path(place)
    heads = {"num_attention_heads": SHAPES[shape]["hidden_size"] // 128, "num_key_value_heads": 2}
    config = AutoConfig.for_model("llama", **SHAPES[shape], **heads, max_position_embeddings=8192)
    config.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder(SMOLLM) / name, folder / name)
    with init_empty_weights():
        shapes = {name: tensor.shape for name, tensor in AutoModelForCausalLM.from_config(config).named_parameters()}
    files = {name: f"model-{index:05}.safetensors" for index, name in enumerate(shapes)}
    for name, size in shapes.items():
        values = torch.ones(size) if len(size) == 1 else torch.empty(size).uniform_(-0.035, 0.035)
        save_file({name: values}, folder / files[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def replay(model: str, replies: str, tokens: str, max_memory: str, out: str) -> None:
    """Random tokens, so that no prefix is shared."""
    reference = load_reference(read_card(model), ReferenceOptions(max_memory=int(max_memory) or None), Listener())
    if reference.placement.streamed != bool(int(max_memory)):
        raise SystemExit("This machine has too little free memory for the model to be held whole.")
    random = Random(0)
    sequences = [tuple(random.choices(range(100, 49_000), k=int(tokens) + 8)) for _ in range(int(replies))]
    started = time.perf_counter()
    scores = reference.score([(Replay(ids[:8], ids[8:]), ModelChange()) for ids in sequences])
    Path(out).write_text(json.dumps({"seconds": time.perf_counter() - started, "logits": scores[0].chosen.tolist()}))


if __name__ == "__main__":
    {job.__name__: job for job in (generate, gguf_file, make_random_model, replay)}[sys.argv[1]](*sys.argv[2:])
