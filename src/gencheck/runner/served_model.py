"""From what an engine says that it serves: the model's files on this machine, and the precision that they declare."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gencheck.checks.served_file import checkpoint_folder, served_file
from gencheck.engines.opening import opened
from gencheck.engines.transport import is_on_this_machine
from gencheck.model.gguf_declarations import is_read_here
from gencheck.model.gguf_file import is_gguf, read_gguf
from gencheck.model.gguf_tokenizer import tokenizer_of
from gencheck.model.hub import ADAPTER_CONFIG, cached_folder, cached_models, download_size, has_weights, is_path
from gencheck.model.quantisation import quantisation_in
from gencheck.options import Options
from gencheck.records.background import in_background
from gencheck.records.engine_info import EngineInfo, names_in_metadata
from gencheck.records.errors import GencheckError
from gencheck.records.events import Listener
from gencheck.records.files import read_json
from gencheck.records.precision import Precision

# Endings that say how a model was stored, and not which model it is.
_FORMAT = re.compile(
    r"(?:[-_. :](?:latest|gguf|awq|gptq|fp8|dynamic|mxfp4|nvfp4|int[48]|[48]bit|bnb|mlx|ud"
    r"|b?fp?(?:16|32)|w\da\d+|i?q\d\w*))+$",
    re.I,
)
_HUB_NAME = re.compile(r"(?:^|/)([\w.-]+/[\w.-]+)(?::\w+)?$", re.ASCII)
_TAG = re.compile(r"[\w.-]{1,80}|[\w./-]{1,200}:[\w.-]{1,80}")
_HUB_SECONDS = 5


class Download(NamedTuple):
    name: str
    size: int


def declared_precision(engine: EngineInfo) -> Precision | None:
    """An engine finds the quantisation in the checkpoint, and computes in 16 bits unless it was told otherwise."""
    if engine.precision == "bf16" and (file := served_file(engine)):  # Its size does not tell the 16-bit types apart.
        return file.precision
    folder = checkpoint_folder(engine, engine.checkpoint)
    if engine.precision or not folder or not (folder / "config.json").is_file():
        return engine.precision
    if quantisation := quantisation_in(folder):
        return quantisation.precision
    return None if engine.quantisation else engine.dtype or "bf16"


def model_on_this_machine(engine: EngineInfo) -> str | None:
    """None if its names point to several models: a fine-tune's file often keeps its parent's name."""
    cached = {model: {_plain(alias) for alias in aliases} for model, aliases in cached_models().items()}
    found = set()
    for name in _names(engine):
        if _is_usable(checkpoint_folder(engine, name)):
            found.add(name)
        # Another owner's checkpoint of the same name may be a fine-tune, unless it is a quantised copy.
        elif name != engine.checkpoint or is_path(name) or _FORMAT.search(name):
            alike = [model for model, aliases in cached.items() if _plain(name) in aliases]
            found |= {model for model in alike if _is_usable(cached_folder(model), quantised=False)}
    return found.pop() if len(found) == 1 else None


def file_as_the_model(engine: EngineInfo) -> str | None:
    """If its header is known to say all that the reference needs."""
    with suppress(GencheckError):
        if (file := served_file(engine)) and is_read_here(file) and tokenizer_of(file):
            return str(file.path)
    return None


def with_ollama_tag(target: object, options: Options) -> Options:
    """A tag as --model says which of Ollama's models is meant. Its file is then found as any engine's is."""
    name, is_url = options.model or "", isinstance(target, str) and target.startswith(("http://", "https://"))
    if not is_url or not _TAG.fullmatch(name) or options.launch or options.served_name or options.baseline:
        return options
    if Path(name).exists() or cached_folder(name) or is_gguf(name):
        return options
    tagged = replace(options, model=None, served_name=name)
    with suppress(GencheckError), opened(target, tagged.for_engine, None, Listener()) as engine:
        return tagged if engine.info.kind == "ollama" else options
    return options


def model_to_download(engine: EngineInfo) -> Download | None:
    names = (
        _FORMAT.sub("", match[1])
        for name in _names(engine)
        if not name.startswith(("/", ".", "~")) and (match := _HUB_NAME.search(name))
    )
    own = [engine.checkpoint] if engine.checkpoint and not (is_path(engine.checkpoint) or engine.has_adapter) else []
    for name in list(dict.fromkeys([*own, *names]))[:2]:
        with suppress(TimeoutError):
            if size := in_background(lambda name=name: download_size(name)).result(_HUB_SECONDS):  # type: ignore[misc]
                return Download(name, size)
    return None


def _names(engine: EngineInfo) -> list[str]:
    """The surest first. The served name comes last, since whoever starts a server chooses it freely."""
    if engine.has_adapter:
        return []
    if engine.checkpoint and (
        not is_path(engine.checkpoint) or _is_usable(checkpoint_folder(engine, engine.checkpoint))
    ):
        return [engine.checkpoint]
    names = [engine.checkpoint, *engine.model_names]
    if engine.weight_file and is_on_this_machine(engine.target):
        with suppress(GencheckError):
            names += names_in_metadata(read_gguf(Path(engine.weight_file)).metadata)
    # Ollama's tags leave "instruct" out, and so look like the base model's name.
    is_telling = engine.kind != "ollama" or "/" in (engine.served_name or "")
    return list(filter(None, [*names, engine.weight_file, engine.served_name if is_telling else None]))


def _is_usable(folder: Path | None, *, quantised: bool = True) -> bool:
    if not folder:
        return False
    if not (folder / "config.json").is_file():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        return isinstance(base, str) and bool(found := cached_folder(base)) and found != folder and _is_usable(found)
    quantisation = quantisation_in(folder)
    can_load = not quantisation or (quantised and quantisation.can_be_read)
    return can_load and has_weights(folder)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", _FORMAT.sub("", name.rstrip("/").rpartition("/")[2])).lower()
