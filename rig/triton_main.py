"""Triton's real HTTP front end, with models that pass their tensors on to a stand-in. Runs under its interpreter."""

import json
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

_TYPES = {"BYTES": bytes, "BOOL": np.bool_, "INT32": np.int32, "UINT64": np.uint64, "FP32": np.float32}


def call(url: str, body: Any = None) -> str:
    with build_opener(ProxyHandler({})).open(url, None if body is None else json.dumps(body).encode()) as response:
        return response.read().decode()


def relay(model: str, outputs: dict[str, Any], decoupled: bool) -> Callable[[list[Any]], Any]:
    def responses(requests: list[Any]) -> Iterator[list[dict[str, np.ndarray]]]:
        body = {name: plain(tensor) for name, tensor in requests[0].items()}
        for event in call(f"{model}/generate_stream", body).split("\n\n")[:-1]:
            values = json.loads(event.removeprefix("data: "))
            yield [{name: tensor_of(values.get(name, outputs[name]()), outputs[name]) for name in outputs}]

    return responses if decoupled else lambda requests: next(responses(requests))


def plain(tensor: np.ndarray) -> Any:
    values = [value.decode() if isinstance(value, bytes) else value for value in tensor.flatten().tolist()]
    return values[0] if len(values) == 1 else values


def tensor_of(value: Any, kind: Any) -> np.ndarray:
    return np.array([value.encode() if isinstance(value, str) else value], dtype=object if kind is bytes else kind)


def main(backend: str, port: str) -> None:
    # Triton's Python backend must load this interpreter's libpython, not another build that the system has.
    libraries = (sysconfig.get_config_var("LIBDIR"), os.environ.get("LD_LIBRARY_PATH"))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    config = TritonConfig(http_address="127.0.0.1", http_port=int(port), allow_grpc=False, allow_metrics=False)
    with Triton(config=config) as triton:
        for entry in json.loads(call(f"{backend}/v2/repository/index", {})):
            model = f"{backend}/v2/models/{entry['name']}"
            about = json.loads(call(model))
            optional = {each["name"]: each["optional"] for each in json.loads(call(f"{model}/config"))["input"]}
            policy = json.loads(call(f"{backend}/v2/models/tensorrt_llm/config"))["model_transaction_policy"]
            inputs, outputs = (
                [
                    Tensor(tuple(each["shape"]), _TYPES[each["datatype"]], each["name"], optional.get(each["name"]))
                    for each in about[side]
                ]
                for side in ("inputs", "outputs")
            )
            infer = relay(model, {tensor.name: tensor.dtype for tensor in outputs}, policy["decoupled"])
            triton.bind(entry["name"], infer, inputs, outputs, config=ModelConfig(batching=False, **policy))
        # Loaded last, so that it tells when the others are there.
        flag = [Tensor((1,), np.bool_, "flag")]
        triton.bind("ready", lambda requests: requests, flag, flag, config=ModelConfig(batching=False))
        triton.serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
