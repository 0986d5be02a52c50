"""Faults that released engines have in their ports, on miniatures. Each has a control: a sound release, or setting."""

import hashlib
import json
import shlex
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gencheck.engines.base import DEFAULT_TIMEOUT
from gencheck.engines.launching import launched
from gencheck.miniatures.making import make_miniature
from gencheck.miniatures.released import config_for
from gencheck.records.events import Listener
from gencheck.records.miniature import Recipe
from rig.paths import HOME
from rig.port_engines import Commands, llama_server, mlx_lm, ollama
from rig.setups import Setup


class Model(NamedTuple):
    kind: str
    changes: dict[str, Any]

    def but(self, **changes: Any) -> "Model":
        return Model(self.kind, self.changes | changes)

    def write_config(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config_for(self.kind) | self.changes))


class Port(NamedTuple):
    model: Model
    engine: Callable[[], Commands]
    cause: str | None = None
    params: Mapping[str, Any] = {}

    def setup(self, seed: int) -> Setup:
        """The miniature and its converted file stay, so that its replies can be judged again."""
        # Not named after its model: llama.cpp wants Phi-3's own tokens of a file with "phi3" in its name.
        folder = HOME / "miniatures" / _short_hash(self.model, seed)

        @contextmanager
        def start() -> Iterator[str]:
            if not folder.exists():
                self.model.write_config(source := folder.with_suffix(".source"))
                make_miniature(Recipe(source=str(source), seed=seed), folder, Listener())
            commands = self.engine()
            file = folder.with_suffix(f".{_short_hash(commands.get('prepare'))}.gguf")
            prepare, launch = (
                text.replace("{model}", str(folder)).replace("{file}", str(file))
                for text in (commands.get("prepare", ""), commands["launch"])
            )
            if prepare and not file.exists():
                subprocess.run(shlex.split(prepare), check=True, capture_output=True)
            with launched(launch, None, folder.with_suffix(".log"), DEFAULT_TIMEOUT) as url:
                yield url

        return Setup(start, HOME, "16 bits", self.cause, model=str(folder), params=dict(self.params))


def _short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:8]


def of_field(name: str) -> tuple[str, dict[str, Any]]:
    return "config-field", {"field": name}


def _scale_of(layer_type: str) -> tuple[str, dict[str, Any]]:
    return "rope-scale", {"layer_type": layer_type}


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_TRUNCATED = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": True}
_ALTERNATING = ["sliding_attention", "full_attention"]
_QWEN3 = Model("qwen3", {"rope_scaling": _YARN, "max_position_embeddings": 131072})
_GEMMA3 = Model("gemma3_text", {})
_GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
_DEEPSEEK = Model("deepseek_v3", {"num_hidden_layers": 4, "q_lora_rank": 1536} | _GROUPS)
_FALCON = Model("falcon_h1", {"num_hidden_layers": 4, "mamba_n_groups": 2})
_PHI3 = Model("phi3", {"num_hidden_layers": 8, "sliding_window": 32})
_GPT_OSS = Model("gpt_oss", {"num_hidden_layers": 6, "layer_types": _ALTERNATING * 3})
_QWEN3_MOE = Model("qwen3_moe", {"num_hidden_layers": 6, "norm_topk_prob": False})
_LFM2_MOE = Model(
    "lfm2_moe", {"num_hidden_layers": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"] * 2}
)
_OLD_MLX_LM = partial(mlx_lm, "mlx-lm-0.31.3")
WITH_TWO_FAULTS = Port(_LFM2_MOE, _OLD_MLX_LM)

FAULTS = {
    "Ollama 0.13.0 loses Gemma 3's RoPE factor": Port(_GEMMA3, partial(ollama, "0.13.0"), *_scale_of("full_attention")),
    "Ollama 0.12.0 scales Gemma 3's sliding layers": Port(
        _GEMMA3, partial(ollama, "0.12.0"), *_scale_of("sliding_attention")
    ),
    "Ollama 0.24.0 cancels YaRN's magnitude": Port(_QWEN3, ollama, *of_field("attention_factor")),
    "llama-server 6441 ignores groups of experts": Port(_DEEPSEEK, partial(llama_server, 6441), *of_field("n_group")),
    "llama-server 6191 mixes up recurrent groups": Port(
        _FALCON, partial(llama_server, 6191), "layer", {"part": "recurrent"}
    ),
    "llama-server ignores Phi-3's window": Port(_PHI3, llama_server, "attention-window", {"declared": 32}),
    "llama-server ignores Gemma 3's `layer_types`": Port(
        _GEMMA3.but(layer_types=_ALTERNATING * 17), llama_server, *of_field("layer_types")
    ),
    "llama-server ignores YaRN's `truncate`": Port(_GPT_OSS, llama_server, *of_field("truncate")),
    "llama-server ignores `norm_topk_prob`": Port(_QWEN3_MOE, llama_server, *of_field("norm_topk_prob")),
    "mlx-lm 0.31.3 routes LFM2's experts by softmax": Port(
        _LFM2_MOE.but(use_expert_bias=False), _OLD_MLX_LM, "layer", {"part": "router", "kind": "scoring"}
    ),
    "llama-server ignores StarCoder2's window": Port(
        Model("starcoder2", {"num_hidden_layers": 6}), llama_server, "attention-window", {"declared": 4096}
    ),
    "llama-server pairs Bamba's RoPE over the whole head": Port(Model("bamba", {}), llama_server, "rope-pairing"),
}
CONTROLS = {
    "Gemma 3 on Ollama 0.13.5": Port(_GEMMA3, partial(ollama, "0.13.5")),
    "Qwen 3 with YaRN on Ollama 0.12.5": Port(_QWEN3, partial(ollama, "0.12.5")),
    "DeepSeek-V3 on llama-server 6999": Port(_DEEPSEEK, partial(llama_server, 6999)),
    "Falcon-H1 on llama-server 6402": Port(_FALCON, partial(llama_server, 6402)),
    "Phi-3 with no window on llama-server": Port(_PHI3.but(sliding_window=None), llama_server),
    "Gemma 3 on llama-server": Port(_GEMMA3, llama_server),
    "gpt-oss with `truncate` on llama-server": Port(_GPT_OSS.but(rope_scaling=_TRUNCATED), llama_server),
    "Qwen3-MoE on llama-server": Port(_QWEN3_MOE.but(norm_topk_prob=True), llama_server),
    "LFM2-MoE on mlx-lm": Port(_LFM2_MOE, mlx_lm),
}
