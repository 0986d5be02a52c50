"""What DeepSpeed-MII's two servers share: one scheduler, and one stop token, given by name."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gencheck.engines.base import EngineOptions
from gencheck.engines.server import ServerEngine
from gencheck.engines.transport import Transport
from gencheck.records.engine_info import EngineInfo
from gencheck.records.exchange import Reply
from gencheck.records.request import Request

_REMEDIES = {
    "eos-ignored": 'Send "stop": "{token}". MII stops on the tokenizer\'s EOS alone; "stop" takes the name of a token '
    "and replaces it, and the servers pass on only one. With mii.pipeline, give them all: stop={end_tokens}.",
    "stop-string": 'MII\'s "stop" takes the name of one token, not text; cut the reply at the string yourself.',
    "rope-scale": "MII's own model code skips some kinds of rope_scaling, Phi-3's LongRoPE among them, and has no "
    "setting for it; serve a variant of the model that needs none, or use another engine.",
    "bos": "MII always adds the tokenizer's special tokens, also to a rendered chat; send the prompt without its BOS.",
    "top-p": 'Send "top_p": 1.0; MII\'s default is 0.9.',
    "stream-mismatch": "MII streams the token on which it stops; drop the last piece before the finish reason.",
    "batching": "Give requests that are in flight together the same keys, and the same number of stop entries.",
}


def mii_info(**facts: Any) -> EngineInfo:
    return EngineInfo(remedies=_REMEDIES, stops_on_text=False, takes_mixed_settings=False, **facts)


def stop_field(request: Request) -> dict[str, Any]:
    """A list cannot cross MII's gRPC link, so a single entry goes as a string."""
    names = (request.settings.stop_tokens or [])[:1] or request.settings.stop
    return {"stop": names[0] if len(names) == 1 else names} if names else {}


class MiiServer(ServerEngine):
    """Requests with different settings in one batch kill MII's generation thread for good, so they take turns."""

    def __init__(self, transport: Transport, options: EngineOptions) -> None:
        self._in_flight: list[object] = []
        self._landed = threading.Condition()
        super().__init__(transport, options)

    def generate(self, request: Request) -> Reply:
        batch = (request.but(max_tokens=None, seed=None).settings, request.extra)
        with self._turn_of(batch):
            # After a hang-up MII would go on generating, into the batch of the next request.
            return super().generate(request.but(abort_after=None))

    @contextmanager
    def _turn_of(self, batch: object) -> Iterator[None]:
        with self._landed:
            self._landed.wait_for(lambda: all(other == batch for other in self._in_flight))
            self._in_flight.append(batch)
        try:
            yield
        finally:
            with self._landed:
                self._in_flight.pop()
                self._landed.notify_all()
