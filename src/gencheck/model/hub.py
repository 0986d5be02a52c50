"""Finds a model's files: in a folder, in the local cache, or on Hugging Face."""

import logging
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from gencheck.records.errors import GencheckError, NoSuchModel, first_line
from gencheck.records.events import Listener, duration
from gencheck.records.files import read_json
from gencheck.records.miniature import Recipe

ADAPTER_CONFIG = "adapter_config.json"

MISTRAL_TOKENIZERS = ("tekken.json", "tokenizer.model.v*")
_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", *MISTRAL_TOKENIZERS)
SAFETENSORS = "*.safetensors"
_WEIGHT_FORMATS = (SAFETENSORS, "pytorch_model*.bin")
_OWN_CODE = ("*.py", "*.tiktoken")
_OTHER_LAYOUT = "consolidated*"
_DOWNLOADS_AT_ONCE, _DOWNLOADED_UNASKED = 8, 2e9


def quieten_libraries() -> None:
    """gencheck reports its own progress and problems, and sends no telemetry."""
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS", "TRANSFORMERS_NO_ADVISORY_WARNINGS"):
        os.environ.setdefault(name, "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def small_files_folder(name: str, *, with_code: bool = False) -> Path:
    """A folder that holds the model's configuration and tokenizer, but not necessarily its weights."""
    path = Path(name).expanduser()
    folder = path if is_path(name) else _download(name, (*_SMALL_FILES, *_OWN_CODE * with_code))
    if not (folder / "config.json").is_file() and not (folder / ADAPTER_CONFIG).is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a model folder"
        raise NoSuchModel(f"{name} {problem}; give a Hugging Face name, a transformers folder or a GGUF file.")
    return folder


def is_path(name: str) -> bool:
    return os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1  # noqa: PTH110 - never raises


def cached_folder(name: str) -> Path | None:
    """A model's folder if it is on this machine, with its weights or without. It asks no server."""
    from huggingface_hub import errors, try_to_load_from_cache

    for marker in ("config.json", ADAPTER_CONFIG):
        with suppress(errors.HFValidationError, OSError, ValueError, RuntimeError):
            file = Path(name).expanduser() / marker if is_path(name) else try_to_load_from_cache(name, marker)
            if isinstance(file, str | Path) and Path(file).is_file():
                return Path(file).parent
    return None


def cached_models() -> dict[str, list[str]]:
    """Each model in the cache, with its name and its revision. A converter names a GGUF file's model after either."""
    from huggingface_hub import constants

    names = (
        folder.name.removeprefix("models--").replace("--", "/")
        for folder in Path(constants.HF_HUB_CACHE).glob("models--*")
    )
    return {name: [name, folder.name] for name in names if (folder := cached_folder(name))}


def has_weights(folder: Path) -> bool:
    return any(_has_every_shard(folder, pattern) for pattern in _WEIGHT_FORMATS)


def size_of_weights(path: Path) -> int:
    """Of a file, or of those in a folder."""
    files = [path] if path.is_file() else [file for pattern in _WEIGHT_FORMATS for file in path.glob(pattern)]
    return sum(file.stat().st_size for file in files if file.is_file())


def _has_every_shard(folder: Path, pattern: str) -> bool:
    index = next(folder.glob(f"{pattern}.index.json"), None)
    if index and isinstance(listed := read_json(index), dict) and listed.get("weight_map"):
        return all((folder / shard).is_file() for shard in set(listed["weight_map"].values()))
    return any(folder.glob(pattern))


def adapter_weights(name: str) -> Path:
    return Path(name).expanduser() if is_path(name) else _download(name, ["adapter_model.safetensors"])


def require_weights(name: str) -> None:
    """For --weights, before the engine is asked anything."""
    path = Path(name).expanduser()
    if not (path.is_file() or any(path.glob("*.safetensors"))):
        raise GencheckError(f"{name} holds no weights; give --weights a GGUF file or a folder of safetensors files.")


def weights_folder(name: str, folder: Path, listener: Listener) -> Path:
    if has_weights(folder):
        return folder
    if folder == Path(name).expanduser():
        raise GencheckError(f"{name} holds no weights; add its safetensors files, or give its Hugging Face name.")
    for pattern in _WEIGHT_FORMATS:
        _announce_download(name, pattern, folder, listener)
        if has_weights(folder := _download(name, [pattern])):
            return folder
    raise GencheckError(f"{name} has no weights that transformers loads; give the model that it was made from.")


def download_size(name: str, pattern: str = SAFETENSORS) -> int | None:
    """The bytes of weights that this machine lacks. None if Hugging Face does not say."""
    try:
        sizes, folder = files_on_the_hub(name, [pattern]), cached_folder(name)
    except Exception:  # A download itself says what is wrong.
        return None
    return sum(size for file, size in sizes.items() if not (folder and (folder / file).is_file()))


def files_on_the_hub(name: str, patterns: Sequence[str]) -> dict[str, int]:
    quieten_libraries()
    from huggingface_hub import list_repo_tree

    sizes = {entry.path: entry.size for entry in list_repo_tree(name) if hasattr(entry, "size")}
    wanted = (file for file in sizes if any(fnmatch(file, pattern) for pattern in patterns))
    return {file: sizes[file] for file in wanted if not fnmatch(file, _OTHER_LAYOUT)}


def _announce_download(name: str, pattern: str, folder: Path, listener: Listener) -> None:
    size = download_size(name, pattern) or 0
    others = f"--reference or a miniature: {Recipe(source=name).command('miniature')}"
    if size > shutil.disk_usage(folder).free:
        raise GencheckError(f"{name} needs {size / 1e9:.0f} GB of disk; free some, move HF_HOME, or use {others}.")
    if size:
        listener.note(f"Downloading {size / 1e9:.1f} GB of weights: about {duration(size / 50e6)} at 50 MB/s.")
    if size > _DOWNLOADED_UNASKED and not listener.confirm("Go on?", unasked=True):
        raise GencheckError(f"{name} was not downloaded; give the engine's own file as --weights, or use {others}.")


def _download(name: str, patterns: Sequence[str]) -> Path:
    """File by file, as transformers does it. A mirror may serve a model's files and not the listing of its commit."""
    quieten_libraries()
    from huggingface_hub import errors, hf_hub_download

    try:
        files = list(files_on_the_hub(name, patterns))
        if not files:
            return cached_folder(name) or Path(name)
        folder = Path(hf_hub_download(name, files[0])).parent
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(lambda file: hf_hub_download(name, file, revision=folder.name), files[1:]))
        return folder
    except errors.GatedRepoError:
        raise GencheckError(f"{name} is gated; accept its terms on huggingface.co and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise NoSuchModel(
            f"There is no model {name}; check the spelling, set HF_TOKEN if it is private, or give a folder."
        ) from None
    except Exception as error:
        cached = cached_folder(name)  # Offline, what is there will do.
        if cached and any(next(cached.glob(pattern), None) for pattern in patterns):
            return cached
        raise GencheckError(
            f"Cannot download {name} ({first_line(error.__cause__ or error, 80)}); "
            "check the name, the network and HF_TOKEN, or give a folder."
        ) from None
