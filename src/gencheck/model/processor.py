"""The model's own processor, which turns a rendered chat and its images into token ids and pixel values."""

import hashlib
import json
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gencheck.model.hub import quieten_libraries
from gencheck.model.image_files import NEEDS_PILLOW, UnusableImage, has_pillow, open_image
from gencheck.model.vocabulary import Vocabulary
from gencheck.records.errors import first_line
from gencheck.records.image import ImageChange, ProcessorInput

if TYPE_CHECKING:
    from PIL.Image import Image

_KEPT_PIXEL_VALUES, _KEPT_PROMPTS = 12, 256


class Processor:
    """Nothing is loaded until an image needs it."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, *, trust_remote_code: bool) -> None:
        self._folder, self._vocabulary, self._trusts = folder, vocabulary, trust_remote_code
        self.inputs = lru_cache(_KEPT_PIXEL_VALUES)(self._inputs)
        self.digest = lru_cache(_KEPT_PROMPTS)(self._digest)
        self.image_key = lru_cache(_KEPT_PROMPTS)(_image_key)
        self.ids = lru_cache(_KEPT_PROMPTS)(self._ids)

    @cached_property
    def _loaded(self) -> Any:
        """The processor, or why there is none."""
        if not has_pillow():
            return NEEDS_PILLOW
        quieten_libraries()
        try:
            processor = self._class().from_pretrained(self._folder, trust_remote_code=self._trusts)
        except Exception as error:
            return f"transformers cannot load the model's processor ({first_line(error, 120)})"
        return processor if hasattr(processor, "image_processor") else "the model's files have no image processor"

    def _class(self) -> Any:
        """Without its part for video, which alone needs torchvision."""
        from transformers import PROCESSOR_MAPPING, AutoConfig, AutoProcessor

        config = AutoConfig.from_pretrained(self._folder, trust_remote_code=self._trusts)
        own = PROCESSOR_MAPPING.get(type(config), None)
        *parts, last = own.get_attributes() if hasattr(own, "get_attributes") else [None]
        if last != "video_processor" or find_spec("torchvision"):
            return AutoProcessor
        return type(own.__name__, (own,), {"get_attributes": classmethod(lambda _: parts)})

    @property
    def why_unusable(self) -> str | None:
        return self._loaded if isinstance(self._loaded, str) else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """As in preprocessor_config.json, with transformers' defaults."""
        return dict(json.loads(self._loaded.image_processor.to_json_string()))

    @property
    def has_a_free_grid(self) -> bool:
        """True if it gives each image a grid of patches near the image's own shape, as Qwen-VL's does."""
        return "image_grid_thw" in self._loaded.image_processor.model_input_names and "patch_size" in self.settings

    def image(self, url: str, change: ImageChange) -> "Image":
        """As the processor gets it."""
        from gencheck.model.image_edits import LETTERBOXED, edited, letterboxed

        image = edited(open_image(url), change.edits)
        if LETTERBOXED not in change.edits:
            return image
        _, rows, columns = self._loaded.image_processor(images=[image], **_settings_in(change))["image_grid_thw"][0]
        own = self.settings | _settings_in(change)
        return letterboxed(
            image, (int(columns) * own["patch_size"], int(rows) * own["patch_size"]), own.get("resample")
        )

    def _inputs(self, given: ProcessorInput) -> dict[str, Any]:
        """The arguments of the model's forward pass, as tensors."""
        if self.why_unusable:
            raise UnusableImage(
                f"The image cannot be replayed, since {self.why_unusable}.", "image" if has_pillow() else "no-pillow"
            )
        try:
            images, settings = [self.image(url, given.change) for url in given.urls], _settings_in(given.change)
            inputs = self._loaded(
                text=[given.text], images=[images], add_special_tokens=False, return_tensors="pt", **settings
            )
        except UnusableImage:
            raise
        except Exception as error:
            problem = f"The model's processor does not take this chat or its images ({first_line(error, 120)})"
            raise UnusableImage(f"{problem}; try another image.", "image") from None
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    def size_of(self, given: ProcessorInput) -> int:
        """The number of pixel values."""
        return sum(int(values.numel()) for values in self._pixels(given))

    def _pixels(self, given: ProcessorInput) -> list[Any]:
        tensors = (values for values in self.inputs(given).values() if hasattr(values, "is_floating_point"))
        return [values for values in tensors if values.is_floating_point()]

    def _digest(self, given: ProcessorInput) -> tuple[bytes, ...]:
        return tuple(hashlib.sha256(values.contiguous().numpy()).digest() for values in self._pixels(given))

    def _ids(self, given: ProcessorInput) -> tuple[int, ...]:
        ids, vocabulary = self.inputs(given)["input_ids"][0].tolist(), self._vocabulary
        # The processor has AutoTokenizer's split, which may not be that of tokenizer.json. It may also add tokens.
        return tuple(vocabulary.encode(vocabulary.decode(ids)) if max(ids) < vocabulary.size else ids)


def _image_key(url: str, change: ImageChange) -> object:
    """The same for two files that give the same pixels."""
    from gencheck.model.image_edits import LETTERBOXED, edited

    image = edited(open_image(url), change.edits)
    pixels = image.size, hashlib.sha256(image.tobytes()).digest()
    return pixels, LETTERBOXED in change.edits, change.settings, change.rounding


def _settings_in(change: ImageChange) -> dict[str, Any]:
    return {name: json.loads(value) for name, value in change.settings}
