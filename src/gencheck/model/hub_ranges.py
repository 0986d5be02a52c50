"""Parts of a model's safetensors files, read from Hugging Face by range requests."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np

from gencheck.model.hub import SAFETENSORS, files_on_the_hub
from gencheck.model.safetensors_header import StoredTensor, tensors_in
from gencheck.records.errors import GencheckError, first_line

REQUESTS_AT_ONCE = 8
_PARTIAL_CONTENT = 206


class RemoteFile:
    def __init__(self, model: str, file: str) -> None:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        # The hub limits its own requests, and not those to the store that it sends us to. That one gets no token.
        self._model, self._url = model, get_hf_file_metadata(url := hf_hub_url(model, file)).location
        self._headers = build_hf_headers(token=None if urlsplit(self._url)[:2] == urlsplit(url)[:2] else False)

    def read(self, start: int, size: int) -> np.ndarray:
        from huggingface_hub.utils import http_stream_backoff

        headers = self._headers | {"Range": f"bytes={start}-{start + size - 1}"}
        try:
            with http_stream_backoff("GET", self._url, headers=headers, follow_redirects=True, timeout=60) as response:
                # Any other answer may be the whole file.
                if response.status_code != _PARTIAL_CONTENT or len(content := response.read()) != size:
                    raise ValueError(f"a range request got status {response.status_code}")
                return np.frombuffer(content, np.uint8).copy()
        except Exception as error:
            raise _cannot_read(self._model, error) from None


def tensors_on_the_hub(model: str) -> dict[str, StoredTensor]:
    def of_file(name: str) -> dict[str, StoredTensor]:
        return tensors_in(RemoteFile(model, name).read)

    try:
        if not (files := list(files_on_the_hub(model, [SAFETENSORS]))):
            raise ValueError("it has no safetensors files")
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return {key: tensor for tensors in pool.map(of_file, files) for key, tensor in tensors.items()}
    except GencheckError:
        raise
    except Exception as error:
        raise _cannot_read(model, error) from None


def _cannot_read(model: str, error: Exception) -> GencheckError:
    return GencheckError(
        f"Cannot read parts of {model} from Hugging Face ({first_line(error, 80).partition('?')[0]}); "
        f"check the network and HF_TOKEN, or fetch it with hf download {model}."
    )
