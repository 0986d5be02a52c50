"""Triton with the TensorRT-LLM backend, in the forms that its releases have."""

import re
from dataclasses import dataclass, field
from itertools import accumulate

from tests.engines.standins.loopback import Answer, event_stream
from tests.engines.standins.models import only, pieces_of, renamed, scripted

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FLOATS = ("temperature", "top_p", *_PENALTIES)
_EVERY_RELEASE = (
    {"text_input": "BYTES", "max_tokens": "INT32", "bad_words": "BYTES", "stop_words": "BYTES", "stream": "BOOL"}
    | dict.fromkeys(("end_id", "pad_id", "top_k"), "INT32")
    | dict.fromkeys(_FLOATS, "FP32")
)
_PREFIX = "sampling_param_"


@dataclass(frozen=True)
class Deployment:
    name: str
    inputs: dict
    outputs: dict = field(default_factory=dict)
    required: tuple = ("text_input", "max_tokens")
    knows_eos: bool = True
    """Whether a request without end_id stops on the model's end token."""
    decoupled: bool = True
    accumulates: bool = False
    excludes_input: bool = False
    """The deployment's own exclude_input_in_output."""


FIRST_ENSEMBLE = Deployment(
    "ensemble",
    _EVERY_RELEASE | {"random_seed": "UINT64", "min_length": "INT32"},
    required=("text_input", "max_tokens", "bad_words", "stop_words"),
    knows_eos=False,
    decoupled=False,
)
"""As up to v0.7.1: it echoes the prompt, and never stops without end_id."""
ENSEMBLE = Deployment(
    "ensemble",
    _EVERY_RELEASE
    | {"seed": "UINT64", "min_tokens": "INT32"}
    | dict.fromkeys(("exclude_input_in_output", "return_num_input_tokens", "return_num_output_tokens"), "BOOL"),
    outputs={"num_input_tokens": "INT32", "num_output_tokens": "INT32"},
)
BLS = Deployment("tensorrt_llm_bls", FIRST_ENSEMBLE.inputs | {"exclude_input_in_output": "BOOL"}, accumulates=True)
LLM_API = Deployment(
    "tensorrt_llm",
    {"text_input": "BYTES", _PREFIX + "stop": "BYTES", _PREFIX + "temperature": "FP32", _PREFIX + "top_p": "FP32"}
    | {_PREFIX + name: "INT32" for name in ("max_tokens", "top_k", "seed")}
    | dict.fromkeys(("streaming", "stop", "return_finish_reason", _PREFIX + "exclude_input_from_output"), "BOOL"),
    outputs={"finish_reason": "BYTES"},
    required=("text_input",),
    accumulates=True,
)


def triton(generate=scripted, deployment=ENSEMBLE):
    model = f"/v2/models/{deployment.name}"
    about = {"/v2": {"name": "triton", "version": "2.51.0"}, "/v2/health/ready": "", **_descriptions(deployment)}

    def respond(method, path, body):
        if method == "GET":
            return about.get(path)
        if path == "/v2/repository/index":
            return [{"name": deployment.name, "version": "1", "state": "READY"}]
        if path not in (f"{model}/generate", f"{model}/generate_stream"):
            return None
        given = {name: value for name, value in body.items() if name in deployment.inputs}
        if problem := _problem(given, deployment):
            return Answer({"error": problem}, 400)
        outputs = _outputs(generate, given, deployment)
        return event_stream(outputs) if path.endswith("_stream") else outputs[0]

    return respond


def _descriptions(deployment):
    def tensors(types):
        many = ("stop_words", "bad_words", _PREFIX + "stop")
        return [{"name": n, "datatype": kind, "shape": [-1 if n in many else 1]} for n, kind in types.items()]

    def config(**parameters):
        listed = {name: {"string_value": str(value).lower()} for name, value in parameters.items()}
        return {"model_transaction_policy": {"decoupled": deployment.decoupled}, "parameters": listed}

    model = f"/v2/models/{deployment.name}"
    inputs = [{"name": name, "optional": name not in deployment.required} for name in deployment.inputs]
    own = {"ensemble_scheduling": {}} if deployment.name == "ensemble" else config()
    if deployment.name == BLS.name:
        own = config(accumulate_tokens=deployment.accumulates)
    return {
        "/v2/models/tensorrt_llm/config": config(exclude_input_in_output=deployment.excludes_input),
        f"{model}/config": own | {"input": inputs},
        model: {
            "inputs": tensors(deployment.inputs),
            "outputs": tensors({"text_output": "BYTES"} | deployment.outputs),
        },
    }


def _problem(given, deployment):
    if missing := set(deployment.required) - set(given):
        return f"missing inputs: {sorted(missing)}"
    if (given.get("stream") or given.get("streaming")) and not deployment.decoupled:
        return "streaming needs a decoupled model"
    wrong = [name for name, value in given.items() if "INT" in deployment.inputs[name] and not isinstance(value, int)]
    return f"not integers: {wrong}" if wrong else None


def _outputs(generate, given, deployment):
    fields = {name.removeprefix(_PREFIX): value for name, value in given.items()}
    result = generate(fields["text_input"], _settings(fields, deployment))
    facts = {
        "finish_reason": result["finish_reason"],
        "num_input_tokens": len(result.get("prompt_ids", [])),
        "num_output_tokens": len(result["token_ids"]),
    }
    asked = {name: value for name, value in facts.items() if fields.get(f"return_{name}")}
    if fields.get("stream") or fields.get("streaming"):
        texts = list(accumulate(pieces_of(result)) if deployment.accumulates else pieces_of(result)) or [""]
        return [*({"text_output": text} for text in texts[:-1]), {"text_output": texts[-1]} | asked]
    excluded = fields.get("exclude_input_in_output", fields.get("exclude_input_from_output", deployment.excludes_input))
    echo = "" if excluded else re.sub(r"<\|\w+\|>", "", fields["text_input"])
    return [{"text_output": echo + result["text"]} | asked]


def _settings(fields, deployment):
    settings = only(fields, "max_tokens", "top_k", "seed", "min_tokens", *_FLOATS)
    settings |= renamed(fields, {"random_seed": "seed", "min_length": "min_tokens"})
    if stop := fields.get("stop_words") or fields.get("stop"):
        settings["stop"] = [stop] if isinstance(stop, str) else stop
    if "end_id" in fields:
        settings |= {"ignore_eos": True, "stop_token_ids": [fields["end_id"]]}
    elif not deployment.knows_eos:
        settings["ignore_eos"] = True
    truncates = fields.get("top_k") or fields.get("top_p")
    samples = truncates or (deployment.name == LLM_API.name and "temperature" in fields)
    return settings if samples and fields.get("top_k") != 1 else settings | {"temperature": 0}
