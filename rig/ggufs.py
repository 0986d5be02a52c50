"""Makes GGUF files of the test models with llama.cpp's own converter and llama-quantize, and damages copies of them."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from rig.paths import DISTILGPT2, GPT2, HOME, SMOLLM, converter, llama_cpp_program, model_folder, require

_USUAL_LAYERS = {"nan": [1], "zeroed": [7], "swapped": [4, 9]}
_LAST_MATRICES = {"attention": ["attn_output.weight"], "mlp": ["ffn_down.weight", "ffn_down_exps.weight"]}
# Where a block of each type keeps its float16 scales, in bytes.
_SCALES = {"Q8_0": (0, 2), "Q5_0": (0, 2), "Q4_0": (0, 2), "Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210)}


def gguf_file(quantisation: str = "Q8_0", damage: str = "", model: str = SMOLLM) -> Path:
    """The path of the file, which is built on first use.

    `damage` is no-stop, unpermuted, nan, zeroed, heads or swapped, with any layers after it, as in swapped.2.11. One
    block is scaled by so many thousandths with mlp.7.1500 or attention.7.0.
    """
    path = HOME / "gguf" / f"{model.split('/')[-1]}{'-' + damage if damage else ''}-{quantisation}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # Tests run in several processes.
        if not path.exists():
            _build(draft := path.with_suffix(".draft"), quantisation, damage, model)
            draft.rename(path)
    return path


def projector_file(model: str, precision: str = "f16", **changes: float | list[float]) -> Path:
    """The vision tower, for --mmproj. `changes` are other values for clip.vision.* keys, such as image_mean."""
    suffix = "".join(f"-{name}-{value}".replace(" ", "") for name, value in changes.items())
    path = HOME / "gguf" / f"mmproj-{model.split('/')[-1]}{suffix}-{precision}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            if changes:
                shutil.copyfile(projector_file(model, precision), draft := path.with_suffix(".draft"))
                set_vision_keys(draft, **changes)
            else:
                _convert(model, draft := path.with_suffix(".draft"), "--mmproj", "--outtype", precision)
            draft.rename(path)
    return path


def set_vision_keys(path: Path, **changes: float | list[float]) -> None:
    reader = gguf.GGUFReader(path, "r+")
    for name, value in changes.items():
        field = reader.fields[f"clip.vision.{name}"]
        for place, number in zip(field.data, value if isinstance(value, list) else [value], strict=True):
            field.parts[place][0] = number
    reader.data.flush()


def _build(draft: Path, quantisation: str, damage: str, model: str) -> None:
    if damage:
        shutil.copyfile(gguf_file(quantisation, model=model), draft)
        _damage(draft, *damage.split("."))
    elif quantisation == "f16":
        _convert(model, draft, "--outtype", "f16")
    else:
        _run(llama_cpp_program("llama-quantize"), gguf_file("f16", model=model), draft, quantisation)


def _run(*command: str | Path) -> None:
    require(Path(command[0]))
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-3000:]}")


def _convert(model: str, path: Path, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = model_folder(model)
        if model in (
            GPT2,
            DISTILGPT2,
        ):  # They hold attention masks, which the converter rejects and transformers drops.
            from transformers import AutoModelForCausalLM

            AutoModelForCausalLM.from_pretrained(folder).save_pretrained(scratch)
            for file in folder.glob("*.json"):
                shutil.copyfile(file, Path(scratch, file.name))
            folder = Path(scratch)
        with FileLock(HOME / "converter.lock"):
            script = converter()
        _run(sys.executable, script, folder, *flags, "--outfile", path)


def _damage(path: Path, kind: str, *layers: str) -> None:
    if kind == "no-stop":  # llama.cpp also knows end tokens by name, so another id alone would not do.
        path.write_bytes(path.read_bytes().replace(b"<|im_end|>", b"<|im_fin|>"))
    reader = gguf.GGUFReader(path, "r+")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    blocks = [f"blk.{layer}." for layer in layers or _USUAL_LAYERS.get(kind, [])]
    if kind == "no-stop":
        reader.fields["tokenizer.ggml.eos_token_id"].parts[-1][0] = 0
    elif kind == "nan":
        tensors[blocks[0] + "attn_norm.weight"][3] = np.nan
    elif kind == "zeroed":
        tensors[blocks[0] + "ffn_down.weight"][:] = 0
    elif kind in _LAST_MATRICES:
        name = next(name for name in _LAST_MATRICES[kind] if blocks[0] + name in tensors)
        _scale(next(tensor for tensor in reader.tensors if tensor.name == blocks[0] + name), int(layers[1]) / 1000)
    elif kind == "swapped":
        for name in [name for name in tensors if name.startswith(blocks[0])]:
            first, second = tensors[name], tensors[name.replace(*blocks)]
            first[:], second[:] = second.copy(), first.copy()
    elif kind == "heads":  # Each key goes with another head's values, in this layer and the one before.
        for rows in (tensors[f"blk.{int(layers[0]) - back}.attn_v.weight"] for back in (0, 1)):
            rows[:] = np.roll(rows, len(rows) // 3, axis=0)
    elif kind == "unpermuted":
        for ending, field in (("attn_q.weight", "head_count"), ("attn_k.weight", "head_count_kv")):
            heads = reader.fields[f"{reader.fields['general.architecture'].contents()}.attention.{field}"].contents()
            starts = tuple(blocks or ["blk."])
            for rows in (values for n, values in tensors.items() if n.startswith(starts) and n.endswith(ending)):
                rows[:] = rows.reshape(heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
    else:
        raise ValueError(f"there is no damage named {kind}")
    reader.data.flush()


def _scale(tensor: gguf.ReaderTensor, factor: float) -> None:
    if tensor.tensor_type.name not in _SCALES:
        tensor.data[:] *= factor
        return
    blocks = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
    scales = blocks[:, slice(*_SCALES[tensor.tensor_type.name])]
    scales[:] = (scales.copy().view(np.float16) * np.float16(factor)).view(np.uint8)
