"""What a checkpoint's `quantization_config` declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gencheck.records.errors import GencheckError
from gencheck.records.files import read_json
from gencheck.records.precision import Precision, precision_of_scheme


@dataclass(frozen=True)
class Quantisation:
    method: str
    precision: Precision | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None
    """The model that it was made from, if the checkpoint says."""

    def refusal(self, name: str) -> GencheckError:
        step = "pip install compressed-tensors, or " * (self.method == "compressed-tensors")
        source = f"{self.source}, which" if self.source else "the model that"
        return GencheckError(
            f"{name} is quantised with {self.method}, which transformers cannot dequantise here; {step}give {source} "
            f"it was made from as --model, with --precision {self.precision or 'BITS'} and no --weights."
        )


def quantisation_in(folder: Path) -> Quantisation | None:
    config = read_json(file) if (file := folder / "config.json").is_file() else None
    if not isinstance(config, dict):
        return None
    declared = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not isinstance(declared, Mapping):
        return None
    method = str(declared.get("quant_method") or declared.get("quant_algo") or "an unnamed method")
    source = config.get("_name_or_path")
    is_a_hub_name = isinstance(source, str) and source.count("/") == 1 and not source.startswith((".", "/", "~"))
    return Quantisation(method, precision_of_scheme(declared), declared, source if is_a_hub_name else None)
