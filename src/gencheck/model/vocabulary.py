"""Text to tokens and back, from the model's tokenizer.json."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    moved = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + place): byte for place, byte in enumerate(moved)}


_BYTE_OF = _byte_level_alphabet()
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}
_NUMBERED = re.compile(r"token_id:(\d{1,9})")


def valid_text(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.size: int = tokenizer.get_vocab_size()
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[int, str] = {index: token.content for index, token in added.items()}
        self.special: frozenset[int] = frozenset(index for index, token in added.items() if token.special)
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._pieces: dict[int, bytes] = {}

    def id_of(self, token: str | None) -> int | None:
        return None if token is None else self.tokenizer.token_to_id(token)

    def id_printed_as(self, text: str) -> int | None:
        """The token that an engine's logprobs show by its text, its name in the vocabulary, or its number."""
        if numbered := _NUMBERED.fullmatch(text):
            return int(numbered[1])
        if not text or "\ufffd" in (text := valid_text(text)):
            return None
        name = "".join(map(_CHARACTER_OF.__getitem__, text.encode())) if self._byte_level else text.replace(" ", "▁")
        found = map(self.id_of, (name, text, f"<0x{text.encode().hex().upper()}>"))
        return next((token for token in found if token is not None), None)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return self.tokenizer.encode(valid_text(text), add_special_tokens=add_special).ids

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other tokens: no space is put in front, and nothing is normalised."""
        return self._continuing.encode(valid_text(text), add_special_tokens=False).ids

    def piece(self, token: int) -> bytes:
        """The bytes that the token adds to a text."""
        if token not in self._pieces:
            self._pieces[token] = self._spell(token)
        return self._pieces[token]

    def decode(self, tokens: Iterable[int], *, keep_special: bool = True) -> str:
        shown = (token for token in tokens if keep_special or token not in self.special)
        return b"".join(map(self.piece, shown)).decode("utf-8", "replace")

    def altered(self, **parts: Any) -> "Vocabulary":
        """With other parts of tokenizer.json, such as `pre_tokenizer`."""
        return Vocabulary(Tokenizer.from_str(json.dumps(json.loads(self.tokenizer.to_str()) | parts)))

    def _spell(self, token: int) -> bytes:
        if token in self.added:
            return self.added[token].encode()
        name = (self.tokenizer.id_to_token(token) if 0 <= token < self.size else None) or ""
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[char]]) if char in _BYTE_OF else char.encode() for char in name)
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes([int(byte[1], 16)]) if byte else name.replace("▁", " ").encode()

    @cached_property
    def _continuing(self) -> Tokenizer:
        if self._byte_level and not self.tokenizer.normalizer and self.decode(self.encode("a")) == "a":
            return self.tokenizer
        layout = json.loads(self.tokenizer.to_str())
        for part in ("normalizer", "pre_tokenizer"):
            layout[part] = _without_prefix(layout[part])
        for token in layout["added_tokens"]:
            token.update(lstrip=False, rstrip=False, normalized=False)
        return Tokenizer.from_str(json.dumps(layout))


def _without_prefix(step: dict[str, Any] | None) -> dict[str, Any] | None:
    if step is None or step["type"] in ("Prepend", "Strip", "NFC", "NFKC", "Precompiled"):
        return None
    if step["type"] == "Sequence":
        key = "normalizers" if "normalizers" in step else "pretokenizers"
        return step | {key: [kept for inner in step[key] if (kept := _without_prefix(inner))]}
    off = {"add_prefix_space": False, "prepend_scheme": "never"}
    return step | {name: value for name, value in off.items() if name in step}
