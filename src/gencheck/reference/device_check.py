"""The reference on a device against the same on the CPU, with a small random model that needs no download."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM

from gencheck.model.card import read_card
from gencheck.records.catalogue import CATALOGUE
from gencheck.records.events import Listener
from gencheck.records.scores import UNROUNDED, ModelChange, Replay, RopeChange
from gencheck.reference.ggml import dequantise
from gencheck.reference.loading import placed
from gencheck.reference.matmul import tf32
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.placement import Size
from gencheck.reference.replay import Reference

_SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
# Logits, as a root mean square. The first lies between float32's rounding and TF32's, as the tests show.
_FLOAT32_LIMIT, _BFLOAT16_LIMIT = 3e-4, 0.3
_REPLAYS = [Replay(tuple(range(300, 340)), tuple(range(400, 460))), Replay((300, 301, 500), tuple(range(510, 530)))]


class Difference(NamedTuple):
    what: str
    measured: float
    limit: float


def first_device(wanted: str | None) -> str:
    return placed(Size(0, 0, 0, 0, 0), ReferenceOptions(wanted), Neighbour())[0].device


def save_random_model(folder: Path) -> None:
    """Its vocabulary is learnt from gencheck's own messages, and it writes only whole words of them."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=2000, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    text = " ".join(f"{entry.fix} {entry.general_fix}" for entry in CATALOGUE.values())
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "chat_template": _TEMPLATE}))
    settings = {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": 0, "bos_token_id": None, "rope_theta": 1e5}
    words = sorted(
        {ids[0] for word in text.split() if word.isalpha() and len(ids := tokenizer.encode(f" {word}").ids) == 1}
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model("llama", initializer_range=0.12, **_SHAPE, **settings)
        )
        kept = model.lm_head.weight[words] * 4
        model.lm_head.weight.zero_()[words] = kept
    # In bfloat16, as published models are, so that loading it in that type rounds nothing.
    model.to(torch.bfloat16).save_pretrained(folder)


def _difference_in_blocks(device: str) -> float:
    differences = []
    for kind in (gguf.GGMLQuantizationType[name] for name in ("Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")):
        blocks = np.random.default_rng(0).integers(0, 256, (64, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        blocks[:, [1, 3, -1]] %= 16  # The high bytes of their scales.
        seen = dequantise(torch.from_numpy(blocks), kind, device).cpu().numpy()
        differences.append(np.abs(seen - gguf.dequantize(blocks, kind)).max())
    return float(np.max(differences))


def differences_from_the_cpu(folder: Path, device: str) -> Iterator[Difference]:
    def logits(place: str, dtype: str, change: ModelChange, streamed: bool = False) -> np.ndarray:
        reference = Reference(
            read_card(str(folder)), ReferenceOptions(place, dtype, streamed=streamed), Listener(), Neighbour()
        )
        return np.concatenate([scores.top_logits for scores in reference.score([(each, change) for each in _REPLAYS])])

    def difference(dtype: str, change: ModelChange = ModelChange(), *, streamed: bool = False) -> float:  # noqa: B008 - frozen
        return float(
            np.sqrt(np.mean((logits(device, dtype, change, streamed) - logits("cpu", "float32", change)) ** 2))
        )

    yield Difference("float32", difference("float32"), _FLOAT32_LIMIT)
    with tf32(on=True):
        despite_tf32 = difference("float32")
    yield Difference("float32, with TF32 turned on around it", despite_tf32, _FLOAT32_LIMIT)
    yield Difference(
        "float32, under another RoPE base",
        difference("float32", ModelChange((RopeChange("rope_theta", 500.0),))),
        _FLOAT32_LIMIT,
    )
    yield Difference("float32, streamed from disk", difference("float32", streamed=True), _FLOAT32_LIMIT)
    yield Difference("float32, dequantised there", _difference_in_blocks(device), _FLOAT32_LIMIT)
    yield Difference("bfloat16", difference("bfloat16"), _BFLOAT16_LIMIT)
    yield Difference(
        "bfloat16, computing in float32", difference("bfloat16", ModelChange(rounding=UNROUNDED)), _FLOAT32_LIMIT
    )
