"""30 runs of 100 steps in one process, with MLflow and TensorBoard, against calling the two SDKs directly.

Each contender is a fresh process with an empty database. The time includes importing the SDKs and ending every run.
"""

import importlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import NAMES, new_database, rows, scratch
from tests.support.readback import mlflow_points, mlflow_runs, tensorboard_points

RUNS, STEPS = 30, 100


def ours(folder, uri, work):
    from loggers import MlflowBackend, Run

    with Run(folder, [MlflowBackend(tracking_uri=uri), "tensorboard"], config={"lr": 0.1}) as run:
        for step, row in enumerate(work, 1):
            run.log(row, step)


def directly(folder, uri, work):
    import mlflow
    from torch.utils.tensorboard import SummaryWriter

    mlflow.set_tracking_uri(uri)
    with mlflow.start_run(), SummaryWriter(folder) as writer:
        mlflow.log_params({"lr": 0.1})
        for step, row in enumerate(work, 1):
            tagged = {f"train/{name}": value for name, value in row.items()}
            mlflow.log_metrics(tagged, step)
            for tag, value in tagged.items():
                writer.add_scalar(tag, value, step)


def time_sweep(one_run, folder, uri):
    importlib.import_module("torch")  # which any trainer has paid for
    work, started = rows(STEPS), time.perf_counter()
    for number in range(RUNS):
        one_run(folder / str(number), uri, work)
    return time.perf_counter() - started


def verify(folder, uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    held = [mlflow_points(client, run.info.run_id) for run in mlflow_runs(client)]
    held += [tensorboard_points(folder / str(number)) for number in range(RUNS)]
    counts = [len(points.get(f"train/{name}", ())) for points in held for name in NAMES]
    if counts != [STEPS] * (2 * RUNS * len(NAMES)):
        sys.exit(f"{folder.name}: {len(held)} runs arrived, with {set(counts)} points per tag")


def main():
    seconds = {}
    with scratch() as root:
        for contender in (directly, ours):
            (folder := root / contender.__name__).mkdir()
            uri = new_database(folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds[contender] = process.submit(time_sweep, contender, folder, uri).result()
            verify(folder, uri)
    print(f"the SDKs directly {seconds[directly]:6.1f} s")
    print(
        f"hookline          {seconds[ours]:6.1f} s, {seconds[ours] / seconds[directly]:.2f}x that (goal: at most 1x)"
    )


if __name__ == "__main__":
    main()
