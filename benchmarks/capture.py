"""What `hookline run` adds to a real step of about 3 ms. The goal is at most 4%.

Blocks of steps with and without capture take turns in one process, and each pair gives one difference.
"""

import contextlib
import io
import statistics
import time

import torch
from torch.utils.tensorboard import SummaryWriter

import loggers
from benchmarks.common import scratch

STEP_SECONDS, BLOCK, PAIRS = 0.003, 40, 40
SETTLE_SECONDS = 0.2


def make_step(batch_size, writer=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    inputs, targets = torch.randn(batch_size, 256), torch.randint(10, (batch_size,))

    def step(number):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        if writer:
            writer.add_scalar("loss", loss.item(), number)
            print(f"step {number}: loss {loss.item():.4f}")

    return step


def median_seconds(step):
    times = []
    for number in range(1, BLOCK + 1):
        started = time.perf_counter()
        step(number)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def fitting_batch_size():
    size = 256
    for _ in range(4):
        size = max(1, round(size * STEP_SECONDS / median_seconds(make_step(size))))
    return size


def measure(step):
    plain, added = [], []
    for _ in range(PAIRS):
        time.sleep(SETTLE_SECONDS)
        plain.append(median_seconds(step))
        with loggers.capture("work") as captured:
            step(0)
            time.sleep(
                SETTLE_SECONDS
            )  # the first step opens the run, and a thread then asks git for the commit
            added.append(median_seconds(step) - plain[-1])
        if len(loggers.read_run(captured.run.path).scalars("train/backward_loss")[0]) != BLOCK + 1:
            raise SystemExit("steps are missing from the run")
    return statistics.median(plain), statistics.median(added)


def main():
    torch.set_num_threads(1)
    with scratch(), SummaryWriter("logs") as writer:
        size = fitting_batch_size()
        for name, each in (("a loop that logs nothing", None), ("add_scalar and print at each step", writer)):
            with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
                plain, added = measure(make_step(size, each))
            print(f"{name:<36}{plain * 1e3:5.2f} ms a step, {added * 1e6:+5.0f} µs ({added / plain:+.1%})")


if __name__ == "__main__":
    main()
