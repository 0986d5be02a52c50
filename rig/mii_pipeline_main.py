"""Runs a script under MII's interpreter, with `mii.pipeline` working on a CPU and on loopback only."""

import runpy
import sys

import mii.api
import torch
import zmq
from mii_main import LOOPBACK, CpuEngine


def main() -> None:
    torch.cuda.synchronize = lambda: None
    bind = zmq.Socket.bind
    zmq.Socket.bind = lambda self, address: bind(self, f"tcp://{LOOPBACK}:*")
    mii.api.load_model = lambda config: CpuEngine(config.model_name_or_path)
    runpy.run_path(sys.argv[1], run_name="__main__")


if __name__ == "__main__":
    main()
