"""The faulty set-ups. Each draws its values from a random generator of its own."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.scoreboard.faults import Fault, ignored
from gencheck.records.run import Depth
from rig import image_faults, mined_ports, shipped_ports, tool_templates
from rig.known_setups import ADD_BOS, FAULTY, SOUND_MODELFILE
from rig.loopback import Body, gateway, proxy
from rig.paths import CONDA_FORGE, GPT2, GRANITE, SMOLLM, SMOLLM3, SMOLVLM, python_of
from rig.python_servers import transformers_serve
from rig.random_ggufs import DENSE_8B
from rig.setups import (
    Setup,
    behind,
    function,
    in_process,
    llama,
    ollama,
    overridden_temperature,
    penalty,
    python_server,
    random_8b,
    rope_base,
    rope_scale,
    transformers,
    vllm,
    without_a_reference,
)

_LAYERS = {SMOLLM: 30, GPT2: 12, GRANITE: 24}
_WITH_BOS = {"kv_overrides": {"tokenizer.ggml.add_bos_token": True}}
# llama-server would else set aside memory for the whole of a long context.
CONTEXT = ("-c", "8192")
# The length check goes just past Ollama's context, which at its default of 4,096 takes most of a run.
_SHORT = {"OLLAMA_CONTEXT_LENGTH": "1024"}


class Faulty(NamedTuple):
    setup: Setup
    faults: tuple[Fault, ...]
    depth: Depth = "standard"
    known: tuple[Fault, ...] = ()


def _one(setup: Setup, *, shipped: bool = False, **params: Any) -> Faulty:
    return Faulty(setup, (Fault(setup.expect or "", params, shipped=shipped),))


def _base(random: Random, low: float = 3.7, high: float = 4.7) -> float:
    return round(10 ** random.uniform(low, high), -2)


def _drawn(random: Random, low: float, high: float) -> float:
    return round(random.uniform(low, high), 2)


def _library_base(quantisation: str, value: float) -> Setup:
    return in_process(quantisation, {"rope_freq_base": value}, expect="rope-base", value=value)


def _library_scale(quantisation: str, value: float) -> Setup:
    return in_process(quantisation, {"rope_freq_scale": 1 / value}, expect="rope-scale", value=value)


def _yarn_and_shift(factor: float) -> Faulty:
    flags = ("-c", "256", "-np", "1", "--context-shift", "--rope-scaling", "yarn", "--rope-scale", str(factor))
    return _one(llama("Q8_0", *flags, expect="rope-scale", value=factor))._replace(known=(Fault("context-shift"),))


def _nan(random: Random, model: str = SMOLLM) -> dict[str, Any]:
    return {"damage": f"nan.{random.randrange(1, _LAYERS[model])}", "model": model}


def _swapped(random: Random, quantisation: str, model: str = SMOLLM) -> Faulty:
    first, second = sorted(random.sample(range(1, _LAYERS[model]), 2))
    damage = f"swapped.{first}.{second}"
    return _one(in_process(quantisation, damage=damage, expect="layer", model=model, sound_weights=True))


def _block(
    random: Random, quantisation: str, kind: str, model: str = SMOLLM, start: Callable[..., Setup] = llama
) -> Faulty:
    layer, part = random.randrange(_LAYERS[model]), random.choice(["attention", "mlp"])
    percent = random.randint(120, 200) * (kind == "scaled")
    part, damage = (
        ("attention", f"unpermuted.{layer}") if kind == "unpermuted" else (part, f"{part}.{layer}.{10 * percent}")
    )
    setup = start(quantisation, damage=damage, expect="layer", model=model, sound_weights=True)
    return _one(setup, layer=layer, part=part)


def _hidden(quantisation: str, **options: Any) -> Setup:
    return replace(behind(gateway, llama(quantisation, **options)), options=dict)


def _granite(quantisation: str, *flags: str, **options: Any) -> Setup:
    return llama(quantisation, *CONTEXT, *flags, **options)


def _field(model: str, key: str, field: str, value: float) -> Faulty:
    flags = "--override-kv", f"{key}={type(value).__name__}:{value}"
    return _one(llama("Q8_0", *CONTEXT, *flags, expect="config-field", value=value, model=model), field=field)


def _proxied(change: Callable[[Body], object], expect: str, model: str = SMOLLM, **options: Any) -> Setup:
    return behind(partial(proxy, change=change), llama("Q8_0", *CONTEXT, expect=expect, model=model, **options))


def _dropping(parameter: str, expect: str, check: str) -> Setup:
    return _proxied(lambda body: body.pop(parameter, None), expect, only=[check])


def _add_a_system_prompt(body: Body) -> None:
    if "messages" in body and body["messages"][0]["role"] != "system":
        body["messages"].insert(0, {"role": "system", "content": "Answer politely."})


def _images(change: image_faults.Change, expect: str, kind: str) -> Faulty:
    return _one(_proxied(change, expect, SMOLVLM, only=["images"]), kind=kind)


def _projector(random: Random, key: str) -> Faulty:
    values = {key: [round(0.5 + random.choice((-1, 1)) * random.uniform(0.1, 0.3), 2)] * 3}
    setup = llama("Q8_0", *CONTEXT, expect="image-preprocessing", model=SMOLVLM, projector=values, only=["images"])
    return _one(setup, kind="normalisation")


def _granite_without_tools() -> str:
    return tool_templates.granite_modelfile().replace("{{ json .Tools }}", "")


def _smollm3_without_a_reasoning_parser() -> Setup:
    engine = partial(llama, "Q4_K_M", *CONTEXT, "-np", "1", "--reasoning-format", "none", model=SMOLLM3)

    @contextmanager
    def start() -> Iterator[str]:
        with TemporaryDirectory() as folder:
            (template := Path(folder, "calls.jinja")).write_text(tool_templates.smollm3_jinja())
            with engine("--chat-template-file", str(template)).start() as url:
                yield url

    return replace(engine(max_memory=8 * 10**9, only=["tools", "reasoning"]), start=start)


def _on_vllm(expect: str, value: float, **config: Any) -> Faulty:
    return _one(vllm("--hf-overrides", json.dumps(config), expect=expect, value=value))


def _vllm_rope(expect: str, value: float, **parameters: Any) -> Faulty:
    name = "rope_theta" if expect == "rope-base" else "factor"
    return _on_vllm(
        expect, value, rope_parameters={"rope_type": "default", "rope_theta": 1e5, name: value} | parameters
    )


def _8b_with_a_base(random: Random) -> Faulty:
    base = round(DENSE_8B.rope_base * random.uniform(0.4, 0.7), -3)
    return _one(random_8b("--rope-freq-base", str(base), expect="rope-base", value=base))


def _quick(draw: Callable[[Random], Faulty], random: Random) -> Faulty:
    return draw(random)._replace(depth="quick")


def _port(port: shipped_ports.Port, random: Random) -> Faulty:
    return _one(port.setup(random.randrange(1000)), shipped=True, **port.params)


def _unaided(draw: Callable[[Random], Faulty], random: Random) -> Faulty:
    return (faulty := draw(random))._replace(setup=without_a_reference(faulty.setup))


Draw = Callable[[Random], Faulty]

_SHIPPED: dict[str, Draw] = {
    "llama-server 8646 Q8_0, `ignore_eos` has no effect": lambda _: _one(
        FAULTY["8646"], shipped=True, parameter="ignore_eos"
    ),
    "llama-server 9222 Q8_0, a top-level schema is ignored": lambda _: Faulty(
        llama("Q8_0", build=CONDA_FORGE, only=["structured"]), (ignored("response_format", shipped=True),)
    ),
    "llama-cpp-python's server": lambda _: Faulty(
        python_server("repetition-penalty", only=["streams", "concurrency"]),
        (
            Fault("repetition-penalty", name="default penalty", shipped=True),
            Fault("batching", name="a second request cuts a stream", shipped=True),
            Fault("stream-mismatch", name="streams drop characters", shipped=True),
        ),
    ),
    "Ollama, default penalty": lambda _: _one(FAULTY["ollama-penalty"], shipped=True),
    "Ollama, generic template": lambda _: _one(
        ollama("PARAMETER repeat_penalty 1.0", "chat-template", _SHORT), shipped=True
    ),
    "Ollama, a long prompt is cut": lambda _: _one(FAULTY["ollama-256"], shipped=True),
    "Ollama, a run of one token aborts": lambda _: _one(
        ollama(SOUND_MODELFILE, "early-stop", _SHORT, only=["limits"]), shipped=True
    ),
    "Ollama's new engine, penalties have no effect": lambda _: _one(
        ollama(SOUND_MODELFILE, "parameter-ignored", _SHORT | {"OLLAMA_NEW_ENGINE": "1"}, only=["parameters"]),
        shipped=True,
    ),
    "transformers 4.43.4, prompt lookup runs past the end": lambda _: _one(FAULTY["lookup"], shipped=True),
    # Its replies repeat a token or a few, which ones depending on the CPU. In float32 it writes what the model does.
    "GPT-2, CTranslate2 int8": lambda _: _one(function("ctranslate2", "int8", GPT2, "constant-token"), shipped=True),
    "Granite, llama-server Q8_0": lambda _: Faulty(
        _granite("Q8_0", model=GRANITE, only=["tools"]),
        (
            Fault("tool-call", name="a call stays in `content`", shipped=True),
            ignored("tool_choice", "a named `tool_choice` is ignored", shipped=True),
        ),
    ),
    "Granite, `transformers serve`, a call stays in `content`": lambda _: _one(
        Setup(
            lambda: transformers_serve(GRANITE),
            python_of("transformers-serve"),
            "float32",
            "tool-call",
            model=GRANITE,
            options={"only": ["tools"]}.copy,
        ),
        shipped=True,
    ),
    "SmolVLM, llama-server f16, a space before the image": lambda _: _one(
        llama("f16", *CONTEXT, expect="chat-template", model=SMOLVLM, only=["images"]), shipped=True, part="images"
    ),
    "SmolLM3, llama-server Q4_K_M": lambda _: Faulty(
        _smollm3_without_a_reasoning_parser(),
        (
            ignored("parallel_tool_calls", "`parallel_tool_calls` has no effect", shipped=True),
            Fault("reasoning", name="no reasoning parser"),
        ),
    ),
}

_OF_THE_FORWARD_PASS: dict[str, Draw] = {
    "llama-server 9222 Q8_0, a NaN": lambda r: _one(
        llama("Q8_0", expect="constant-token", build=CONDA_FORGE, sound_weights=True, **_nan(r))
    ),
    "llama-server Q8_0, a NaN that it swallows": lambda r: _one(llama("Q8_0", expect="weights", **_nan(r))),
    "GPT-2, llama-cpp-python Q4_0, a NaN": lambda r: _one(in_process("Q4_0", expect="weights", **_nan(r, GPT2))),
    "llama-server Q8_0, RoPE base": lambda r: _one(rope_base("Q8_0", _base(r))),
    "llama-server Q8_0, RoPE scale": lambda r: _one(rope_scale("Q8_0", _drawn(r, 1.2, 4))),
    "llama-server Q8_0, YaRN and a context shift": lambda r: _yarn_and_shift(_drawn(r, 2, 4)),
    "llama-server Q8_0, context shift": lambda _: _one(FAULTY["shift"]),
    "llama-server Q5_K_M behind a gateway, RoPE base": lambda r: _one(
        behind(gateway, rope_base("Q5_K_M", _base(r, 3.7, 4.4), precision="5"))
    ),
    "llama-cpp-python f16, RoPE base a little off": lambda r: _one(_library_base("f16", _base(r, 4.7, 4.88))),
    "llama-cpp-python Q8_0, RoPE base too high": lambda r: _one(_library_base("Q8_0", _base(r, 5.4, 6))),
    "llama-cpp-python Q4_0, RoPE base": lambda r: _one(_library_base("Q4_0", _base(r, 3.7, 4.2))),
    "llama-cpp-python Q4_K_M, RoPE base a little off": lambda r: _one(_library_base("Q4_K_M", _base(r, 4.4, 4.75))),
    "llama-cpp-python Q4_K_M, RoPE scale": lambda r: _one(_library_scale("Q4_K_M", _drawn(r, 1.2, 4))),
    "llama-cpp-python Q4_0, Q and K not interleaved": lambda _: _one(
        in_process("Q4_0", damage="unpermuted", expect="rope-pairing", sound_weights=True)
    ),
    "llama-cpp-python Q8_0, layers swapped": lambda r: _swapped(r, "Q8_0"),
    "GPT-2, llama-cpp-python f16, layers swapped": lambda r: _swapped(r, "f16", GPT2),
    "llama-cpp-python Q4_K_M, a block zeroed": lambda r: _block(r, "Q4_K_M", "zeroed", start=in_process),
    **{
        f"llama-server {weights}{where}, a block {kind}": partial(_block, quantisation=weights, kind=kind, start=start)
        for weights, where, start in (
            ("Q8_0", "", llama),
            ("Q4_K_M", "", llama),
            ("Q6_K", " behind a gateway", _hidden),
        )
        for kind in ("zeroed", "scaled", "unpermuted")
    },
    "GPT-2, llama-server Q8_0, a block zeroed": lambda r: _block(r, "Q8_0", "zeroed", GPT2),
    "GPT-2, llama-server Q8_0, a block scaled": lambda r: _block(r, "Q8_0", "scaled", GPT2),
    "vLLM, RoPE base": lambda r: _vllm_rope("rope-base", _base(r, 4.6, 4.9)),
    "vLLM, RoPE scale": lambda r: _vllm_rope("rope-scale", _drawn(r, 1.2, 4), rope_type="linear"),
    "vLLM, norm epsilon": lambda r: _on_vllm("config-field", (e := round(10 ** r.uniform(-3, -2), 4)), rms_norm_eps=e),
    "llama-server Q8_0, norm epsilon": lambda r: _field(
        SMOLLM, "llama.attention.layer_norm_rms_epsilon", "rms_norm_eps", round(10 ** r.uniform(-2.7, -2), 4)
    ),
}

_OF_LARGER_MODELS: dict[str, Draw] = {
    "Granite, llama-server Q8_0, a block scaled": lambda r: _block(r, "Q8_0", "scaled", GRANITE, _granite),
    "Granite, llama-server Q4_K_M, a block zeroed": lambda r: _block(r, "Q4_K_M", "zeroed", GRANITE, _granite),
    "Granite, llama-server Q8_0, experts per token": lambda r: _field(
        GRANITE, "granitemoe.expert_used_count", "num_experts_per_tok", r.randint(4, 7)
    ),
    "Granite, llama-server Q8_0, attention multiplier": lambda r: _field(
        GRANITE, "granitemoe.attention.scale", "attention_multiplier", round(r.uniform(1.3, 2) / 64, 4)
    ),
    "Granite, llama-server Q8_0, logit scale": lambda r: _field(
        GRANITE, "granitemoe.logit_scale", "logits_scaling", float(r.choice([2, 3, 4, 8, 10]))
    ),
    "Random 8B, llama-server Q4_K_M, RoPE base": _8b_with_a_base,
}

_OF_THE_PROMPT: dict[str, Draw] = {
    "llama-server Q8_0, no system prompt": lambda _: _one(llama("Q8_0", "--no-jinja", expect="chat-template")),
    "llama-server Q8_0, Gemma's template": lambda _: _one(FAULTY["gemma"]),
    "llama-server Q8_0, a proxy adds a system prompt": lambda _: _one(_proxied(_add_a_system_prompt, "chat-template")),
    "llama-cpp-python f16, extra BOS": lambda _: _one(in_process("f16", _WITH_BOS, expect="bos")),
    "llama-cpp-python Q4_K_M, no system prompt": lambda _: _one(
        in_process("Q4_K_M", {"chat_format": "chatml"}, expect="chat-template")
    ),
    "GPT-2, llama-server Q8_0, extra BOS": lambda _: _one(llama("Q8_0", *ADD_BOS, expect="bos", model=GPT2)),
    "Granite, Ollama, a template that leaves the tools out": lambda _: _one(
        ollama(_granite_without_tools, "chat-template", _SHORT, model=GRANITE, only=["tools"])
    ),
    "SmolVLM, llama-server Q8_0, image mean": lambda r: _projector(r, "image_mean"),
    "SmolVLM, llama-server Q8_0, image deviation": lambda r: _projector(r, "image_std"),
    "SmolVLM, llama-server Q8_0, a proxy swaps channels": lambda _: _images(
        image_faults.swap_channels, "image-preprocessing", "channel order"
    ),
    "SmolVLM, llama-server Q8_0, a proxy drops the image": lambda _: _images(
        image_faults.drop_images, "image-ignored", "dropped"
    ),
    "SmolVLM, llama-server Q8_0, a proxy repeats the last image": lambda _: _images(
        image_faults.repeating_the_last_image(), "image-ignored", "stale"
    ),
}

_OF_SAMPLING_AND_STOPPING: dict[str, Draw] = {
    "llama-server Q8_0, end of turn is no stop": lambda _: _one(FAULTY["no-stop"]),
    "llama-server Q8_0, end token masked": lambda _: _one(FAULTY["masked"]),
    "llama-server Q8_0, penalty": lambda r: _one(penalty("Q8_0", _drawn(r, 1.05, 1.3))),
    "GPT-2, llama-server Q8_0, penalty": lambda r: _one(penalty("Q8_0", _drawn(r, 1.05, 1.3), model=GPT2)),
    "llama-server Q8_0, a proxy changes the temperature": lambda r: _one(
        overridden_temperature(0.7, _drawn(r, 1.0, 1.3))
    ),
    "llama-server Q8_0, a proxy drops `stop`": lambda _: _one(_dropping("stop", "stop-string", "stops")),
    "llama-server Q8_0, a proxy drops `seed`": lambda _: _one(_dropping("seed", "parameter-ignored", "parameters")),
    "transformers float32, another end token": lambda _: _one(
        transformers("float32", expect="eos-ignored", eos_token_id=0)
    ),
    "CTranslate2 int8, a least length": lambda r: _one(
        function("ctranslate2", "int8", expect="eos-suppressed", min_length=r.randint(30, 60))
    ),
    "onnxruntime-genai fp32, penalty": lambda r: _one(
        function("onnxruntime-genai", "fp32", expect="repetition-penalty", repetition_penalty=_drawn(r, 1.05, 1.3))
    ),
    "OpenVINO int8, `ignore_eos`": lambda _: _one(function("openvino", "int8", expect="eos-ignored", ignore_eos=True)),
}

_OF_PORTS: dict[str, Draw] = {
    name: partial(_port, port) for name, port in (shipped_ports.FAULTS | mined_ports.FAULTS).items()
}

# `conform` has that depth, and a default run of a larger model takes from ten minutes to hours.
_QUICK: dict[str, Draw] = {name: partial(_quick, draw) for name, draw in (_OF_PORTS | _OF_LARGER_MODELS).items()}

_WITH_A_REFERENCE = _SHIPPED | _OF_THE_FORWARD_PASS | _OF_THE_PROMPT | _OF_SAMPLING_AND_STOPPING
# Those in which an engine contradicts itself, or writes broken text.
_SELF_EVIDENT = re.compile(r"`ignore_eos` has|'s server|default penalty|is cut|aborts|new engine|9222.*NaN|drops `")
_WITHOUT_A_REFERENCE: dict[str, Draw] = {
    f"{name}, with no reference": partial(_unaided, draw)
    for name, draw in _WITH_A_REFERENCE.items()
    if _SELF_EVIDENT.search(name)
}

FAULTY_SETUPS = _QUICK | _WITH_A_REFERENCE | _WITHOUT_A_REFERENCE
