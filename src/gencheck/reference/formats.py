"""The ways in which checkpoints store a quantised tensor as several others."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from gencheck.model.quantisation import Quantisation
from gencheck.records.errors import GencheckError
from gencheck.reference.rounding import E2M1
from gencheck.reference.stores import Store

Parts = dict[str, torch.Tensor]
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_WORD = 32


class Packed(NamedTuple):
    parts: Mapping[str, str]
    """From a part's ending to its stored name. The first part holds the codes."""
    unpack: Callable[[Parts], torch.Tensor]
    is_by_row: bool = False
    """Each row is made of the same row of each part."""


def packed_tensors(store: Store, quantisation: Quantisation) -> dict[str, Packed]:
    """Under the names that they would have unquantised. A format that is not known gives none."""
    return dict(each for name in store.types for each in _packed_in(store, name, quantisation))


def _packed_in(store: Store, name: str, quantisation: Quantisation) -> Iterator[tuple[str, Packed]]:
    method, config, kind = quantisation.method, quantisation.config, store.types[name]
    stem, _, ending = name.rpartition(".")

    def parts(*endings: str, start: str = f"{stem}.") -> dict[str, str]:
        return {each: start + each for each in endings if start + each in store.types}

    weight, scaled = f"{stem}.weight", parts("", "_scale_inv", "_scale", "_scale_2", start=name)
    if method == "compressed-tensors" and ending == "weight_scale":
        endings = ("_packed", "", "_scale", "_zero_point", "_shape", "_g_idx", "_global_scale")
        yield weight, Packed(parts(*(f"weight{each}" for each in endings)), _compressed(stem, config))
    elif method == "compressed-tensors":
        return
    elif ending == "qweight" and method == "awq" and str(config.get("version", "gemm")).lower() == "gemm":
        yield weight, Packed(parts("qweight", "qzeros", "scales"), _awq)
    elif ending == "qweight" and method == "gptq" and "qzeros" in parts("qzeros"):
        if (layout := config.get("checkpoint_format") or config.get("format") or "gptq") in ("gptq", "gptq_v2"):
            yield weight, Packed(parts("qweight", "qzeros", "scales", "g_idx"), partial(_gptq, int(layout == "gptq")))
    elif ending == "biases" and method == "mlx":
        own = config[stem] if isinstance(config.get(stem), Mapping) else config
        yield weight, Packed(parts("weight", "scales", "biases"), partial(_mlx, own["bits"]), is_by_row=True)
    elif name.endswith("_blocks") and method == "mxfp4":
        plain = name.removesuffix("_blocks")
        yield plain, Packed(parts("_blocks", "_scales", start=plain), _mxfp4, is_by_row=True)
    elif kind == "U8" and "_scale_2" in scaled and not parts("pre_quant_scale"):
        yield name, Packed(scaled, _nvfp4, is_by_row=True)
    elif kind.startswith("F8") and len(scaled) == 2 and "_scale" not in ending and not parts("pre_quant_scale"):
        unpack = partial(_fp8, config.get("weight_block_size"))
        yield name, Packed(scaled, unpack, is_by_row=len(store.shapes[name]) > 2)


def _codes(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Each row is a stream of bits, the lowest first."""
    packed = words.contiguous().view(torch.uint8)
    if not 8 % bits:
        return torch.stack([packed // 2**shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    starts = torch.arange(0, 8 * packed.shape[-1], bits, device=words.device)
    pairs = packed.int() | pad(packed[..., 1:], (0, 1)).int() << 8
    return pairs[..., starts // 8] >> (starts % 8).int() & 2**bits - 1


def _awq(parts: Parts) -> torch.Tensor:
    codes, zeros = (
        _codes(parts[name], 4).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for name in ("qweight", "qzeros")
    )
    groups = codes.unflatten(0, (len(zeros), -1)).float()
    return groups.sub_(zeros[:, None]).mul_(parts["scales"][:, None]).flatten(0, 1).T


def _gptq(zero_offset: int, parts: Parts) -> torch.Tensor:
    """The first version stores each zero point less 1."""
    scales = parts["scales"]
    bits = _WORD * parts["qzeros"].shape[1] // scales.shape[1]
    codes, zeros = _codes(parts["qweight"].T, bits).float(), _codes(parts["qzeros"], bits).float() + zero_offset
    in_order = torch.arange(codes.shape[1], device=codes.device) * len(scales) // codes.shape[1]
    groups = parts.get("g_idx", in_order).long()
    return codes.sub_(zeros[groups].T).mul_(scales[groups].T)


def _mlx(bits: int, parts: Parts) -> torch.Tensor:
    groups = _codes(parts["weight"], bits).unflatten(-1, (parts["scales"].shape[-1], -1)).float()
    return groups.mul_(parts["scales"][..., None]).add_(parts["biases"][..., None]).flatten(-2)


def _mxfp4(parts: Parts) -> torch.Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(parts["_blocks"], parts["_scales"], dtype=torch.float32)


def _nvfp4(parts: Parts) -> torch.Tensor:
    levels = torch.tensor([*E2M1, *(-level for level in E2M1)], device=parts[""].device)
    groups = levels[_codes(parts[""], 4).int()].unflatten(-1, (parts["_scale"].shape[-1], -1))
    return groups.mul_(parts["_scale"].float()[..., None] * parts["_scale_2"]).flatten(-2)


def _fp8(block: list[int] | None, parts: Parts) -> torch.Tensor:
    """One scale for the tensor, for each row or for each block. The last blocks may be smaller."""
    values, scales = (part.float() for part in parts.values())
    if list(parts.values())[1].dtype == torch.uint8:
        scales = torch.exp2(scales - 127)
    scales = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    for axis in (-2, -1):
        if 1 < scales.shape[axis] < values.shape[axis]:
            size = block[axis] if block else math.ceil(values.shape[axis] / scales.shape[axis])
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, values.shape[axis])
    return values.mul_(scales)


def _compressed(module: str, config: Mapping[str, Any]) -> Callable[[Parts], torch.Tensor]:
    try:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.utils.match import match_name
    except ImportError:
        raise GencheckError(
            "This checkpoint needs the compressed-tensors package; run pip install 'gencheck[compressed-tensors]'."
        ) from None

    def unpack(parts: Parts) -> torch.Tensor:
        groups = list(config["config_groups"].values())
        by_name = [group for group in groups if any(match_name(module, target) for target in group["targets"])]
        by_class = [group for group in groups if any(target.isidentifier() for target in group["targets"])]
        scheme = QuantizationScheme.model_validate((by_name or by_class)[0])
        compressor = BaseCompressor.get_value_from_registry(scheme.format or config["format"])
        return compressor.decompress(parts, scheme)["weight"]

    return unpack
