"""The wait in `close` after a run of a minute, with every 3 ms step sent to four healthy trackers.

python -m benchmarks.closing [SECONDS]
"""

import sys
import time
from pathlib import Path

from benchmarks.common import new_database, rows, scratch, verify
from benchmarks.peer_loggers import real_step
from loggers import MlflowBackend, Run, StoreBackend, pull_checkpoint


def main(seconds=60.0):
    with scratch() as root:
        uri, train, work = new_database(root), real_step(), rows(1000)
        run = Run(
            root / "ours",
            ["tensorboard", MlflowBackend(tracking_uri=uri), "wandb", StoreBackend(store="store")],
        )
        ends_at = time.monotonic() + float(seconds)
        while time.monotonic() < ends_at:
            train()
            run.log(work[run.step % len(work)])
        Path("last.pth").write_bytes(bytes(1 << 20))
        run.log_checkpoint("last.pth")
        started = time.perf_counter()
        run.close()
        wait = time.perf_counter() - started
        verify(root / "ours", uri, run.step)
        if {pull_checkpoint(run.path, source=name, progress=False).step for name in ("store", "mlflow")} != {
            run.step
        }:
            sys.exit("the last checkpoint did not arrive")
    print(f"close after {run.step:,} steps and a 1 MB checkpoint: {wait:.2f} s (goal: under 1 s)")


if __name__ == "__main__":
    main(*sys.argv[1:])
