"""Writes tests/data/quantised: a tiny model in each format, by that format's own tool, and what the tool makes of it.

rig/install-environments.sh quantisers, then that environment's python rig/write_quantised.py [NAME...]
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).parent.parent / "tests" / "data" / "quantised"
TOKENS = torch.arange(3, 64, 5)[None]
_GROUP = 32
_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 2}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 32}


def _model(kind: str = "llama", **settings: int) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=64, num_key_value_heads=1, initializer_range=0.1, **_SHAPE, **settings
    )
    return AutoModelForCausalLM.from_config(config).to(torch.bfloat16).float().eval()


def _linears(model: Any) -> dict[str, torch.nn.Linear]:
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def _part_of(package: str, module: str) -> Any:
    """Without the package's own start-up, which needs an old transformers."""
    if package not in sys.modules:
        sys.modules[package] = module_from_spec(find_spec(package))
    return import_module(f"{package}.{module}")


def _ranges(groups: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = ((groups.amax(-1) - groups.amin(-1)) / (2**bits - 2)).half().float()
    return scales, (-groups.amin(-1) / scales).ceil().clamp(1, 2**bits - 1)


def _clamped(weight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, bits: int) -> torch.Tensor:
    return weight.clamp(-zeros * scales, (2**bits - 1 - zeros) * scales)


def _with_layers(folder: Path, config: dict[str, Any], packed: Callable[[torch.nn.Linear], Any]) -> torch.Tensor:
    """Each layer is packed by the tool, which then also multiplies by it."""
    model = _model()
    model.config.save_pretrained(folder)
    tensors = {name: each.clone().half() for name, each in model.state_dict().items() if "_proj" not in name}
    for name, linear in _linears(model).items():
        layer = packed(linear)
        tensors |= {f"{name}.{part}": each.contiguous() for part, each in layer.state_dict().items()}
        linear.weight.data = layer(torch.eye(linear.in_features).half()[None])[0].T.float()
    save_file(tensors, folder / "model.safetensors")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    return model(TOKENS).logits[0]


def awq(folder: Path) -> torch.Tensor:
    def packed(linear: torch.nn.Linear) -> Any:
        scales, zeros = _ranges(linear.weight.unflatten(1, (-1, _GROUP)), 4)
        linear.weight.data = _clamped(linear.weight, *(t.repeat_interleave(_GROUP, 1) for t in (scales, zeros)), 4)
        kind = _part_of("awq", "modules.linear.gemm").WQLinear_GEMM
        return kind.from_linear(linear, 4, _GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())

    return _with_layers(folder, {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm"}, packed)


def gptq(bits: int, folder: Path) -> torch.Tensor:
    def packed(linear: torch.nn.Linear) -> Any:
        order = torch.randperm(linear.in_features)  # As with desc_act.
        groups = order.argsort() // _GROUP
        scales, zeros = _ranges(linear.weight[:, order].unflatten(1, (-1, _GROUP)), bits)
        linear.weight.data = _clamped(linear.weight, scales[:, groups], zeros[:, groups], bits)
        kind = _part_of("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear
        layer = kind(bits, _GROUP, linear.in_features, linear.out_features, False)
        layer.pack(linear.half(), scales, zeros, groups.int())
        return layer

    return _with_layers(folder, {"quant_method": "gptq", "bits": bits, "group_size": _GROUP, "desc_act": True}, packed)


def mlx(bits: int, folder: Path, kind: str = "llama", **settings: int) -> torch.Tensor:
    import mlx.core as mx
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    with tempfile.TemporaryDirectory() as source:
        _model(kind, **settings).save_pretrained(source)
        further = {"rope_theta": 10_000.0, "num_experts": settings.get("num_experts")}
        model, config = quantize_model(*load_model(Path(source), model_config=further), _GROUP, bits)
        logits = np.array(model(mx.array(TOKENS.numpy())))[0]
        save_model(folder, model)
    save_config({name: value for name, value in config.items() if value is not None}, folder / "config.json")
    return torch.from_numpy(logits)


def compressed(preset: str, folder: Path) -> torch.Tensor:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, plain, scheme = _model(), _model(), preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = _GROUP
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for name, linear in _linears(model).items():
        groups = linear.weight.unflatten(1, (-1, scheme.weights.group_size or linear.in_features))
        if (whole := getattr(linear, "weight_global_scale", None)) is not None:
            whole.copy_(generate_gparam(groups.min(), groups.max()))
            linear.input_global_scale.fill_(1)
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, whole)
        linear.weight_scale.copy_(scales)
        linear.weight_zero_point.copy_(zeros)
        rounded = fake_quantize(linear.weight, linear.weight_scale, zeros, scheme.weights, global_scale=whole)
        plain.get_submodule(name).weight.copy_(rounded)
    (compressor := ModelCompressor.from_pretrained_model(model)).compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return plain(TOKENS).logits[0]


def modelopt(recipe: str, folder: Path) -> torch.Tensor:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, plain = _model().to(torch.bfloat16), _model()
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, getattr(mtq, recipe), lambda each: each(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    saved = load_file(folder / "model.safetensors")
    for name, linear in _linears(plain).items():
        codes, scale, second = (saved.get(f"{name}.weight{each}") for each in ("", "_scale", "_scale_2"))
        kind = FP8QTensor if second is None else NVFP4QTensor
        stored = kind(linear.weight.shape, torch.float32, codes)
        further = {} if second is None else {"double_scale": second, "block_sizes": {-1: 16}}
        linear.weight.copy_(stored.dequantize(torch.float32, scale=scale, **further))
    return plain(TOKENS).logits[0]


WRITERS: dict[str, Callable[[Path], torch.Tensor]] = {
    "awq": awq,
    **{f"gptq-{bits}": partial(gptq, bits) for bits in (3, 4, 8)},
    **{f"mlx-{bits}": partial(mlx, bits) for bits in (4, 6)},
    "mlx-experts": partial(mlx, 4, kind="qwen3_moe", **_EXPERTS),
    **{f"compressed-{each.lower()}": partial(compressed, each) for each in ("W4A16_ASYM", "FP8_DYNAMIC", "NVFP4")},
    "modelopt-fp8": partial(modelopt, "FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, "NVFP4_DEFAULT_CFG"),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or WRITERS:
        shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
        folder.mkdir(parents=True)
        np.save(folder / "logits.npy", WRITERS[name](folder).numpy())
        for extra in ("generation_config.json", "model.safetensors.index.json"):
            (folder / extra).unlink(missing_ok=True)
