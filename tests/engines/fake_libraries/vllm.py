"""A fake of vLLM's offline interface, with the checks of old and new releases."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace

import toy_model

__version__ = "0.0.fake"


class VLLMValidationError(Exception):
    pass


@dataclass
class SamplingParams:
    max_tokens: int = 16
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    logprobs: int = None
    logit_bias: dict = field(default_factory=dict)
    stop: list = ()
    stop_token_ids: list = ()

    def __post_init__(self):
        if self.top_k == 0:
            raise ValueError("top_k cannot be 0")
        if self.top_p == 0:
            raise VLLMValidationError("top_p cannot be 0")
        assert all(isinstance(token, int) for token in self.logit_bias)


class LLM:
    def __init__(self, model, trust_remote_code=False, dtype="bfloat16", quantization=None, max_model_len=64):
        assert not trust_remote_code
        config = SimpleNamespace(model=model, dtype=f"torch.{dtype}", quantization=quantization)
        config.max_model_len = max_model_len
        self.llm_engine, self.batches = SimpleNamespace(model_config=config), []
        if model == "reports-usage" and os.environ.get("VLLM_NO_USAGE_STATS") != "1":
            raise RuntimeError("usage statistics are on")

    def get_tokenizer(self):
        return SimpleNamespace(
            chat_template="ChatML",
            encode=lambda text, **_: toy_model.encode(text),
            apply_chat_template=lambda messages, **_: toy_model.render(messages),
        )

    def chat(self, messages, sampling_params, use_tqdm=True):
        return self.generate([toy_model.render(chat) for chat in messages], sampling_params)

    def generate(self, prompts, sampling_params, use_tqdm=True):
        self.batches.append(sampling_params)
        return [_result(prompt, sampling_params[place]) for place, prompt in enumerate(prompts)]


def _result(prompt, params):
    prompt_ids = toy_model.encode(prompt) if isinstance(prompt, str) else prompt["prompt_token_ids"]
    ids, reason = toy_model.generate(prompt_ids, params.max_tokens, (0, *params.stop_token_ids), params.stop)
    text = toy_model.decode(ids)
    for stop in params.stop:
        text = text.partition(stop)[0]
    steps = [{token: SimpleNamespace(logprob=-0.5, decoded_token=toy_model.decode([token]))} for token in ids]
    output = SimpleNamespace(text=text, token_ids=tuple(ids), finish_reason=reason, logprobs=params.logprobs and steps)
    return SimpleNamespace(prompt_token_ids=prompt_ids, outputs=[output])
