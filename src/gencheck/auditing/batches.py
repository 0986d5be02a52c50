"""Saved replies in batches, so that memory stays flat."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from tempfile import SpooledTemporaryFile

from gencheck.records.exchange import Exchange

_READ_AT_ONCE, REPLAYED_AT_ONCE = 1000, 256
_MOST_BYTES_IN_MEMORY = 64 * 2**20


def in_their_order(exchanges: Iterable[Exchange]) -> Iterator[list[Exchange]]:
    rest = iter(exchanges)
    while batch := list(islice(rest, _READ_AT_ONCE)):
        yield batch


@contextmanager
def shuffled(exchanges: Iterable[Exchange]) -> Iterator[tuple[int, Iterator[list[Exchange]]]]:
    """The number of batches, and the batches. The first is a sample of the whole input, whatever its order."""
    with SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY) as spool:
        places = []
        for exchange in exchanges:
            places.append((_rank(exchange), spool.tell()))
            pickle.dump(exchange, spool)
        places.sort()

        def read(offset: int) -> Exchange:
            spool.seek(offset)
            return pickle.load(spool)

        starts = range(0, len(places), REPLAYED_AT_ONCE)
        yield (
            len(starts),
            ([read(offset) for _, offset in places[start : start + REPLAYED_AT_ONCE]] for start in starts),
        )


def _rank(exchange: Exchange) -> tuple[bool, bool, bytes]:
    """Those on which the noise can be measured come first."""
    request, reply = exchange.request, exchange.reply
    is_left_out = request.omitted or request.constrained or reply.tool_calls or exchange.is_redacted
    can_be_replayed = exchange.answered and request.has_prompt and not is_left_out
    digest = hashlib.blake2b(ascii(exchange.content).encode(), digest_size=8).digest()
    return not can_be_replayed, not exchange.greedy, digest
