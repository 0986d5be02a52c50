"""Tokens to text, as it may be sent: whole characters, and nothing that could still become a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def add(self, piece: bytes) -> str:
        """The text that is now safe to send."""
        text = self._held + self._decoder.decode(piece)
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(places)]
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back. A character that the limit cut in two is left out."""
        held, self._held = self._held, ""
        return held
