"""transformers' own `generate`."""

from __future__ import annotations

import json
from typing import Any

import torch
import transformers

from .common import DEFAULT_LIMIT, has_images, in_batches, refuse_if_too_long

_SAME_NAME = ("top_k", "top_p", "min_p", "repetition_penalty")
_OFFERS = ["prompt", "prompt_ids", "max_tokens", "temperature", "seed", "stop", "stop_token_ids", "min_tokens"]
_SNIPPET = """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(model)
inputs = tokenizer(prompt, return_tensors="pt")
output = AutoModelForCausalLM.from_pretrained(model).generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))"""
_REMEDIES = {
    "eos-ignored": "Pass eos_token_id={end_ids} to generate(), or list the token in generation_config.json; "
    "if it is listed there, try without assisted or prompt-lookup decoding.",
    "repetition-penalty": "Pass repetition_penalty=1.0 to generate().",
    "top-k": "Pass top_k=0 to generate(), whose default may be 50.",
    "top-p": "Pass top_p=1.0 to generate().",
    "bos": "Tokenise templated text with add_special_tokens=False.",
    "rope-base": "Correct rope_theta in config.json to {declared:.0f}.",
}


def load(argument: str, options: dict[str, Any]) -> Backend:
    """Options that `generate` knows go there, and the rest to `from_pretrained`."""
    known = vars(transformers.GenerationConfig())
    generation = {name: options.pop(name) for name in list(options) if name in known}
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    if dtype:
        keyword = "dtype" if int(transformers.__version__.split(".")[0]) >= 5 else "torch_dtype"
        options[keyword] = getattr(torch, dtype, dtype)
    remote = options.setdefault("trust_remote_code", False)
    config = transformers.AutoConfig.from_pretrained(argument, trust_remote_code=remote)
    has_a_tower = hasattr(config, "vision_config") and hasattr(transformers, "AutoModelForImageTextToText")
    kind = transformers.AutoModelForImageTextToText if has_a_tower else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(argument, **options)
    return Backend(model, transformers.AutoTokenizer.from_pretrained(argument, trust_remote_code=remote), generation)


def adopt(loaded: Any) -> Backend:
    """From a pipeline, a model, or a pair of a model and its tokenizer or processor."""
    if isinstance(loaded, tuple):
        return Backend(loaded[0], loaded[1], {})
    if hasattr(loaded, "tokenizer"):
        return Backend(loaded.model, getattr(loaded, "processor", None) or loaded.tokenizer, {})
    return Backend(loaded, transformers.AutoTokenizer.from_pretrained(loaded.name_or_path), {})


def _alike(request: dict[str, Any]) -> object:
    """A request with images is in a batch of its own."""
    return id(request) if has_images(request) else (request["settings"], request["extra"])


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    texts = enumerate(message.get("parts") or [message["content"]])
    placed = [(image["place"], {"type": "image", "url": image["url"]}) for image in message.get("images", ())]
    placed += [(place, {"type": "text", "text": text}) for place, text in texts]
    return {"role": message["role"], "content": [part for _, part in sorted(placed, key=lambda pair: pair[0])]}


class Backend:
    def __init__(self, model: Any, tokenizer: Any, generation: dict[str, Any]) -> None:
        """`tokenizer` may be a processor, which holds one."""
        self.model, self.generation = model.eval(), generation
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self.takes_images = hasattr(model.config, "vision_config")
        self._processor = None if self.tokenizer is tokenizer else tokenizer
        self.context = getattr(getattr(model.config, "text_config", model.config), "max_position_embeddings", None)
        ends = generation.get("eos_token_id", model.generation_config.eos_token_id)
        self.end_ids = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)

    def describe(self) -> dict[str, Any]:
        chat = ["messages", "images"] if self.takes_images else ["messages"] if self.tokenizer.chat_template else []
        quantised: Any = getattr(self.model.config, "quantization_config", None)
        return {
            "name": "transformers",
            "version": transformers.__version__,
            "served_name": self.model.name_or_path,
            "dtype": str(self.model.dtype),
            "quantization": json.loads(quantised.to_json_string(False))
            if hasattr(quantised, "to_json_string")
            else quantised,
            "context_limit": self.context,
            "offers": {"native": [*chat, *_OFFERS, *_SAME_NAME]},
            "snippet": _SNIPPET,
            "remedies": _REMEDIES,
            "takes_mixed_settings": False,
            "takes_concurrent_requests": "prompt_lookup_num_tokens" not in self.generation,
        }

    def generate(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return in_batches(requests, self._generate_batch, _alike)

    def _generate_batch(self, requests: list[dict[str, Any]]) -> list[dict[str, Any]]:
        pixels = self._processed(requests[0]["messages"]) if has_images(requests[0]) else {}
        prompts = pixels.pop("input_ids").tolist() if pixels else [self._prompt_ids(request) for request in requests]
        settings, width = requests[0]["settings"], max(map(len, prompts))
        limit = settings.get("max_tokens", DEFAULT_LIMIT)
        refuse_if_too_long(width, limit, self.context)
        pad = self.tokenizer.pad_token_id if self.tokenizer.pad_token_id is not None else (self.end_ids or [0])[0]
        ids = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        ends = self.end_ids + settings.get("stop_token_ids", [])
        if "seed" in settings:
            torch.manual_seed(settings["seed"])
        rows = self.model.generate(
            input_ids=torch.tensor(ids, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
            max_new_tokens=limit,
            pad_token_id=pad,
            **pixels,
            **{**self.generation, **self._arguments(settings), "eos_token_id": ends or None, **requests[0]["extra"]},
        )[:, width:].tolist()
        stops = settings.get("stop", [])
        if len(rows) > 1:  # Rows that ended early were padded to the longest.
            rows = [row[: self._length(row, ends, stops)] for row in rows]
        return [self._reply(prompt, row, ends, stops, limit) for prompt, row in zip(prompts, rows)]

    def _prompt_ids(self, request: dict[str, Any]) -> list[int]:
        if request.get("prompt_ids"):
            return list(request["prompt_ids"])
        if not request.get("messages"):
            return list(self.tokenizer(request["prompt"])["input_ids"])
        chat = list(map(_in_parts, request["messages"])) if self.takes_images else request["messages"]
        renderer = self.tokenizer if self.tokenizer.chat_template else self._loaded_processor()
        text = renderer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def _loaded_processor(self) -> Any:
        self._processor = self._processor or transformers.AutoProcessor.from_pretrained(self.model.name_or_path)
        return self._processor

    def _processed(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        inputs = self._loaded_processor().apply_chat_template(
            list(map(_in_parts, messages)),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        inputs = inputs.to(self.model.device, dtype=self.model.dtype)
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    def _arguments(self, settings: dict[str, Any]) -> dict[str, Any]:
        arguments = {name: settings[name] for name in _SAME_NAME if name in settings}
        if arguments.get("top_k") == -1:
            arguments["top_k"] = 0
        if settings.get("temperature") == 0:
            arguments = {name: value for name, value in arguments.items() if name == "repetition_penalty"}
            arguments["do_sample"] = False
        elif "temperature" in settings:
            arguments.update(do_sample=True, temperature=settings["temperature"])
        if settings.get("stop"):
            arguments.update(stop_strings=settings["stop"], tokenizer=self.tokenizer)
        if "min_tokens" in settings:
            arguments["min_new_tokens"] = settings["min_tokens"]
        return arguments

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _length(self, row: list[int], ends: list[int], stops: list[str]) -> int:
        for count, token in enumerate(row, 1):
            if token in ends or any(stop in self._text(row[:count]) for stop in stops):
                return count
        return len(row)

    def _reply(
        self, prompt: list[int], output: list[int], ends: list[int], stops: list[str], limit: int
    ) -> dict[str, Any]:
        # Cutting the stop string is the caller's job. One that `generate` ran past stays, as evidence.
        text = self._text(output)
        cuts = [text.index(stop) for stop in stops if stop in text and stop not in self._text(output[:-1])]
        ended = len(output) < limit or output[-1] in ends or cuts
        return {
            "text": text[: min(cuts, default=None)],
            "token_ids": output,
            "finish_reason": "stop" if ended else "length",
            "prompt_ids": prompt,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(output),
        }
