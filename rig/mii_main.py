"""MII's scheduler, gateway and OpenAI server with transformers as the forward pass. Runs under MII's interpreter."""

import os
import runpy
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import grpc
import mii
import torch
import zmq
from mii.backend.client import MIIClient
from mii.batching.ragged_batching import MIIAsyncPipeline
from mii.constants import TaskType
from mii.grpc_related.modelresponse_server import ModelResponse
from mii.grpc_related.proto.modelresponse_pb2_grpc import add_ModelResponseServicer_to_server
from mii.grpc_related.restful_gateway import RestfulGatewayThread
from mii.modeling.tokenizers import HFTokenizer
from transformers import AutoModelForCausalLM

LOOPBACK = "127.0.0.1"
ROOM = 10**6


class CpuEngine:
    """What MII's scheduler asks of DeepSpeed's inference engine, whose kernels need a GPU."""

    free_blocks = (ROOM,)
    _config = SimpleNamespace(state_manager=SimpleNamespace(max_ragged_sequence_count=64, max_ragged_batch_size=768))

    def __init__(self, model: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.caches: dict[int, Any] = {}

    @torch.no_grad()
    def put(self, uids: list[int], tokens: list[torch.Tensor], do_checks: bool) -> torch.Tensor:
        rows = []
        for uid, new in zip(uids, tokens, strict=True):
            output = self.model(new[None], past_key_values=self.caches.get(uid), use_cache=True)
            self.caches[uid] = output.past_key_values
            rows.append(output.logits[0, -1])
        return torch.stack(rows)

    def query(self, uid: int, tokens: int, blocks: int) -> tuple[int, int]:
        return tokens, 1

    def get_remaining_block_capacity(self, uid: int) -> int:
        return ROOM

    def flush(self, uid: int) -> None:
        self.caches.pop(uid, None)


class RestingPipeline(MIIAsyncPipeline):
    def generate(self) -> None:
        super().generate()
        if not self.scheduled_requests:  # MII spins when it has no work, which would take a whole core.
            time.sleep(0.005)


def serve_model(model: str, port: int, eos: str) -> None:
    torch.cuda.synchronize = lambda: None
    bind = zmq.Socket.bind
    zmq.Socket.bind = lambda self, address: bind(self, f"tcp://{LOOPBACK}:*")
    tokenizer, engine = HFTokenizer(model), CpuEngine(model)
    if eos:
        tokenizer.tokenizer.eos_token = eos
    limit = engine.model.config.max_position_embeddings
    config = SimpleNamespace(zmq_port_number=0, max_length=limit, sync_debug=False, profile_model_time=False)
    pipeline = RestingPipeline(inference_engine=engine, tokenizer=tokenizer, model_config=config)
    pipeline.start()
    server = grpc.server(ThreadPoolExecutor(32))
    add_ModelResponseServicer_to_server(ModelResponse(pipeline), server)
    server.add_insecure_port(f"{LOOPBACK}:{port}")
    server.start()
    server.wait_for_termination()


def serve_gateway(deployment: str, backend: int, port: int) -> None:
    config = SimpleNamespace(model_conf=SimpleNamespace(task=TaskType.TEXT_GENERATION), port_number=backend)
    mii.client = lambda name: MIIClient(config, LOOPBACK)
    RestfulGatewayThread(deployment, LOOPBACK, port, rest_procs=16).run()


def serve_openai(model: str, backend: int, port: int) -> None:
    sys.argv[1:] = ["--model", model, "--load-balancer", f"{LOOPBACK}:{backend}", "--host", LOOPBACK, f"--port={port}"]
    runpy.run_module("mii.entrypoints.openai_api_server", run_name="__main__")


def wait_for(port: int) -> None:
    while True:
        with socket.socket() as probe:
            if probe.connect_ex((LOOPBACK, port)) == 0:
                return
        if os.waitpid(-1, os.WNOHANG)[0]:
            sys.exit("A part of MII has ended.")
        time.sleep(0.1)


def main(model: str, deployment: str, *rest: str) -> None:
    backend, gateway, openai = map(int, rest[:3])
    # gRPC must not have started before a fork, and the gateway forks for each request.
    if os.fork() == 0:
        serve_model(model, backend, eos=rest[3])
    elif os.fork() == 0:
        serve_gateway(deployment, backend, gateway)
    else:
        wait_for(backend)
        wait_for(gateway)
        serve_openai(model, backend, openai)


if __name__ == "__main__":
    main(*sys.argv[1:])
