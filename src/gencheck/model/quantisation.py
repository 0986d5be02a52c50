"""What a checkpoint's `quantization_config` declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gencheck.records.errors import GencheckError
from gencheck.records.files import read_json
from gencheck.records.precision import Precision, precision_of_scheme

_READ_HERE = ("fp8", "mxfp4", "awq", "gptq", "compressed-tensors", "modelopt", "mlx")


@dataclass(frozen=True)
class Quantisation:
    method: str
    precision: Precision | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    """The model that it was made from, if the checkpoint says."""

    @property
    def activations(self) -> str:
        """How an engine may round the input of each product: `bf16`, `fp8`, or `fp4`."""
        groups = [group for group in (self.config.get("config_groups") or {}).values() if isinstance(group, Mapping)]
        bits = {(group.get("input_activations") or {}).get("num_bits") for group in groups}
        algorithm = str(self.config.get("quant_algo")).lower()
        if 4 in bits or algorithm in ("nvfp4", "mxfp4", "mixed_precision"):
            return "fp4"
        return "fp8" if 8 in bits or self.precision == "fp8" or "a8" in algorithm else "bf16"

    @property
    def can_be_read(self) -> bool:
        """By its method. Some variants of these cannot."""
        lacks_its_package = self.method == "compressed-tensors" and not find_spec("compressed_tensors")
        return self.method in _READ_HERE and not lacks_its_package

    def refusal(self, name: str) -> GencheckError:
        source = f"{self.source}, which" if self.source else "the model that"
        return GencheckError(
            f"{name} is quantised with {self.method}, in a form that gencheck cannot read; give {source} "
            f"it was made from as --model, with --precision {self.precision or 'BITS'} and no --weights."
        )


def quantisation_in(folder: Path) -> Quantisation | None:
    config = _object_in(folder / "config.json")
    declared = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if isinstance(by_mlx := config.get("quantization"), Mapping) and "bits" in by_mlx:
        declared = {**by_mlx, "quant_method": "mlx"}
    elif not declared and isinstance(older := _object_in(folder / "hf_quant_config.json").get("quantization"), Mapping):
        declared = older if older.get("quant_algo") else None
    if not isinstance(declared, Mapping):
        return None
    method = str(declared.get("quant_method") or ("modelopt" if declared.get("quant_algo") else "an unnamed method"))
    source = config.get("_name_or_path")
    is_a_hub_name = isinstance(source, str) and source.count("/") == 1 and not source.startswith((".", "/", "~"))
    return Quantisation(method, precision_of_scheme(declared), declared, source if is_a_hub_name else None)


def _object_in(file: Path) -> dict[str, Any]:
    content = read_json(file) if file.is_file() else None
    return content if isinstance(content, dict) else {}
