"""A real training step of about 3 ms on one thread, with and without five hooks that log every step.

A machine's speed drifts by more than the cost in question, so the two alternate in short blocks. The courier, W&B's
helper and the MLflow server are suspended during the blocks without hooks: all their work falls beside the logged
steps. The server is real and has the lowest priority, since a team's would be elsewhere. An argument sets another
interval.
"""

import contextlib
import multiprocessing
import os
import statistics
import sys
import time

import msgspec
import psutil
import torch

from benchmarks.common import NAMES, console_logger, five_hooks, rows, scratch, verify
from loggers.courier.sync import sync_run
from loggers.journal.attempts import newest_run
from runner import Hook, IterBasedRunner
from tests.support.loopback import free_port
from tests.support.mlflow_server import FaultyProxy, MlflowServer

STARTING_STEPS = 2000
"""The courier imports the SDKs beside these. They are reported apart, as they come once however long a run is."""
BLOCK, BLOCKS, ROUNDS = 50, 40, 3
STEPS = STARTING_STEPS + BLOCK * BLOCKS
TARGET_SECONDS = 0.003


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


class LeastWrites(Hook):
    """The floor for any logger that writes at once: a journal line, a console line and a `.log.json` row."""

    TEMPLATE = ", ".join(f"{name}: %.4f" for name in NAMES)

    def before_run(self, runner):
        self.files = [os.open(f"{runner.work_dir}/{name}", os.O_WRONLY | os.O_CREAT) for name in "ab"]

    def after_train_iter(self, runner):
        line = msgspec.json.encode(runner.data_batch)
        for file in self.files:
            os.write(file, line)
        runner.logger.info(self.TEMPLATE % tuple(runner.data_batch.values()))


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


def compare(model, folder, log_config, *hooks):
    """Seconds per step in each block: with the hooks, and without."""
    bare = []

    def train_bare():
        with children_suspended():
            bare.extend(train(model, folder / "bare", BLOCK, [Stopwatch()]))

    return train(model, folder, STEPS, [Stopwatch(train_bare), *hooks], log_config), bare


def model_of_target_size(folder):
    batch_size = 256
    for _ in range(3):
        step = statistics.median(train(Network(batch_size), folder, 5 * BLOCK, [Stopwatch()]))
        batch_size = round(batch_size * TARGET_SECONDS / step)
    return Network(batch_size)


def serve_slowly(server, pipe):
    os.nice(19)
    with FaultyProxy(server, "slow") as proxy:
        pipe.send(proxy.url)
        pipe.recv()


def slowdown(rounds, blocks):
    ratios = [sum(logged[blocks]) / sum(bare[blocks]) - 1 for logged, bare in rounds]
    return f"{statistics.median(ratios):+.1%} ({min(ratios):+.1%} to {max(ratios):+.1%})"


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
        results, floor = {name: [] for name in uris}, []
        model = model_of_target_size(root / "sizing")
        for index in range(ROUNDS):
            if interval == 1:
                floor.append(compare(model, root / f"floor{index}", None, LeastWrites()))
            for name, uri in uris.items():
                folder = root / f"{name}{index}"
                results[name].append(compare(model, folder, five_hooks(uri, interval, timeout=0)))
                sync_run(
                    newest_run(folder), [], {"mlflow": {"tracking_uri": server.url}}, trust=False, timeout=30
                )
                verify(folder, server.url, STEPS // interval)
    bare = [step for rounds in results.values() for _, steps in rounds for step in steps]
    print(f"no hooks: {statistics.median(bare) * 1e3:.2f} ms a step")
    if floor:
        print(f"three bare writes a step     {slowdown(floor, slice(None))}")
    first = STARTING_STEPS // BLOCK
    for name, rounds in results.items():
        steady, starting = slowdown(rounds, slice(first, None)), slowdown(rounds, slice(first))
        print(f"five hooks, {name:<17}{steady}; while the courier starts, {starting}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
