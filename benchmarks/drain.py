"""Draining a backlog, from the journal's bytes to a saved cursor, against each SDK fed from memory."""

import statistics
import sys
import time

from benchmarks.common import NAMES, new_database, rows, scratch
from loggers import MlflowBackend, Run, TensorboardBackend
from loggers.delivery.from_journal import Delivery
from loggers.journal.folder import RunFolder
from tests.support.readback import mlflow_points, mlflow_runs, tensorboard_points

STEPS, ROUNDS = 5000, 5


def timed(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - started


def drain(run, backend):
    delivery = Delivery(RunFolder(run.path), type(backend).__name__, backend, through=1, notify=print)
    while delivery.advance():
        pass


def raw_mlflow(client, work):
    from mlflow.entities import Metric

    run_id, now = client.create_run("0").info.run_id, int(time.time() * 1000)
    metrics = [
        Metric(f"train/{name}", v, now, step) for step, row in enumerate(work, 1) for name, v in row.items()
    ]
    for first in range(0, len(metrics), 1000):
        client.log_batch(run_id, metrics[first : first + 1000])


def raw_tensorboard(folder, work):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for step, row in enumerate(work, 1):
            for name, value in row.items():
                writer.add_scalar(f"train/{name}", value, step)


def main():
    from mlflow import MlflowClient

    seconds = {"MLflow": [], "TensorBoard": []}
    with scratch() as root:
        work = rows(STEPS)
        raw_tensorboard(root / "warm-up", work[:1])
        for index in range(ROUNDS):
            with Run(root / f"ours{index}", []) as run:
                for row in work:
                    run.log(row)
            (root / f"raw{index}").mkdir()
            uri, raw_uri = new_database(root / f"ours{index}"), new_database(root / f"raw{index}")
            ours = timed(drain, run, MlflowBackend(tracking_uri=uri))
            seconds["MLflow"].append((ours, timed(raw_mlflow, MlflowClient(raw_uri), work)))
            ours = timed(drain, run, TensorboardBackend())
            seconds["TensorBoard"].append((ours, timed(raw_tensorboard, root / f"raw{index}", work)))
            client = MlflowClient(uri)
            for points in (
                mlflow_points(client, mlflow_runs(client)[0].info.run_id),
                tensorboard_points(root / f"ours{index}"),
            ):
                if {len(points[f"train/{name}"]) for name in NAMES} != {STEPS}:
                    sys.exit("points are missing")
    for name, pairs in seconds.items():
        rates = [STEPS * len(NAMES) / statistics.median(column) for column in zip(*pairs, strict=True)]
        ratio = statistics.median(raw / ours for ours, raw in pairs)
        print(f"{name:<12} ours {rates[0]:9,.0f} points/s, the SDK {rates[1]:9,.0f}: {ratio:.2f}x")


if __name__ == "__main__":
    main()
