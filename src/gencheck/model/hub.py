"""Finds a model's files: in a folder, in the local cache, or on Hugging Face."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from gencheck.records.errors import GencheckError, first_line
from gencheck.records.events import Listener

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model")
_WEIGHT_FORMATS = ("*.safetensors", "pytorch_model*.bin")
_OTHER_LAYOUTS = ["*/*", "consolidated*"]


def quieten_libraries() -> None:
    """gencheck reports its own progress and problems, and sends no telemetry."""
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS", "TRANSFORMERS_NO_ADVISORY_WARNINGS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def small_files_folder(name: str) -> Path:
    """A folder that holds the model's configuration and tokenizer, but not necessarily its weights."""
    path = Path(name).expanduser()
    if path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
        folder = path
    else:
        folder = _download(name, _SMALL_FILES)
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a model folder"
        raise GencheckError(f"{name} {problem}; give a Hugging Face name, a transformers folder or a GGUF file.")
    return folder


def has_weights(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in _WEIGHT_FORMATS)


def require_weights(name: str) -> None:
    """For --weights, before the engine is asked anything."""
    path = Path(name).expanduser()
    if not (path.is_file() or any(path.glob("*.safetensors"))):
        raise GencheckError(f"{name} holds no weights; give --weights a GGUF file or a folder of safetensors files.")


def weights_folder(name: str, folder: Path, listener: Listener) -> Path:
    if folder == Path(name).expanduser():
        if has_weights(folder):
            return folder
        raise GencheckError(f"{name} holds no weights; add its safetensors files, or give its Hugging Face name.")
    for pattern in _WEIGHT_FORMATS:
        if not has_weights(folder):
            _announce_download(name, pattern, folder, listener)
        if has_weights(folder := _download(name, [pattern])):
            return folder
    raise GencheckError(f"{name} has no weights that transformers loads; give the model that it was made from.")


def _announce_download(name: str, pattern: str, folder: Path, listener: Listener) -> None:
    from huggingface_hub import snapshot_download

    try:
        files = snapshot_download(name, allow_patterns=[pattern], ignore_patterns=_OTHER_LAYOUTS, dry_run=True)
    except Exception:  # The download itself says what is wrong.
        return
    size = sum(file.file_size or 0 for file in files if file.will_download)
    if size > shutil.disk_usage(folder).free:
        raise GencheckError(f"{name} needs {size / 1e9:.0f} GB of disk; free some, move HF_HOME, or use --reference.")
    if size:
        listener.note(f"Downloading {size / 1e9:.1f} GB of weights: about {size / 50e6 / 60:.1f} min at 50 MB/s.")


def _download(name: str, patterns: Sequence[str]) -> Path:
    quieten_libraries()
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=_OTHER_LAYOUTS))
    except errors.GatedRepoError:
        raise GencheckError(f"{name} is gated; accept its terms on huggingface.co and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise GencheckError(
            f"There is no model {name}; check the spelling, set HF_TOKEN if it is private, or give a folder."
        ) from None
    except Exception as error:
        raise GencheckError(
            f"Cannot download {name} ({first_line(error.__cause__ or error, 80)}); "
            "check the name, the network and HF_TOKEN, or give a folder."
        ) from None
