"""Reading a fork, against reading one plain run with the same number of steps. Then provenance in a sweep."""

import os
import shutil
import statistics
import sys
import time

from benchmarks.common import NAMES, rows, scratch
from loggers import Run, StoreBackend, read_run

STEPS, DEPTH, ROUNDS = int(os.environ.get("STEPS", "100000")), 100, 3
WORK = rows(1000)


def train(name, first, last, fork=None):
    with Run(name, [StoreBackend(store="store")], fork=fork, provenance=False) as run:
        for step in range(first, last + 1):
            run.log(WORK[step % len(WORK)], step)
    return run


def make_runs():
    """Each has `STEPS` steps. Every parent trains on after its fork, as real ones do."""
    train("plain", 1, STEPS)
    parent = train("long", 1, 5 * STEPS)
    train("early", STEPS // 2 + 1, STEPS, parent.state_dict(STEPS // 2))
    state, part = None, STEPS // DEPTH
    for level in range(1, DEPTH):
        run = train(f"level-{level}", (level - 1) * part + 1, (level + 1) * part, state)
        state = run.state_dict(level * part)
    train("deep", STEPS - part + 1, STEPS, state)
    return {
        "plain": "one plain run",
        "early": "a fork of a run five times as long",
        "deep": f"at depth {DEPTH}",
    }


def seconds_to_read(place):
    started = time.process_time()
    record = read_run(place)
    if {len(record.points(f"train/{name}")[0]) for name in NAMES} != {STEPS}:
        sys.exit(f"points are missing in {place}")
    return time.process_time() - started


def time_reading(cache):
    labels, times = make_runs(), {}
    for name in list(labels) * ROUNDS:
        reference = f"store://{read_run(name).id}?store=store"
        shutil.rmtree(cache, ignore_errors=True)
        for source, place in (("work dirs", name), ("store", reference), ("store again", reference)):
            times.setdefault(source, {}).setdefault(name, []).append(seconds_to_read(place))
    for source, by_name in times.items():
        for name, label in labels.items():
            ours, plain = statistics.median(by_name[name]), statistics.median(by_name["plain"])
            print(f"{source:<12}{label:<36}{ours * 1e3:7.0f} ms of CPU {ours / plain:6.2f}x")


def time_provenance():
    """This script's checkout is the one that git is asked about."""
    times = {False: [], True: []}
    for provenance in [False, True] * 20:
        started, in_thread = time.perf_counter(), time.thread_time()
        with Run("sweep", [], provenance=provenance) as run:
            for row in WORK[:100]:
                run.log(row)
        times[provenance].append((time.perf_counter() - started, time.thread_time() - in_thread))
    for provenance, pairs in times.items():
        whole, thread = (statistics.median(column) * 1e3 for column in zip(*pairs, strict=True))
        label = "with provenance" if provenance else "without provenance"
        print(f"a run of 100 steps {label}: {whole:.1f} ms, and {thread:.1f} ms of the training thread's CPU")


def main():
    with scratch() as root:
        os.environ.update(XDG_CACHE_HOME=str(root / "cache"), XDG_STATE_HOME=str(root / "state"))
        time_reading(root / "cache")
        time_provenance()


if __name__ == "__main__":
    main()
