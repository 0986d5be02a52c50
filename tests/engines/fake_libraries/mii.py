"""A fake of DeepSpeed-MII's pipeline and client."""

import enum
from types import SimpleNamespace

import toy_model

__version__ = "0.0.fake"
_CONTEXT = 64
Reason = enum.Enum("Reason", {"stop": "stop", "length": "length"}, type=str)


def pipeline(model_name_or_path):
    import transformers

    transformers.AutoTokenizer.from_pretrained(model_name_or_path, trust_remote_code=True)
    return Pipeline(model_name_or_path)


class Pipeline:
    def __init__(self, model):
        self.model_config, self.max_length = SimpleNamespace(model_name_or_path=model), _CONTEXT
        self.tokenizer, self.calls = toy_model, []

    def __call__(self, prompts, **settings):
        self.calls.append(settings)
        return [_response(prompt, **settings) for prompt in prompts]


class Client:
    def __init__(self, model):
        self.mii_config = SimpleNamespace(model_conf=SimpleNamespace(model_name_or_path=model, max_length=None))

    def __call__(self, prompts, **settings):
        assert all(isinstance(value, (str, int, float)) for value in settings.values()), "gRPC cannot carry it"
        responses = [_response(prompt, **settings) for prompt in prompts]
        return [SimpleNamespace(**{**vars(each), "finish_reason": each.finish_reason.value}) for each in responses]


def _response(prompt, max_new_tokens=_CONTEXT, do_sample=True, temperature=1, top_k=1, top_p=0.9, stop=()):
    prompt_ids = toy_model.encode(prompt)
    assert min(temperature, top_k, top_p) > 0
    assert len(prompt_ids) < _CONTEXT, f"max_length must be greater than prompt_length ({len(prompt_ids)})"
    ends = toy_model.encode("".join(stop) or toy_model.END)
    ids, reason = toy_model.generate(prompt_ids, min(max_new_tokens, _CONTEXT - len(prompt_ids)), ends)
    return SimpleNamespace(
        generated_text=toy_model.decode(ids[:-1] if reason == "stop" else ids, special=True),
        prompt_length=len(prompt_ids),
        generated_length=len(ids),
        finish_reason=Reason(reason),
    )
