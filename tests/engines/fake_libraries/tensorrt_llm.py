"""A fake of TensorRT-LLM's Python interface over a built engine, in a release without min_p."""

from dataclasses import dataclass
from types import SimpleNamespace

import toy_model

__version__ = "0.0.fake"


@dataclass
class SamplingParams:
    max_tokens: int = 32
    temperature: float = None
    top_k: int = None
    top_p: float = None
    stop: list = ()
    stop_token_ids: list = ()

    def __post_init__(self):
        if (self.top_k or 0) < 0:
            raise ValueError("top_k cannot be negative")


class LLM:
    def __init__(self, model, trust_remote_code=False, max_seq_len=None):
        assert not trust_remote_code
        self.args, self.batches = SimpleNamespace(model=model, max_seq_len=max_seq_len), []

    def generate(self, inputs, sampling_params=None, use_tqdm=True):
        assert not isinstance(inputs[0], int), "one input would give one result, not a list"
        self.batches.append(sampling_params)
        return [self._result(prompt, sampling_params[place]) for place, prompt in enumerate(inputs)]

    def _result(self, prompt, params):
        prompt_ids = toy_model.encode(prompt) if isinstance(prompt, str) else prompt
        room = (self.args.max_seq_len or 64) - len(prompt_ids)
        if room <= 0:
            raise RuntimeError(f"Prompt length ({len(prompt_ids)}) exceeds maximum input length")
        ends = (0, *params.stop_token_ids, *(toy_model.encode(stop)[0] for stop in params.stop))
        ids, reason = toy_model.generate(prompt_ids, min(params.max_tokens, room), ends)
        ids = ids[:-1] if reason == "stop" else ids
        output = SimpleNamespace(text=toy_model.decode(ids), token_ids=ids, finish_reason=reason, logprobs=[])
        return SimpleNamespace(prompt_token_ids=prompt_ids, outputs=[output])
