"""The cost of a step and the memory of both processes, at 100,000 steps and at a million of one run.

The five hooks log every step. MLflow is down throughout, and W&B takes rows more slowly than they come, so both
build a backlog; TensorBoard and the store keep up.
"""

import itertools
import sys
import time

import psutil
import torch

from benchmarks.common import console_logger, five_hooks, rows, scratch
from benchmarks.runner_step import Idle
from loggers import read_run
from runner import Hook, IterBasedRunner
from tests.support.loopback import free_port

STEPS, WINDOW = 1_000_000, 50_000
MARKS = (100_000, STEPS)


class Gauge(Hook):
    def before_train_iter(self, runner):
        if runner.iter + 1 + WINDOW in MARKS:
            self.started = time.thread_time()
        elif runner.iter + 1 in MARKS:
            cost, trainer = (time.thread_time() - self.started) / WINDOW, psutil.Process()
            courier = trainer.children()[0]
            sizes = [[trainer], [courier], courier.children()]
            ours, couriers, helpers = (sum(each.memory_info().rss for each in group) >> 20 for group in sizes)
            print(
                f"step {runner.iter + 1:>9,}: {cost * 1e6:.0f} µs of CPU a step; "
                f"trainer {ours} MB, courier {couriers} MB, W&B's helper {helpers} MB"
            )


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(rows(1000))


def main():
    with scratch() as root:
        model = Idle(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        logger = console_logger("/dev/null")
        runner = IterBasedRunner(
            model, optimizer=optimizer, work_dir=root / "w", logger=logger, max_iters=STEPS
        )
        runner.register_logger_hooks(five_hooks(f"http://127.0.0.1:{free_port()}", timeout=0))
        runner.register_hook(Gauge())
        runner.run([Endless()], [("train", 1)])
        if len(read_run(root / "w").series("train/loss").steps) != STEPS:
            sys.exit("points are missing")


if __name__ == "__main__":
    main()
