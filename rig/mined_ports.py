"""Faults from the histories of engines, held out of development up to `d15c13d`, which the scoreboard measures.

Each cause was written down before gencheck saw its fault. A comment names the change that mended it, and gives
`rig.confirm_port`'s distance at seed 0: as declared; then with the fault put into transformers, or on the control.
"""

from functools import partial

from rig.port_engines import llama_server, mlx_lm, ollama
from rig.shipped_ports import Model, Port, of_field


def _three_to_one(kind: str) -> dict[str, object]:
    return {"num_hidden_layers": 4, "layer_types": [kind] * 3 + ["full_attention"]}


def _longrope(short: list[float], long: list[float], **others: float) -> dict[str, object]:
    return {"rope_scaling": {"type": "longrope", "short_factor": short, "long_factor": long} | others}


def _yarn(factor: float, original: int) -> dict[str, object]:
    scaling = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    return {"rope_scaling": scaling, "max_position_embeddings": int(factor * original)}


# No prompt reaches its window, past which mlx-lm 0.28.3 has a second fault.
_OLMO3 = Model("olmo3", _three_to_one("sliding_attention") | _yarn(8.0, 8192)).but(
    rope_theta=500000.0, sliding_window=65536
)
_SHORT, _LONG = [1 + n / 32 for n in range(48)], [round(64 ** (n / 47), 2) for n in range(48)]
_PHI3 = Model("phi3", _longrope(_SHORT, _LONG)).but(
    num_hidden_layers=4, sliding_window=262144, max_position_embeddings=131072
)
# Its short and long factors are the same, since mlx-lm takes the long ones throughout.
_MAGNITUDES = {"short_mscale": 1.243, "long_mscale": 1.243, "original_max_position_embeddings": 4096}
_PHIMOE = Model("phimoe", _longrope([1.0] * 64, [1.0] * 64, **_MAGNITUDES)).but(
    num_hidden_layers=4, attention_bias=True, lm_head_bias=True, rope_theta=10000.0
)
# Narrow already, as the next is: narrowing would lose its ratios of heads.
_NARROW = {"hidden_size": 64, "intermediate_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 16}
_MIMO = Model("mimo_v2_flash", _NARROW).but(
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=1,
    num_experts_per_tok=4,
    layer_types=["full_attention"] + ["sliding_attention"] * 3,
    mlp_layer_types=["dense"] + ["sparse"] * 3,
    # The released config's own keys, which mlx-lm reads.
    hybrid_layer_pattern=[0, 1, 1, 1],
    moe_layer_freq=[0, 1, 1, 1],
    add_swa_attention_sink_bias=True,
    add_full_attention_sink_bias=False,
    sliding_window_size=32768,  # Out of reach: transformers adds one to it, and mlx-lm does not.
    n_shared_experts=None,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    layernorm_epsilon=1e-5,
    partial_rotary_factor=0.334,
    rope_theta=5000000.0,
    swa_rope_theta=10000.0,
    swa_num_attention_heads=4,
    swa_num_key_value_heads=2,
    swa_head_dim=192,
    swa_v_head_dim=128,
)
# With few heads in the indexer, many of its scores would tie at zero.
_DEEPSEEK_V32 = Model("deepseek_v3", _NARROW).but(
    model_type="deepseek_v32",
    architectures=["DeepseekV32ForCausalLM"],
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    q_lora_rank=256,
    index_topk=2048,
    index_head_dim=128,
    index_n_heads=16,
)
_DEEPSEEK = Model("deepseek_v3", {"num_hidden_layers": 4, "n_routed_experts": 16})
_BIGCODE = Model("gpt_bigcode", {"n_layer": 4})
_QWEN3_NEXT = Model("qwen3_next", _three_to_one("linear_attention")).but(
    num_experts=16, num_experts_per_tok=4, rope_theta=1e7, max_position_embeddings=262144, full_attention_interval=4
)
_LFM2_MOE = Model("lfm2_moe", {"num_hidden_layers": 4, "num_dense_layers": 1}).but(
    layer_types=["conv", "full_attention"] * 2, routed_scaling_factor=2.5
)
# rnj-1 has this soft cap, base and window. No prompt reaches the window, which Ollama gets wrong too.
_GEMMA3 = Model("gemma3_text", {"num_hidden_layers": 6, "rope_scaling": None, "sliding_window": 32768}).but(
    layer_types=["sliding_attention"] * 5 + ["full_attention"]
)
_CAPPED, _LOW_BASE = _GEMMA3.but(final_logit_softcapping=30.0), _GEMMA3.but(rope_theta=10000.0)
_WINDOWED = _GEMMA3.but(sliding_window=512)
_QWEN3_MOE = Model("qwen3_moe", {"num_hidden_layers": 4} | _yarn(4.0, 32768))
# Its server repeats the last token of a reply that is cut short, in the logprobs and the usage but not in the text.
# Those from 0.22.2 to 0.27.1 are of less use: they answer a repeated prompt from a wrongly trimmed cache.
_MLX_LM_22 = partial(mlx_lm, "mlx-lm-0.22.0")
_MLX_LM_28, _MLX_LM_31 = partial(mlx_lm, "mlx-lm-0.28.3"), partial(mlx_lm, "mlx-lm-0.31.3")
_OLLAMA = partial(ollama, flash_attention=False)  # On a CPU, it drifts on long prompts.

FAULTS = {
    # mlx-lm#67. 0.20; 0.0000
    "mlx-lm 0.22.0 weighs DeepSeek-V3's experts by their bias": Port(
        _DEEPSEEK, _MLX_LM_22, "layer", {"part": "router", "kind": "biased-weights"}
    ),
    # mlx-lm#430. 1.69; 0.0007
    "mlx-lm 0.22.0 gives GPTBigCode no causal mask": Port(_BIGCODE, _MLX_LM_22, "unexplained"),
    # mlx-lm#628. 0.67; 0.0000
    "mlx-lm 0.28.3 gives OLMo 3's YaRN to the wrong layers": Port(_OLMO3, _MLX_LM_28, "rope-scale"),
    # mlx-lm#660, which #707 undid. 1.49; 0.0000
    "mlx-lm 0.28.3 takes LongRoPE's long factors for short prompts": Port(_PHI3, _MLX_LM_28, "rope-scale"),
    # Mended by 0.32.2. 2.27; 0.0000
    "mlx-lm 0.31.3 routes PhiMoE's experts without SparseMixer": Port(_PHIMOE, _MLX_LM_31, "layer", {"part": "router"}),
    # Mended by 0.32.2. 1.88; 0.0000
    "mlx-lm 0.31.3 ignores MiMo's `attention_value_scale`": Port(_MIMO, _MLX_LM_31, *of_field("attention_value_scale")),
    # mlx-lm#1431. 1.17; 0.0000, on a prompt of 3,000 tokens
    "mlx-lm 0.31.3 pairs RoPE wrongly in DeepSeek-V3.2's indexer": Port(_DEEPSEEK_V32, _MLX_LM_31, "rope-pairing"),
    # llama.cpp#19324. 0.83; 0.004, in decoding
    "llama-server 7880 decays Qwen3-Next's state wrongly": Port(
        _QWEN3_NEXT, partial(llama_server, 7880, "--no-mtp"), "layer", {"part": "recurrent"}
    ),
    # Not mended, and no released model is known to set it. 1.52; 0.0007
    "llama-server ignores LFM2's `routed_scaling_factor`": Port(
        _LFM2_MOE, llama_server, *of_field("routed_scaling_factor")
    ),
    # ollama#13354. 0.11; 0.006
    "Ollama 0.13.0 ignores Gemma 3's final soft cap": Port(
        _CAPPED, partial(_OLLAMA, "0.13.0"), *of_field("final_logit_softcapping")
    ),
    # ollama#13354. 0.42; 0.007
    "Ollama 0.13.0 ignores Gemma 3's `rope_theta`": Port(
        _LOW_BASE, partial(_OLLAMA, "0.13.0"), "rope-base", {"layer_type": "full_attention"}
    ),
    # ollama@6c833d5f8. 3.81; 0.0000, by `shortfall`
    "Ollama 0.12.5 takes Qwen3-MoE's YaRN for linear scaling": Port(
        _QWEN3_MOE, partial(_OLLAMA, "0.12.5"), "rope-scale"
    ),
    # ollama#16031 retired this runner. 0.059; 0.003, past the window
    "Ollama 0.24.0 makes Gemma 3's window a token too long": Port(
        _WINDOWED, _OLLAMA, "attention-window", {"declared": 512}
    ),
}
CONTROLS = {
    "DeepSeek-V3 on mlx-lm 0.28.3": Port(_DEEPSEEK, _MLX_LM_28),
    "GPTBigCode on mlx-lm 0.28.3": Port(_BIGCODE, _MLX_LM_28),
    "OLMo 3 on mlx-lm": Port(_OLMO3, mlx_lm),
    "Phi-3 with one set of LongRoPE factors on mlx-lm 0.28.3": Port(_PHI3.but(**_longrope(_LONG, _LONG)), _MLX_LM_28),
    "PhiMoE on mlx-lm": Port(_PHIMOE, mlx_lm),
    "MiMo on mlx-lm": Port(_MIMO, mlx_lm),
    "DeepSeek-V3.2 on mlx-lm": Port(_DEEPSEEK_V32, mlx_lm),
    "Qwen3-Next on llama-server 8646": Port(_QWEN3_NEXT, partial(llama_server, 8646, "--no-mtp")),
    "LFM2-MoE on llama-server": Port(_LFM2_MOE.but(routed_scaling_factor=1.0), llama_server),
    "Gemma 3 with a soft cap on Ollama 0.13.5": Port(_CAPPED, partial(_OLLAMA, "0.13.5")),
    "Gemma 3 with a base of 10,000 on Ollama 0.13.5": Port(_LOW_BASE, partial(_OLLAMA, "0.13.5")),
    "Qwen3-MoE with no YaRN on Ollama 0.12.5": Port(_QWEN3_MOE.but(rope_scaling=None), partial(_OLLAMA, "0.12.5")),
    "Gemma 3 with a window of 512 on llama-server": Port(_WINDOWED, llama_server),
}
