"""`run.watch(model)` as a share of a step, on a 12-layer transformer.

Whole steps vary by more than the effect. So the clock runs around what watching adds to each step: from just
before its hooks to just after them, and through `run.log`. An unwatched run's time in the same places is taken off.
"""

import statistics
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from benchmarks.common import scratch
from loggers import Run, read_run

WIDTH, BATCH, LENGTH, STEPS = 256, 8, 128, 20
SETTINGS = {
    "not watched": None,
    "gradient and weight norms at every step": {"interval": 1, "update_ratio": False},
    "the default, with the update ratio every 10 steps": {},
    "all three at every step": {"interval": 1},
}


def measure(folder, model, optimizer, options):
    """Mean CPU seconds: of a step, and of its hooks and its `log`."""
    marks, steps, added = [], [], []

    def mark(*_):
        marks.append(time.thread_time())

    with Run(folder, [], provenance=False) as run:
        handles = [register_optimizer_step_pre_hook(mark), register_optimizer_step_post_hook(mark)]
        if options is not None:
            run.watch(model, **options)
        handles += [register_optimizer_step_pre_hook(mark), register_optimizer_step_post_hook(mark)]
        for step in range(1, STEPS + 2):
            started = time.thread_time()
            optimizer.zero_grad()
            (loss := model(torch.randn(BATCH, LENGTH, WIDTH)).square().mean()).backward()
            optimizer.step()
            mark()
            run.log({"loss": loss.item()}, step)
            mark()
            added.append(sum(marks[1::2]) - sum(marks[::2]))
            steps.append(marks[-1] - started)
            marks.clear()
        for handle in handles:
            handle.remove()
    if options is not None:
        names, _, table = read_run(run.path).layers("weight")
        if len(names) != len(list(model.parameters())) or not table[:, -1].any():
            sys.exit(f"{run.path} lacks layers")
    return statistics.mean(steps[1:]), statistics.mean(added[1:])


def main():
    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    sizes = [each.nbytes for each in model.parameters()]
    print(
        f"{len(sizes)} tensors, {BATCH * LENGTH} tokens a step. The update ratio copies {sum(sizes) / 1e6:.0f} MB"
    )
    with scratch() as folder:
        results = {name: measure(folder, model, optimizer, options) for name, options in SETTINGS.items()}
    _, floor = results.pop("not watched")
    for name, (step, added) in results.items():
        extra, bare = added - floor, step - added
        print(f"{name}: {extra * 1e3:.2f} ms of {bare * 1e3:.0f}, {extra / bare:.2%}")


if __name__ == "__main__":
    main()
