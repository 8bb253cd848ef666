"""`Run.log` of ten scalars after a real 3 ms step, against a bare msgspec encode and `os.write` in the same place.

A step leaves the caches cold, so a call costs several times what it does in a tight loop. Ours and the bare write
take turns step by step, with four backends being delivered to. The peers run the same step in their own environment.
"""

import os
import statistics
import sys

import msgspec

from benchmarks.common import new_database, rows, run_peer, scratch, verify
from benchmarks.peer_loggers import real_step, time_after_step
from loggers import MlflowBackend, Run, StoreBackend
from loggers.delivery.cursor import read_cursor
from loggers.journal.folder import RunFolder
from tests.support.loopback import wait_until

STEPS, PEER_STEPS = 3000, 1000


def ours_and_bare(folder, uri, work):
    backends = ["tensorboard", MlflowBackend(tracking_uri=uri), "wandb", StoreBackend(store="store")]
    train, encoder, ours, bare = real_step(), msgspec.json.Encoder(), [], []
    with Run(folder, backends) as run, open(folder / "bare.jsonl", "ab") as file:
        wait_until(
            lambda: all(read_cursor(RunFolder(run.path), name).state for name in ("mlflow", "wandb")),
            "the courier",
        )
        fd = file.fileno()

        def write(row, step):
            os.write(fd, encoder.encode({"step": step, "values": row}) + b"\n")

        for step, row in enumerate(work, 1):
            ours.append(time_after_step(train, run.log, dict(row), step))
            bare.append(time_after_step(train, write, dict(row), step))
    verify(folder, uri, len(work))
    return statistics.median(ours), statistics.median(bare)


def main(*peers):
    with scratch() as root:
        uri, work = new_database(root), rows(STEPS)
        ours, bare = ours_and_bare(root / "ours", uri, work)
        print(f"encode and os.write {bare * 1e6:8.1f} µs")
        print(f"Run.log             {ours * 1e6:8.1f} µs, {ours / bare:.2f}x that (goal: at most 1.5x)")
        for peer in peers:
            theirs = run_peer(peer, root / peer, work[:PEER_STEPS], uri, pause="step")["step"]
            if peer != "trackio":  # which counts its own rows
                verify(root / peer, uri, PEER_STEPS, prefix="")
            print(f"{peer:<19} {theirs * 1e6:8.1f} µs, {theirs / ours:.1f}x ours")


if __name__ == "__main__":
    main(*sys.argv[1:] or ("trackio", "lightning", "mmengine"))
