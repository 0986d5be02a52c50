"""Engines disagree on how to ask for greedy decoding and for no top-k."""

from gencheck.records.request import Request


def greedy_as_top_k(request: Request) -> Request:
    """For engines that reject a temperature of 0, or divide by it."""
    return request.but(temperature=None, top_k=1) if request.settings.temperature == 0 else request


def no_top_k_as(request: Request, off: int | None) -> Request:
    """`off` is the engine's value for no top-k, or None where the field has to be left out."""
    top_k = request.settings.top_k
    return request.but(top_k=off) if top_k is not None and top_k <= 0 else request
