"""Whole processes, interpreter start included, interleaved."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = {
    "python -c pass": [sys.executable, "-c", "pass"],
    "import loggers": [sys.executable, "-c", "import loggers"],
    "from loggers import Run": [sys.executable, "-c", "from loggers import Run"],
    "hookline --help": [Path(sys.executable).with_name("hookline"), "--help"],
}
ROUNDS = 15


def main():
    seconds = {name: [] for name in COMMANDS}
    for _ in range(ROUNDS):
        for name, command in COMMANDS.items():
            started = time.perf_counter()
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds[name].append(time.perf_counter() - started)
    for name, measured in seconds.items():
        print(f"{name:<25}{statistics.median(measured) * 1e3:5.0f} ms")


if __name__ == "__main__":
    main()
