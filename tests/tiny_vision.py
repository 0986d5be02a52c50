"""Tiny random image-text models with their processors' files, and llama.cpp's conversions of them."""

import hashlib
import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from filelock import FileLock

from rig.paths import CONVERT_TINY, HOME, converter
from tests import families

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% if message.content is string %}"
    "{{ message.content }}{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}IMAGE{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FIRST_FREE_ID = 4
_TOWER = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
_SIGLIP = _TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 7,
    "vision_use_head": False,
}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 2}

# For each: its settings, its special tokens, what its template writes for an image, and its processor's settings.
FAMILIES = {
    "gemma3": (
        {"text": ("gemma3_text", families.GEMMA3), "vision_config": _SIGLIP, "mm_tokens_per_image": 16}
        | {"boi_token_index": 4, "eoi_token_index": 5, "image_token_index": 6, "initializer_range": 0.1},
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        "<start_of_image>",
        {"processor_class": "Gemma3Processor", "image_processor_type": "Gemma3ImageProcessor", "image_seq_length": 16}
        | {"size": {"height": 56, "width": 56}, **_HALVES},
    ),
    "qwen2_5_vl": (
        families.FAMILIES["qwen2_5_vl"][1]
        | {"vision_config": _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1]}}
        | {"vision_start_token_id": 4, "vision_end_token_id": 5, "image_token_id": 6, "video_token_id": 7},
        {"start": "<|vision_start|>", "end": "<|vision_end|>", "image": "<|image_pad|>", "video": "<|video_pad|>"},
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"processor_class": "Qwen2_5_VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
        | {"min_pixels": 8 * 28 * 28, "max_pixels": 1024 * 28 * 28}
        | {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
    ),
}


def _make(folder, family):
    from safetensors.torch import load_file, save_file

    settings, tokens, image, processor = FAMILIES[family]
    families.make_family(folder, family, settings)
    weights = {  # Under the names of the published checkpoints, which the converter needs.
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer, config = ((folder / name).read_text() for name in ("tokenizer.json", "tokenizer_config.json"))
    for old, new in zip(json.loads(tokenizer)["added_tokens"][_FIRST_FREE_ID:], tokens.values(), strict=False):
        tokenizer, config = (text.replace(json.dumps(old["content"]), json.dumps(new)) for text in (tokenizer, config))
    named = {name: token for name, token in tokens.items() if name.endswith("_token")}
    config = json.loads(config) | {"chat_template": _TEMPLATE.replace("IMAGE", image), "extra_special_tokens": named}
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer.json").write_text(tokenizer)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": config["chat_template"]}))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    own = {name: processor[name] for name in ("processor_class", "image_seq_length") if name in processor}
    (folder / "processor_config.json").write_text(json.dumps(own))
    return folder


@cache
def _home():
    import transformers

    recipe = b"".join(Path(file).read_bytes() for file in (__file__, families.__file__, CONVERT_TINY))
    home = HOME / "vision" / hashlib.sha256(recipe + transformers.__version__.encode()).hexdigest()[:12]
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(HOME / "converter.lock"):
        if not (done := home / "done").exists():
            folders = [_make(home / family, family) for family in FAMILIES]
            ran = subprocess.run([sys.executable, CONVERT_TINY, converter(), *folders], capture_output=True, text=True)
            assert ran.returncode == 0, ran.stderr[-3000:]
            done.touch()
    return home


def folder_of(family):
    return str(_home() / family)


def gguf_of(family):
    return _home() / f"{family}.gguf"


def projector_of(family):
    return _home() / f"{family}.mmproj.gguf"
