"""Rollouts: the forms in which trainers save them, their figures, and their faults."""

import json
from pathlib import Path

import httpx2
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import gencheck
from gencheck.model.card import read_card
from gencheck.readers.fields import read_record
from gencheck.records.exchange import Exchange
from gencheck.records.message import Message
from gencheck.records.request import Request
from rig.ggufs import gguf_file
from rig.paths import SMOLLM
from rig.python_servers import vllm_server
from rig.servers import llama_server
from tests.tiny import make_model, problems

EPISODE = [([1, 2], [3, 4], [-0.1, -0.2]), ([1, 2, 3, 4, 5], [6], [-0.3])]
MASKED = {"mask": [1, 1, 0, 1], "ids": [3, 4, 5, 6], "logprobs": [-0.1, -0.2, 0.0, -0.3]}
ITEMS = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]}
    | {"prompt_token_ids": prompt, "generation_token_ids": ids, "generation_log_probs": logprobs}
    for prompt, ids, logprobs in EPISODE
]
DUMPS = {
    "verl": {
        "prompt_ids": [1, 2],
        "response_ids": [3, 4, 5, 6],
        "response_mask": [1, 1, 0, 1],
        "response_logprobs": MASKED["logprobs"],
    },
    "verl, padded": {
        "prompts": [[0, 1, 2]],
        "responses": [[3, 4, 5, 6, 0]],
        "attention_mask": [[0, 1, 1, 1, 1, 1, 1, 0]],
        "response_mask": [[1, 1, 0, 1, 0]],
        "rollout_log_probs": [[-0.1, -0.2, 0, -0.3, -1]],
    },
    "TRL": {
        "prompt_ids": [[1, 2]],
        "completion_ids": [MASKED["ids"]],
        "env_mask": [MASKED["mask"]],
        "logprobs": [MASKED["logprobs"]],
    },
    "slime": {
        "prompt": "Hello",
        "response": "Hi.",
        "tokens": [1, 2, 3, 4, 5, 6],
        "response_length": 4,
        "loss_mask": MASKED["mask"],
        "rollout_log_probs": MASKED["logprobs"],
    },
    "NeMo Gym": {
        "responses_create_params": {"input": [{"role": "user", "content": "Hello"}]},
        "response": {"output": [ITEMS[0], {"type": "function_call_output", "call_id": "c", "output": "5"}, ITEMS[1]]},
    },
}


@pytest.mark.parametrize("name", DUMPS)
def test_each_turn_of_the_model_is_a_reply(name):
    items = read_record(DUMPS[name], 1)
    assert all(isinstance(item, Exchange) for item in items), items
    assert [(e.request.prompt_ids, e.reply.token_ids, [t.logprob for t in e.reply.logprobs]) for e in items] == EPISODE


@pytest.mark.parametrize("logprobs", [True, 5, [{"3": {"logprob": -0.1}}], [-0.1]])
def test_a_reply_keeps_its_text_beside_any_logprobs(logprobs):
    (item,) = read_record({"prompt": "Hi", "prompt_ids": [1], "token_ids": [3], "text": "Ho", "logprobs": logprobs}, 1)
    assert (item.request.prompt, item.reply.text, bool(item.reply.logprobs)) == ("Hi", "Ho", logprobs == [-0.1])


def test_logprobs_of_another_length_are_not_judged():
    (item,) = read_record({"prompt_ids": [1], "response_ids": [3, 4], "logprobs": [-0.1]}, 1)
    assert item.problem == "it has 1 logprobs for 2 tokens"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Path(make_model(tmp_path_factory.mktemp("model"), initializer_range=0.15))


def sampled(model, temperature, *, are_raw=False, top_k=None, dtype=torch.bfloat16):
    """Also gives the logprobs that a trainer in float32 would compute."""
    torch.manual_seed(0)
    engine, trainer = (AutoModelForCausalLM.from_pretrained(model, dtype=each) for each in (dtype, torch.float32))
    ids, logprobs = torch.randint(1000, 4000, (12, 8)), []
    with torch.no_grad():
        for _ in range(24):
            raw = engine(ids).logits[:, -1].float()
            logits = (raw / temperature).masked_fill(raw < raw.topk(top_k or raw.shape[1])[0][:, -1:], -torch.inf)
            ids = torch.cat([ids, token := logits.softmax(-1).multinomial(1)], 1)
            logprobs.append((raw if are_raw else logits).log_softmax(-1).gather(1, token))
        own = (
            (trainer(ids).logits[:, 7:-1] / (1 if are_raw else temperature)).log_softmax(-1).gather(2, ids[:, 8:, None])
        )
    return ids[:, :8], ids[:, 8:], torch.cat(logprobs, 1), own[..., 0]


@pytest.mark.parametrize(
    ("temperature", "how", "form"),
    [
        (1, {}, "raw"),
        (0.7, {"are_raw": True}, "raw"),
        (0.7, {}, "after temperature"),
        (1, {"top_k": 3}, "after the sampler"),
    ],
)
def test_sound_rollouts_pass_with_the_k3_of_a_direct_computation(model, temperature, how, form):
    prompts, ids, logprobs, own = sampled(model, temperature, **how)
    run = gencheck.check(
        prompts, ids, str(model), logprobs=logprobs, temperature=temperature, top_k=how.get("top_k"), precision="bf16"
    )
    assert (run.verdict, problems(run), run.rollouts.logprobs_are) == ("pass", [], form)
    if "top_k" not in how:
        ratios = (own - logprobs).exp()
        assert run.rollouts.k3 == pytest.approx(float((ratios - 1 - ratios.log()).mean()), rel=0.02)
        assert 0.2 < run.rollouts.k3 / run.rollouts.expected_k3 < 5


@pytest.mark.parametrize(
    ("used", "shift", "name", "params"),
    [(1, 1, "logprobs", {"shift": 1}), (1, -1, "logprobs", {"shift": -1}), (0.8, 0, "temperature", {"asked": 1})],
)
def test_a_fault_of_the_logprobs_is_named(model, tmp_path, used, shift, name, params):
    prompts, ids, logprobs, _ = sampled(model, used)
    rows = zip(prompts.tolist(), ids.tolist(), logprobs.roll(shift, 1).tolist(), strict=True)
    lines = (json.dumps(dict(zip(("prompt_ids", "response_ids", "lp"), row, strict=True))) for row in rows)
    (file := tmp_path / "rollouts.jsonl").write_text("\n".join(lines))
    run = gencheck.audit(file, model=str(model), temperature=1, precision="bf16", logprobs_field="lp")
    assert (run.verdict, problems(run)) == ("fail", [name])
    assert params.items() <= run.findings[0].params.items()


def collected(url, temperature=1.0):
    """About 2,000 tokens, with their raw logprobs."""
    card, rows = read_card(SMOLLM), []
    topics = ["a river", "glass", "an old map", "bees", "a night train", "salt", "a chess game", "winter"]
    for seed, (task, topic) in enumerate(
        (t, p) for t in ("Tell a story about", "Explain", "Write a letter about", "Describe") for p in topics
    ):
        ids = card.prompt_ids(Request(messages=[Message(role="user", content=f"{task} {topic}.")]))
        asked = {"prompt": ids, "temperature": temperature, "top_k": -1, "top_p": 1, "min_p": 0, "seed": seed}
        asked |= {"max_tokens": 64, "logprobs": 1, "return_token_ids": True}
        choice = httpx2.post(f"{url}/v1/completions", json=asked, timeout=600, trust_env=False).json()["choices"][0]
        entries = choice["logprobs"].get("content")
        pairs = (
            [(e["id"], e["logprob"]) for e in entries]
            if entries
            else zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
        )
        rows.append((ids, *map(list, zip(*pairs, strict=True))))
    return list(zip(*rows, strict=True))


ENGINES = {
    "llama-server": (
        lambda *flags: llama_server(gguf_file("Q8_0"), "-np", "1", *flags),
        ("--rope-freq-base", "50000"),
        "8",
    ),
    "vLLM": (
        lambda *flags: vllm_server(SMOLLM, *flags),
        ("--hf-overrides", '{"rope_parameters": {"rope_type": "default", "rope_theta": 50000}}'),
        "bf16",
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", ENGINES)
def test_rollouts_of_a_real_engine(name):
    start, halved_base, precision = ENGINES[name]

    def judged(prompts, ids, logprobs):
        run = gencheck.check(prompts, ids, SMOLLM, logprobs=logprobs, temperature=1, precision=precision)
        print(
            run.verdict, run.rollouts and run.rollouts.model_dump(exclude={"worst"}), [f.summary for f in run.findings]
        )
        return run

    with start() as url:
        (prompts, ids, logprobs), colder = collected(url), collected(url, 0.7)
    with start(*halved_base) as url:
        faulty = collected(url)
    assert judged(prompts, ids, logprobs).verdict == "pass"
    assert judged(prompts, ids, [np.roll(row, 1) for row in logprobs]).findings[0].params.get("shift") == 1
    assert problems(judged(*colder)) == ["temperature"]
    assert problems(judged(*faulty)) == ["rope-base"]
