"""An engine that plays a baseline back, with noise and faults. It proves how baselines are walked, not accuracy."""

import math
import random
from pathlib import Path

from gencheck.engines.base import Engine
from gencheck.records.baseline import load_baseline
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply

RECORDED = Path(__file__).parent / "data" / "formats" / "baseline-1.json"
_OWN_WAY = (
    "and then some other plausible words follow here, which a model might write after going its own way from that "
    "point onward without any trouble at all, since nobody checks them against anything that was recorded in this "
    "file today or later on when we look at it again"
)
WORDS = [f" {word}".encode() for word in _OWN_WAY.split()]


class Playback(Engine):
    """`spoil` takes the request and the reply's pieces, and gives other pieces or a whole Reply."""

    def __init__(
        self, noise=0.0, spoil=None, *, takes=("prompt", "messages"), off_path=WORDS, stops=True, says_why=True, seed=0
    ):
        self.info = EngineInfo(target="playback", offers={"native": [*takes, "temperature", "max_tokens"]})
        self.baseline, self.spoil = load_baseline(RECORDED), spoil or (lambda request, pieces: pieces)
        self.noise, self.off_path, self.stops, self.says_why, self.seed = noise, off_path, stops, says_why, seed

    def generate(self, request):
        limit = request.settings.max_tokens
        pieces, has_ended = self._pieces(request)
        if isinstance(spoilt := self.spoil(request, pieces[:limit]), Reply):
            return spoilt
        reason = "stop" if has_ended and len(pieces) < limit else "length"
        return Reply(text=b"".join(spoilt).decode("utf-8", "replace"), finish_reason=reason if self.says_why else None)

    def _piece(self, token):
        return self.baseline.pieces[token].encode("latin-1")

    def _place(self, request):
        for path in self.baseline.paths:
            text = path.prompt.encode()
            for row, token in enumerate(path.ids):
                if request.messages == path.messages if request.messages else text == request.prompt.encode():
                    return path, row
                text += self._piece(token)
        return None, 0

    def _pieces(self, request):
        path, start = self._place(request)
        pieces = []
        for row in range(start, len(path.ids) if path else 0):
            draw = random.Random(f"{self.seed} {path.name} {row}")
            noisy = {
                token: logit / 100 - self.noise * math.log(-math.log(draw.random()))
                for token, logit in zip(path.top_ids[row], path.top_logits[row], strict=True)
                if self.stops or token not in self.baseline.end_tokens
            }
            if (token := max(noisy, key=noisy.get)) in self.baseline.end_tokens:
                return pieces, True
            pieces.append(self._piece(token))
            if token != path.ids[row]:
                break
        return pieces + (self.off_path * 64)[:64], False
