"""One EMA update over 320 small tensors, against a loop over them.

    python -m benchmarks.ema

The loop is `average.mul_(1 - m).add_(weight, alpha=m)` over two lists that are already at hand, so it is not
charged for walking the model.
"""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from runner import EMAHook, ExponentialMovingAverage, IterBasedRunner

MOMENTUM = 0.01
ROUNDS, CALLS = 60, 10
BASELINE = "per-tensor loop"


def build_model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(160)))


def contenders() -> dict[str, Callable[[], Any]]:
    model = build_model()
    weights = list(model.parameters())
    averages = [weight.detach().clone() for weight in weights]

    @torch.no_grad()
    def loop() -> None:
        for average, weight in zip(averages, weights, strict=True):
            average.mul_(1 - MOMENTUM).add_(weight, alpha=MOMENTUM)

    torchs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(1 - MOMENTUM))
    ours = ExponentialMovingAverage(model, MOMENTUM)
    runner, hook = IterBasedRunner(build_model(), batch_processor=dict), EMAHook(MOMENTUM, warm_up=0)
    runner.register_hook(hook)
    hook.before_run(runner)
    return {
        BASELINE: loop,
        "torch's AveragedModel": lambda: torchs.update_parameters(model),
        "ExponentialMovingAverage": lambda: ours.update_parameters(model),
        "EMAHook": lambda: hook.after_train_iter(runner),
    }


def main() -> None:
    updates = contenders()
    rounds = [
        {name: timeit.timeit(update, number=CALLS) / CALLS for name, update in updates.items()}
        for _ in range(ROUNDS)
    ]
    medians = {name: statistics.median(seconds[name] for seconds in rounds) for name in updates}
    for name, median in medians.items():
        print(f"{name:<26}{median * 1e6:8.0f} µs {medians[BASELINE] / median:6.1f}x the loop's speed")


if __name__ == "__main__":
    main()
