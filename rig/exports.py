"""Converts the test models for the libraries of rig/functions, each with its own converter."""

import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from rig.paths import HOME, model_folder, python_of


def exported(library: str, weights: str, model: str) -> Path:
    """The folder, which is written on first use. `weights` is the converter's own word for their type."""
    (folder := HOME / "models" / f"{Path(model).name}-{library}-{weights}").parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            shutil.rmtree(draft := Path(f"{folder}.draft"), ignore_errors=True)
            program, *arguments = _COMMANDS[library].split()
            filled = [word.format(source=model_folder(model), weights=weights, out=draft) for word in arguments]
            with Path(f"{folder}.log").open("w") as log:
                command = [python_of(library).with_name(program), *filled]
                subprocess.run(command, check=True, cwd=folder.parent, stdout=log, stderr=log)
            draft.rename(folder)
    return folder


_COMMANDS = {
    "ctranslate2": "ct2-transformers-converter --model {source} --quantization {weights} --output_dir {out} "
    "--copy_files tokenizer.json",
    "onnxruntime-genai": "python -m onnxruntime_genai.models.builder -i {source} -p {weights} -e cpu -o {out} "
    "--extra_options hf_token=false",
    "openvino": "optimum-cli export openvino -m {source} --task text-generation-with-past "
    "--weight-format {weights} {out}",
}
