"""A real training step of about 3 ms on one thread, with and without five hooks.

A machine's speed drifts by more than the cost in question, so the two alternate in short blocks. The courier, W&B's
helper and the MLflow server are suspended during the blocks without hooks: all their work falls beside the logged
steps. The server is real and has the lowest priority, since a team's would be elsewhere.
"""

import contextlib
import multiprocessing
import os
import statistics
import time

import psutil
import torch

from benchmarks.common import NAMES, console_logger, five_hooks, rows, scratch, verify
from loggers.courier.sync import sync_run
from loggers.journal.attempts import newest_run
from runner import Hook, IterBasedRunner
from tests.support.mlflow_server import FaultyProxy, MlflowServer

STARTING_STEPS = 2000
"""The courier imports the SDKs beside these. They are reported apart, as they come once however long a run is."""
BLOCK, BLOCKS, ROUNDS = 50, 40, 2
STEPS = STARTING_STEPS + BLOCK * BLOCKS
TARGET_SECONDS = 0.003
DEFAULT_INTERVAL = 10


class Network(torch.nn.Sequential):
    def __init__(self, batch_size):
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        super().__init__(linear(256, 256), relu(), linear(256, 256), relu(), linear(256, 10))
        self.inputs, self.labels = torch.randn(batch_size, 256), torch.randint(10, (batch_size,))
        self.optimizer = torch.optim.SGD(self.parameters(), lr=1e-4, momentum=0.9)

    def train_step(self, row, optimizer):
        loss = torch.nn.functional.cross_entropy(self(self.inputs), self.labels)
        return {"loss": loss, "log_vars": row | {NAMES[0]: loss}, "num_samples": len(self.labels)}


class Stopwatch(Hook):
    """Times blocks of whole steps, and calls `between` outside them."""

    def __init__(self, between=lambda: None):
        self.between, self.blocks, self.started = between, [], None

    def before_train_iter(self, runner):
        if runner.iter % BLOCK == 0:
            self.end_block()
            self.between()
            self.started = time.perf_counter()

    def after_epoch(self, runner):
        self.end_block()

    def end_block(self):
        if self.started is not None:
            self.blocks.append((time.perf_counter() - self.started) / BLOCK)


def train(model, folder, steps, hooks, log_config=None):
    folder.mkdir(exist_ok=True)
    logger = console_logger(folder / "console")
    runner = IterBasedRunner(
        model, optimizer=model.optimizer, work_dir=folder, logger=logger, max_iters=steps
    )
    runner.register_optimizer_hook({})
    runner.register_logger_hooks(log_config)
    for hook in hooks:
        runner.register_hook(hook)
    runner.run([rows(steps)], [("train", 1)])
    return hooks[0].blocks


@contextlib.contextmanager
def children_suspended():
    children = psutil.Process().children(recursive=True)
    try:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.suspend()
        yield
    finally:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()


def compare(model, folder, log_config):
    """Seconds per step in each block: with the hooks, and without."""
    bare = []

    def train_bare():
        with children_suspended():
            bare.extend(train(model, folder / "bare", BLOCK, [Stopwatch()]))

    return train(model, folder, STEPS, [Stopwatch(train_bare)], log_config), bare


def model_of_target_size(folder):
    batch_size = 256
    for _ in range(3):
        step = statistics.median(train(Network(batch_size), folder, 5 * BLOCK, [Stopwatch()]))
        batch_size = round(batch_size * TARGET_SECONDS / step)
    return Network(batch_size)


def refuse(server, pipe):
    os.nice(19)
    with FaultyProxy(server, 503) as proxy:
        pipe.send(proxy.url)
        pipe.recv()


def hooks_for(uri, tracker_interval):
    config = five_hooks(uri, tracker_interval, timeout=0)
    config["hooks"][0]["interval"] = DEFAULT_INTERVAL
    return config


def slowdown(rounds, blocks):
    ratios = [sum(logged[blocks]) / sum(bare[blocks]) - 1 for logged, bare in rounds]
    return f"{statistics.median(ratios):+.1%} ({min(ratios):+.1%} to {max(ratios):+.1%})"


def main():
    torch.set_num_threads(1)
    with scratch() as root, MlflowServer(root) as server:
        os.setpriority(os.PRIO_PGRP, server.process.pid, 19)
        ours, theirs = multiprocessing.Pipe()  # a server in this process would take the GIL from the step
        multiprocessing.get_context("fork").Process(target=refuse, args=(server, theirs), daemon=True).start()
        cases = {
            "the default interval": (server.url, DEFAULT_INTERVAL),
            "every step to four trackers": (server.url, 1),
            "the same, MLflow refusing": (ours.recv(), 1),
        }
        results, model = {name: [] for name in cases}, model_of_target_size(root / "sizing")
        for index in range(ROUNDS):
            for name, (uri, interval) in cases.items():
                folder = root / f"{name}{index}"
                results[name].append(compare(model, folder, hooks_for(uri, interval)))
                sync_run(
                    newest_run(folder), [], {"mlflow": {"tracking_uri": server.url}}, trust=False, timeout=30
                )
                verify(folder, server.url, STEPS // interval)
    bare = [step for rounds in results.values() for _, steps in rounds for step in steps]
    print(f"no hooks: {statistics.median(bare) * 1e3:.2f} ms a step; five hooks (goal: at most +2.5%):")
    first = STARTING_STEPS // BLOCK
    for name, rounds in results.items():
        steady, starting = slowdown(rounds, slice(first, None)), slowdown(rounds, slice(first))
        print(f"  {name:<29}{steady}; while the courier starts, {starting}")


if __name__ == "__main__":
    main()
