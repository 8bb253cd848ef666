"""A whole runner step with five hooks and a model that does nothing, against the peers' four logging calls alone.

MLflow is on SQLite and W&B offline. Our wait at the end includes the courier's start, as the run is so short.
"""

import time

import torch

from benchmarks.common import (
    console_logger,
    five_hooks,
    median_of,
    new_database,
    rows,
    run_peer,
    scratch,
    verify,
)
from runner import Hook, IterBasedRunner

STEPS, ROUNDS = 1000, 3


class Idle(torch.nn.Linear):
    def train_step(self, row, optimizer):
        return {"loss": row["loss"], "log_vars": row, "num_samples": 1}


class Stopwatch(Hook):
    """From the second step, so that opening the run is left out, as it is for the peers."""

    def __init__(self):
        self.started = None

    def before_train_iter(self, runner):
        if runner.iter == 1:
            self.started = time.perf_counter()

    def after_run(self, runner):
        self.ended = time.perf_counter()


def ours(folder, uri, work):
    folder.mkdir()
    model, watch = Idle(1, 1), Stopwatch()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    logger = console_logger(folder / "console")
    runner = IterBasedRunner(model, optimizer=optimizer, work_dir=folder, logger=logger, max_iters=len(work))
    runner.register_logger_hooks(five_hooks(uri))
    runner.register_hook(watch)
    runner.run([work], [("train", 1)])
    return {
        "step": (watch.ended - watch.started) / (len(work) - 1),
        "wait": time.perf_counter() - watch.ended,
    }


def main():
    results = {"hookline": [], "lightning": [], "mmengine": []}
    with scratch() as root:
        uri, work = new_database(root), rows(STEPS)
        for index in range(ROUNDS):
            for name, measured in results.items():
                folder = root / f"{name}{index}"
                measured.append(
                    ours(folder, uri, work) if name == "hookline" else run_peer(name, folder, work, uri)
                )
                verify(folder, uri, STEPS, prefix="train/" if name == "hookline" else "")
    for name, measured in results.items():
        step, wait = median_of(measured, "step"), median_of(measured, "wait")
        ratio = step / median_of(results["hookline"], "step")
        print(
            f"{name:<10}{step * 1e6:8.0f} µs a step ({ratio:5.1f}x); "
            f"{wait:5.1f} s at the end; {step * STEPS + wait:5.1f} s in all"
        )


if __name__ == "__main__":
    main()
