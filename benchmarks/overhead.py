"""A real training step of about 3 ms on one thread, with and without five hooks that log every step.

MLflow is a real server on this machine, at the lowest priority, since a team's would be elsewhere. Each figure is the
mean time of a step, hooks and all, once the courier has started, over that of the bare runs before and after it.
An argument sets another interval.
"""

import multiprocessing
import os
import statistics
import sys
import time

import torch

from benchmarks.common import NAMES, console_logger, five_hooks, rows, scratch, verify
from loggers.courier.sync import sync_run
from loggers.journal.reader import newest_run
from runner import Hook, IterBasedRunner
from tests.support.loopback import free_port
from tests.support.mlflow_server import FaultyProxy, MlflowServer

WARM_UP, STEPS, ROUNDS = 1200, 1000, 4
TARGET_SECONDS = 0.003


class Network(torch.nn.Sequential):
    def __init__(self, batch_size):
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        super().__init__(linear(256, 256), relu(), linear(256, 256), relu(), linear(256, 10))
        self.inputs, self.labels = torch.randn(batch_size, 256), torch.randint(10, (batch_size,))

    def train_step(self, row, optimizer):
        loss = torch.nn.functional.cross_entropy(self(self.inputs), self.labels)
        return {"loss": loss, "log_vars": row | {NAMES[0]: loss}, "num_samples": len(self.labels)}


class Stopwatch(Hook):
    def __init__(self, first):
        self.first = first

    def before_train_iter(self, runner):
        if runner.iter == self.first:
            self.started = time.perf_counter()

    def after_run(self, runner):
        self.step = (time.perf_counter() - self.started) / (runner.iter - self.first)


def train(folder, batch_size, log_config=None, warm_up=WARM_UP, steps=STEPS):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    model, watch = Network(batch_size), Stopwatch(warm_up)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    logger = console_logger(folder / "console")
    runner = IterBasedRunner(
        model, optimizer=optimizer, work_dir=folder, logger=logger, max_iters=warm_up + steps
    )
    runner.register_optimizer_hook({})
    runner.register_logger_hooks(log_config)
    runner.register_hook(watch)
    runner.run([rows(warm_up + steps)], [("train", 1)])
    return watch.step


def serve_slowly(server, pipe):
    os.nice(19)
    with FaultyProxy(server, "slow") as proxy:
        pipe.send(proxy.url)
        pipe.recv()


def main(interval=1):
    torch.set_num_threads(1)
    with scratch() as root, MlflowServer(root) as server:
        os.setpriority(os.PRIO_PGRP, server.process.pid, 19)
        ours, theirs = multiprocessing.Pipe()  # a proxy in this process would take the GIL from the step
        multiprocessing.get_context("fork").Process(
            target=serve_slowly, args=(server, theirs), daemon=True
        ).start()
        uris = {
            "healthy": server.url,
            "MLflow down": f"http://127.0.0.1:{free_port()}",
            "MLflow at 500 ms": ours.recv(),
        }
        ratios = {name: [] for name in uris}
        batch_size = 256
        for _ in range(3):
            batch_size = round(batch_size * TARGET_SECONDS / train(root / "bare", batch_size, None, 50, 100))
        bare = [train(root / "bare", batch_size, None, 50)]
        for index in range(ROUNDS):
            for name, uri in uris.items():
                folder = root / f"{name}{index}"
                step = train(folder, batch_size, five_hooks(uri, interval, timeout=0))
                bare.append(train(root / "bare", batch_size, None, 50))
                ratios[name].append(step / statistics.mean(bare[-2:]))
                sync_run(
                    newest_run(folder), [], {"mlflow": {"tracking_uri": server.url}}, trust=False, timeout=30
                )
                verify(folder, server.url, (WARM_UP + STEPS) // interval)
    print(
        f"no hooks: {statistics.median(bare) * 1e3:.2f} ms a step ({min(bare) * 1e3:.2f} to {max(bare) * 1e3:.2f})"
    )
    for name, measured in ratios.items():
        low, middle, high = (
            f"{each - 1:+.1%}" for each in (min(measured), statistics.median(measured), max(measured))
        )
        print(f"five hooks, {name:<17}{middle} ({low} to {high})")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
