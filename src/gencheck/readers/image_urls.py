"""Fetches the images that requests name by their URLs. It is used only with --fetch-images."""

from functools import lru_cache

import httpx2

from gencheck.records.image import MAX_IMAGE_BYTES, data_url
from gencheck.records.request import Request

_TIMEOUT, _KEPT = 30, 16


def with_images_fetched(request: Request) -> Request:
    """An image that cannot be had keeps its URL, and the ledger counts its reply."""
    urls = [_fetched(url) if url.lower().startswith(("http://", "https://")) else url for url in request.images]
    return request.with_images(urls) if urls else request


@lru_cache(_KEPT)
def _fetched(url: str) -> str:
    content = bytearray()
    try:
        with httpx2.stream("GET", url, timeout=_TIMEOUT, follow_redirects=True) as answer:
            for chunk in answer.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > MAX_IMAGE_BYTES:
                    return url
    except (httpx2.HTTPError, httpx2.InvalidURL):
        return url
    return data_url(bytes(content)) if content else url
