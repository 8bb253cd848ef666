"""How long training stands still for a 400 MB checkpoint.

    python -m benchmarks.checkpoint

The baseline copies the tensors into memory that is already mapped, which is the least that any save can do.
Each write is over before the next measurement starts, as it is when checkpoints are minutes apart.
"""

from __future__ import annotations

import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner import CheckpointHook, ClosureHook, IterBasedRunner

TENSORS, ELEMENTS, ROUNDS = 100, 1_000_000, 7
BASELINE = "copying the tensors"


def main() -> None:
    model = nn.ParameterList(torch.rand(ELEMENTS) for _ in range(TENSORS))
    copies = [weight.detach().clone() for weight in model]
    seconds: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[name].append(time.perf_counter() - started)

    class TimedHook(CheckpointHook):
        def after_train_iter(self, runner: Any) -> None:
            if runner.iter % 2 == 0:  # Saves are at every other step, so that the first is not at step 1.
                super().after_train_iter(runner)
                return
            name = f"CheckpointHook(async_save={self.async_save})"
            with timed(name + (", first save" if self.async_save and runner.iter == 1 else "")):
                super().after_train_iter(runner)
            runner.saver.wait()

    def time_the_baselines(runner: Any) -> None:
        with timed(BASELINE), torch.no_grad():
            for copy, weight in zip(copies, model, strict=True):
                copy.copy_(weight)
        with timed("torch.save, without fsync"):
            torch.save(model.state_dict(), Path(runner.work_dir, "plain.pth"))

    with tempfile.TemporaryDirectory() as folder:
        runner = IterBasedRunner(
            model,
            lambda *_, **__: {},
            work_dir=folder,
            logger=logging.getLogger("benchmark"),
            max_iters=2 * ROUNDS,
        )
        runner.register_hook(ClosureHook("before_train_iter", time_the_baselines))
        for async_save in (False, True):
            runner.register_hook(TimedHook(2, async_save=async_save, filename_tmpl=f"async_{async_save}.pth"))
        runner.run([[0]], [("train", 1)])
        saved = torch.load(Path(folder, "async_True.pth"), mmap=True)["state_dict"]
        torch.testing.assert_close(saved, model.state_dict(), rtol=0, atol=0)

    baseline = statistics.median(seconds[BASELINE])
    for name, median in ((name, statistics.median(times)) for name, times in seconds.items()):
        print(f"{name:<46}{median * 1e3:8.0f} ms {median / baseline:6.2f}x")


if __name__ == "__main__":
    main()
