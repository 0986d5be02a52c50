"""The healthy set-ups, each with its numbers of runs at the default depth and at the quick one.

Ollama 0.24.0, and Granite or SmolLM3 on a server, have only quick runs: a default run finds a fault that they shipped.
"""

from typing import NamedTuple

from benchmarks.scoreboard.faults import Fault
from benchmarks.scoreboard.faulty import CONTEXT
from rig.known_setups import SOUND_MODELFILE
from rig.loopback import gateway
from rig.paths import CONDA_FORGE, GPT2, GRANITE, SMOLLM3, SMOLVLM
from rig.setups import (
    Setup,
    behind,
    function,
    in_process,
    llama,
    ollama,
    random_8b,
    transformers,
    vllm,
    without_a_reference,
)

_Q4_0_TYPE, _Q8_0_TYPE = 2, 8
_QUANTISED_CACHE = (Fault("kv-cache"),)


class Healthy(NamedTuple):
    setup: Setup
    standard: int
    quick: int
    known: tuple[Fault, ...] = ()


def _with_cache(weights: str, cache: str) -> Setup:
    return llama(weights, "-ctk", cache, "-ctv", cache, "-fa", "on")


ON_LLAMA_CPP = {
    "llama-server f16": Healthy(llama("f16"), 2, 6),
    "llama-server Q8_0": Healthy(llama("Q8_0"), 3, 10),
    "llama-server Q6_K": Healthy(llama("Q6_K"), 2, 6),
    "llama-server Q5_K_M": Healthy(llama("Q5_K_M"), 2, 6),
    "llama-server Q5_0": Healthy(llama("Q5_0"), 2, 6),
    "llama-server Q4_K_M": Healthy(llama("Q4_K_M"), 3, 10),
    "llama-server Q4_0": Healthy(llama("Q4_0"), 2, 6),
    "llama-server Q8_0, one slot": Healthy(llama("Q8_0", "-np", "1"), 2, 4),
    "llama-server Q8_0, 8-bit KV cache": Healthy(_with_cache("Q8_0", "q8_0"), 2, 6, _QUANTISED_CACHE),
    "llama-server Q8_0, 4-bit KV cache": Healthy(_with_cache("Q8_0", "q4_0"), 1, 4, _QUANTISED_CACHE),
    "llama-server Q4_K_M, 4-bit KV cache": Healthy(_with_cache("Q4_K_M", "q4_0"), 1, 4, _QUANTISED_CACHE),
    "llama-server Q8_0 behind a gateway": Healthy(behind(gateway, llama("Q8_0")), 2, 6),
    "llama-server Q4_K_M behind a gateway": Healthy(behind(gateway, llama("Q4_K_M")), 2, 6),
    "llama-server 9222 Q8_0": Healthy(llama("Q8_0", build=CONDA_FORGE), 1, 3),
    "llama-server 8646 Q8_0": Healthy(llama("Q8_0", build=8646), 0, 3),
    "llama-cpp-python f16": Healthy(in_process("f16"), 1, 2),
    "llama-cpp-python Q8_0": Healthy(in_process("Q8_0"), 1, 2),
    "llama-cpp-python Q8_0, 8-bit K cache": Healthy(in_process("Q8_0", {"type_k": _Q8_0_TYPE}), 0, 2, _QUANTISED_CACHE),
    "llama-cpp-python Q8_0, 4-bit K cache": Healthy(in_process("Q8_0", {"type_k": _Q4_0_TYPE}), 0, 1, _QUANTISED_CACHE),
    "llama-cpp-python Q5_0": Healthy(in_process("Q5_0"), 0, 2),
    "llama-cpp-python Q4_K_M": Healthy(in_process("Q4_K_M"), 1, 2),
    "llama-cpp-python Q4_0": Healthy(in_process("Q4_0"), 1, 2),
    "Ollama Q8_0": Healthy(ollama(SOUND_MODELFILE), 0, 5),
    "Ollama Q4_K_M": Healthy(ollama(SOUND_MODELFILE, quantisation="Q4_K_M"), 0, 5),
    "GPT-2, llama-server f16": Healthy(llama("f16", model=GPT2), 2, 6),
    "GPT-2, llama-server Q8_0": Healthy(llama("Q8_0", model=GPT2), 2, 6),
    "GPT-2, llama-server Q5_0": Healthy(llama("Q5_0", model=GPT2), 2, 6),
    "GPT-2, llama-server Q4_K_M": Healthy(llama("Q4_K_M", model=GPT2), 2, 6),
    "GPT-2, llama-server Q4_0": Healthy(llama("Q4_0", model=GPT2), 2, 6),
    "GPT-2, llama-cpp-python Q8_0": Healthy(in_process("Q8_0", model=GPT2), 1, 2),
    "GPT-2, llama-cpp-python Q4_0": Healthy(in_process("Q4_0", model=GPT2), 1, 2),
    "Granite, llama-server Q8_0": Healthy(llama("Q8_0", *CONTEXT, model=GRANITE), 0, 2),
    "Granite, llama-server Q4_K_M": Healthy(llama("Q4_K_M", *CONTEXT, model=GRANITE), 0, 2),
    "SmolLM3, llama-server Q4_K_M": Healthy(llama("Q4_K_M", *CONTEXT, model=SMOLLM3, max_memory=8 * 10**9), 0, 1),
    "Random 8B, llama-server Q4_K_M": Healthy(random_8b(), 0, 1),
    "llama-server Q4_K_M, with no reference": Healthy(without_a_reference(llama("Q4_K_M")), 2, 6),
    "GPT-2, llama-server Q8_0, with no reference": Healthy(without_a_reference(llama("Q8_0", model=GPT2)), 1, 4),
    "SmolVLM, llama-server f16": Healthy(llama("f16", *CONTEXT, model=SMOLVLM), 0, 6),
    "SmolVLM, llama-server Q8_0": Healthy(llama("Q8_0", *CONTEXT, model=SMOLVLM), 1, 5),
    "SmolVLM, llama-server Q4_K_M": Healthy(llama("Q4_K_M", *CONTEXT, model=SMOLVLM), 0, 5),
}

ON_OTHER_ENGINES = {
    "vLLM bfloat16": Healthy(vllm(), 2, 3),
    "vLLM float32": Healthy(vllm("--dtype", "float32"), 0, 1),
    "vLLM bfloat16, with no reference": Healthy(without_a_reference(vllm()), 1, 1),
    "transformers bfloat16": Healthy(transformers("bfloat16"), 1, 3),
    "transformers float32": Healthy(transformers("float32"), 1, 1),
    "CTranslate2 int8": Healthy(function("ctranslate2", "int8"), 2, 5),
    "CTranslate2 float32": Healthy(function("ctranslate2", "float32"), 0, 2),
    "onnxruntime-genai fp32": Healthy(function("onnxruntime-genai", "fp32"), 1, 3),
    "onnxruntime-genai int4": Healthy(function("onnxruntime-genai", "int4"), 1, 4),
    "OpenVINO fp16": Healthy(function("openvino", "fp16"), 1, 3),
    "OpenVINO int8": Healthy(function("openvino", "int8"), 1, 5),
    "GPT-2, transformers bfloat16": Healthy(transformers("bfloat16", GPT2), 1, 2),
    "GPT-2, transformers float32": Healthy(transformers("float32", GPT2), 0, 1),
    "GPT-2, CTranslate2 float32": Healthy(function("ctranslate2", "float32", GPT2), 1, 3),
    "GPT-2, OpenVINO fp16": Healthy(function("openvino", "fp16", GPT2), 0, 3),
    "GPT-2, OpenVINO int8": Healthy(function("openvino", "int8", GPT2), 1, 4),
    "Granite, transformers bfloat16": Healthy(transformers("bfloat16", GRANITE), 0, 1),
    "SmolVLM, transformers bfloat16": Healthy(transformers("bfloat16", SMOLVLM), 0, 2),
}
