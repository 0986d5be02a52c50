"""The set-ups that the tests run, by name."""

from rig.loopback import gateway, without_logprobs
from rig.paths import CONDA_FORGE, DISTILGPT2, GPT2, GRANITE
from rig.setups import (
    behind,
    config_field,
    in_process,
    llama,
    ollama,
    one_bad_replica,
    overridden_temperature,
    penalty,
    python_server,
    rope_base,
    rope_scale,
    scaled_block,
    transformers,
)

OWN_TEMPLATE = '''TEMPLATE """{{- range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
SYSTEM You are a helpful AI assistant named SmolLM, trained by Hugging Face
'''
SOUND_MODELFILE = OWN_TEMPLATE + "PARAMETER repeat_penalty 1.0\n"
ADD_BOS = ("--override-kv", "tokenizer.ggml.add_bos_token=bool:true")
_SHORT = ("-c", "2048", "-np", "1")

HEALTHY = {
    "f16": llama("f16"),
    "q8": llama("Q8_0"),
    "q4km": llama("Q4_K_M"),
    "q4": llama("Q4_0"),
    "q8-4-slots": llama("Q8_0", "-np", "4", "-c", "16384"),
    "gpt2-q8": llama("Q8_0", model=GPT2),
    "gpt2-q4": llama("Q4_0", model=GPT2),
    "q4km-gateway": behind(gateway, llama("Q4_K_M")),
    "gpt2-q8-gateway": behind(gateway, llama("Q8_0", model=GPT2)),
    "granite-q4km": llama("Q4_K_M", *_SHORT, model=GRANITE),
    **{f"distilgpt2-{name.lower()}": llama(name, model=DISTILGPT2) for name in ("f16", "Q8_0", "Q4_K_M", "Q4_0")},
    "distilgpt2-gateway": behind(gateway, llama("Q4_0", model=DISTILGPT2)),
    "lib-gpt2-q4_0": in_process("Q4_0", model=GPT2),
    "hf-f32": transformers("float32"),
    "hf-bf16": transformers("bfloat16"),
    "hf-gpt2": transformers("float32", GPT2),
    **{f"lib-{name.lower()}": in_process(name) for name in ("f16", "Q8_0", "Q4_K_M", "Q4_0")},
    "ollama": ollama(SOUND_MODELFILE),
}

FAULTY = {
    "no-stop": llama("Q8_0", damage="no-stop", expect="eos-ignored"),
    "masked": llama("Q8_0", "--ignore-eos", expect="eos-suppressed"),
    # A build for this CPU swallows the NaN, and writes fluent text.
    "nan": llama("Q8_0", damage="nan", expect="constant-token", build=CONDA_FORGE, sound_weights=True),
    "nan-at-times": llama("Q8_0", damage="nan.4", expect="constant-token", build=CONDA_FORGE, sound_weights=True),
    "scale-2": rope_scale("Q8_0", 2),
    "unpermuted": llama("Q8_0", damage="unpermuted", expect="rope-pairing", sound_weights=True),
    "swapped": llama("Q8_0", damage="swapped", expect="layer", sound_weights=True),
    "swapped-far": llama("Q8_0", damage="swapped.1.10", expect="layer", sound_weights=True),
    "zeroed": llama("Q8_0", damage="zeroed", expect="layer", sound_weights=True),
    "swapped-weights": llama("Q8_0", damage="swapped", expect="weights"),
    "base-10k": rope_base("Q8_0", 10_000),
    "f16-base-70k": rope_base("f16", 70_000),
    "f16-base-10k": rope_base("f16", 10_000),
    "lib-q4_0-base": in_process("Q4_0", {"rope_freq_base": 9400}, expect="rope-base"),  # The fit is a third off.
    "f16-bos": llama("f16", *ADD_BOS, expect="bos"),
    "f16-no-system": llama("f16", "--no-jinja", expect="chat-template"),
    "f16-penalty": penalty("f16", 1.1),
    "f16-scale-2": rope_scale("f16", 2),
    "q4km-no-system": llama("Q4_K_M", "--no-jinja", expect="chat-template"),
    "q4km-penalty": penalty("Q4_K_M", 1.1),
    "q4km-base-50k": rope_base("Q4_K_M", 50_000),
    "epsilon": config_field("Q8_0", "rms_norm_eps", "llama.attention.layer_norm_rms_epsilon", 0.0084),
    "q4km-attention": scaled_block("Q4_K_M", "attention", 17, 1.12),
    "q4km-replica": one_bad_replica(llama("Q4_K_M"), rope_scale("Q4_K_M", 2), among=10),
    "q8-gateway-base": behind(gateway, rope_base("Q8_0", 60_000)),
    "steep-mlp": behind(without_logprobs, scaled_block("Q8_0", "mlp", 9, 1.79)),  # A gain of 1.7 explains little.
    "gpt2-mlp": scaled_block("Q8_0", "mlp", 5, 1.2, model=GPT2),
    "granite-attention-scale": config_field(
        "Q4_K_M", "attention_multiplier", "granitemoe.attention.scale", 0.0169, *_SHORT, model=GRANITE
    ),
    "distilgpt2-mlp": scaled_block("Q4_K_M", "mlp", 2, 0.85, model=DISTILGPT2),
    "distilgpt2-attention": scaled_block("Q4_0", "attention", 4, 1.15, model=DISTILGPT2),
    "distilgpt2-epsilon": config_field(
        "Q8_0", "layer_norm_epsilon", "gpt2.attention.layer_norm_epsilon", 0.003, model=DISTILGPT2
    ),
    "distilgpt2-bos": llama("Q8_0", *ADD_BOS, expect="bos", model=DISTILGPT2),
    "q4-cache": llama("Q8_0", "-ctk", "q4_0", "-ctv", "q4_0", "-fa", "on", expect="kv-cache"),
    "gemma": llama("Q8_0", "--no-jinja", "--chat-template", "gemma", expect="chat-template"),
    "hot": overridden_temperature(0.7, 1.0),
    "shift": llama("Q8_0", "-c", "256", "-np", "1", "--context-shift", expect="context-shift", only=["length"]),
    "8646": llama("Q8_0", build=8646, expect="parameter-ignored", only=["parameters"]),
    "ollama-penalty": ollama(OWN_TEMPLATE, "repetition-penalty"),
    "ollama-bare": ollama("", "chat-template"),
    "ollama-256": ollama(SOUND_MODELFILE + "PARAMETER num_ctx 256", "prompt-truncated", only=["length"]),
    "ollama-run": ollama(SOUND_MODELFILE, "early-stop", only=["limits"]),
    "ollama-new": ollama(SOUND_MODELFILE, "parameter-ignored", {"OLLAMA_NEW_ENGINE": "1"}, only=["parameters"]),
    "python-server": python_server("repetition-penalty"),
    "python-server-stream": python_server("stream-mismatch", only=["streams"]),
    "python-server-batching": python_server("batching", only=["concurrency"]),
    "lookup": transformers("float32", expect="eos-ignored", python="transformers-4", prompt_lookup_num_tokens=10),
}

SETUPS = HEALTHY | FAULTY
