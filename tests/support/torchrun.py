"""Starts distributed jobs, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def run_module(module, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": LOOPBACK}
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def torchrun(module, ranks, folder):
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return run_module("torch.distributed.run", folder, *options, "-m", module)
