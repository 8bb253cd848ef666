"""Extra memory and time to send a large checkpoint and to pull it back.

    python -m benchmarks.transfer [--gigabytes 2] [--stack]

Extra memory is the peak of the summed resident size of the process and its children, the courier among them,
less that peak for a 1 MB checkpoint. Time is a multiple of copying, syncing and hashing the file once.
"""

from __future__ import annotations

import argparse
import contextlib
import filecmp
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from pathlib import Path

import psutil

from loggers._util.digest import digest_path
from loggers._util.offline import OFFLINE_ENVIRONMENT

SEND = """
import sys, loggers
with loggers.Run("work", [sys.argv[1]]) as run:
    run.log_checkpoint("checkpoint", 1)
"""
PULL = "import loggers; loggers.pull_checkpoint('work', 'pulled', progress=False)"


def measure(code: str, backend: str, folder: Path, settings: dict[str, str]) -> tuple[float, float]:
    """Peak megabytes and seconds."""
    environment = os.environ | OFFLINE_ENVIRONMENT | settings | {"XDG_CONFIG_HOME": str(folder)}
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, "-c", code, backend], cwd=folder, env=environment)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(True)]))
        time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, code)
    return peak / 1e6, time.perf_counter() - started


def round_trip(backend: str, settings: dict[str, str], megabytes: int) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with (folder / "checkpoint").open("wb") as file:
            file.writelines(os.urandom(10**6) for _ in range(megabytes))
            os.fsync(file.fileno())
        started = time.perf_counter()
        shutil.copy(folder / "checkpoint", folder / "copy")
        with (folder / "copy").open("rb") as copy:
            os.fsync(copy.fileno())
        digest_path(folder / "copy")
        baseline = time.perf_counter() - started
        results = [measure(code, backend, folder, settings) for code in (SEND, PULL)]
        if not filecmp.cmp(folder / "checkpoint", folder / "pulled", shallow=False):
            raise SystemExit("the pulled file differs from the one that was sent")
        return [(peak, seconds / baseline) for peak, seconds in results]


def destinations(with_stack: bool) -> Generator[tuple[str, str, dict[str, str]], None, None]:
    yield "store, folder", "store", {"HOOKLINE_STORE": "store"}
    if with_stack:
        native = importlib.import_module("tests.support.native_stack")  # untyped, like all test code
        with tempfile.TemporaryDirectory() as folder:
            stack = native.NativeStack(Path(folder))
            try:
                stack.up("mlflow")
                yield "store, S3", "store", stack.settings("demo")
                yield "MLflow", "mlflow", stack.settings("demo")
            finally:
                stack.down()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--stack", action="store_true", help="S3 and MLflow too; run stack/install first")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    print(f"{'':14} {'up, MB':>8} {'down, MB':>9} {'up, time':>9} {'down, time':>11}")
    with contextlib.closing(destinations(options.stack)) as each:
        for label, backend, settings in each:
            small = round_trip(backend, settings, 1)
            (up, up_time), (down, down_time) = round_trip(backend, settings, int(options.gigabytes * 1000))
            up, down = up - small[0][0], down - small[1][0]
            print(f"{label:14} {up:8.0f} {down:9.0f} {up_time:8.1f}x {down_time:10.1f}x", flush=True)


if __name__ == "__main__":
    main()
