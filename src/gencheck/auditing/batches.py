"""Saved replies in batches, so that memory stays flat."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from gencheck.records.batching import in_batches
from gencheck.records.exchange import Exchange

_READ_AT_ONCE, REPLAYED_AT_ONCE = 1000, 256
_BYTES_AT_ONCE, _BYTES_REPLAYED_AT_ONCE = 8 * 2**20, 64 * 2**20


class _Place(NamedTuple):
    rank: tuple[bool, bool, bytes]
    offset: int
    size: int


def in_their_order(exchanges: Iterable[Exchange]) -> Iterator[list[Exchange]]:
    return in_batches(exchanges, _READ_AT_ONCE, _BYTES_AT_ONCE)


@contextmanager
def shuffled(exchanges: Iterable[Exchange]) -> Iterator[tuple[int, Iterator[list[Exchange]]]]:
    """The number of batches, and the batches. The first is a sample of the whole input, whatever its order."""
    with SpooledTemporaryFile(_BYTES_AT_ONCE) as spool:
        places = []
        for exchange in exchanges:
            places.append(_Place(_rank(exchange), spool.tell(), exchange.size))
            pickle.dump(exchange, spool)
        places.sort()

        def read(offset: int) -> Exchange:
            spool.seek(offset)
            return pickle.load(spool)

        planned = list(in_batches(places, REPLAYED_AT_ONCE, _BYTES_REPLAYED_AT_ONCE))
        yield len(planned), ([read(place.offset) for place in batch] for batch in planned)


def _rank(exchange: Exchange) -> tuple[bool, bool, bytes]:
    """Those on which the noise can be measured come first."""
    request, reply = exchange.request, exchange.reply
    is_left_out = request.omitted or request.constrained or reply.tool_calls or exchange.is_redacted
    can_be_replayed = exchange.answered and request.has_prompt and not is_left_out
    digest = hashlib.blake2b(ascii(exchange.content).encode(), digest_size=8).digest()
    return not can_be_replayed, not exchange.greedy, digest
