"""`Run.log` with four backends attached, against a bare `json.dumps` and write, and against `trackio.log`.

The bare write is unbuffered, as ours is. It alternates with ours in blocks, while the courier is delivering.
"""

import json
import time

from benchmarks.common import median_of, new_database, rows, run_peer, scratch, verify
from benchmarks.peer_loggers import BLOCK
from loggers import MlflowBackend, Run, StoreBackend
from loggers.delivery.cursor import read_cursor
from loggers.journal.folder import RunFolder
from tests.support.loopback import wait_until

STEPS, ROUNDS = 3000, 3
PAUSE = 0.1
"""After each block, for us and for trackio, so that both deliver while they are being timed."""


def ours_and_bare(folder, uri, work):
    backends = ["tensorboard", MlflowBackend(tracking_uri=uri), "wandb", StoreBackend(store="store")]
    run, ours, bare = Run(folder, backends), 0.0, 0.0
    wait_until(
        lambda: all(read_cursor(RunFolder(run.path), name).state for name in ("mlflow", "wandb")),
        "the courier",
    )
    with open(folder / "bare.jsonl", "ab", buffering=0) as file:
        for first in range(0, STEPS, BLOCK):
            block = list(enumerate(work[first : first + BLOCK], first + 1))
            started = time.perf_counter()
            for step, row in block:
                run.log(row, step)
            middle = time.perf_counter()
            for step, row in block:
                file.write(json.dumps({"step": step, **row}).encode() + b"\n")
            ours, bare = ours + middle - started, bare + time.perf_counter() - middle
            time.sleep(PAUSE)
    started = time.perf_counter()
    run.close()
    wait = time.perf_counter() - started
    verify(folder, uri, STEPS)
    return {"step": ours / STEPS, "bare": bare / STEPS, "wait": wait}


def main():
    with scratch() as root:
        uri, work, ours, trackio = new_database(root), rows(STEPS), [], []
        for index in range(ROUNDS):
            ours.append(ours_and_bare(root / f"ours{index}", uri, work))
            trackio.append(run_peer("trackio", root / f"trackio{index}", work, pause=PAUSE))
    step, bare, theirs = median_of(ours, "step"), median_of(ours, "bare"), median_of(trackio, "step")
    waits = [f"{median_of(each, 'wait'):.1f} s at the end" for each in (ours, trackio)]
    print(f"json.dumps and write {bare * 1e6:6.1f} µs")
    print(f"Run.log              {step * 1e6:6.1f} µs, {step / bare:.2f}x that; {waits[0]}")
    print(f"trackio.log          {theirs * 1e6:6.1f} µs, {theirs / step:.1f}x ours; {waits[1]}")


if __name__ == "__main__":
    main()
