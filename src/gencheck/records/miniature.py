"""The file that marks a folder as a miniature, and says how it was made."""

import shlex

from pydantic import Field

from gencheck.records.base import Record
from gencheck.records.errors import GencheckError

MARKER = "gencheck-miniature.json"
WIDTH, _WIDEST = 64, 8192


class Recipe(Record):
    source: str
    seed: int = 0
    width: int = WIDTH
    tokenizer: str | None = None

    def model_post_init(self, _: object) -> None:
        if self.width % WIDTH or not WIDTH <= self.width <= _WIDEST:
            raise GencheckError(f"There is no width {self.width}; give a multiple of {WIDTH}, up to {_WIDEST:,}.")

    def command(self, folder: str) -> str:
        changed = self.model_dump(exclude={"source"}, exclude_defaults=True)
        options = [word for name, value in changed.items() for word in (f"--{name}", str(value))]
        return shlex.join(["gencheck", "miniature", self.source, *options, "--out", folder])


class Miniature(Record):
    recipe: Recipe
    has_own_tokenizer: bool = True
    unseen: list[str] = Field(default_factory=list)
    """The fields of the config that hardly move its logits."""
