"""A small sweep in journals, and the same numbers read back without hookline's readers."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd

from loggers.events import Config, Plan
from tests.support.written_runs import cosine, row, write_run

TOKENS = 6400


def trial(schedule="cosine", batch=32, seed=0, lr=0.1, last=None, nan_from=math.inf):
    """Every batch size sees the same tokens. Validation rows have no token count."""
    total, noise = TOKENS // batch, np.random.default_rng([seed, batch, len(schedule)])
    config = {"schedule": schedule, "data": {"batch_size": batch}, "optim": {"lr": lr}, "seed": seed}
    yield Config(values=config | {"output_dir": f"out/{noise.integers(1 << 30)}"})
    yield Plan(total_steps=total)
    for step in range(1, (last or total) + 1):
        level = 2 * math.exp(-4 * step / total) + (schedule == "constant") / 5 + batch / 500 + lr + seed / 20
        loss = math.nan if step >= nan_from else level + noise.random() / 5
        rate = cosine(step, total, lr) if schedule == "cosine" else lr
        yield row(step, schedule={"learning_rate": rate}, loss=loss, tokens=step * batch)
        if step % 20 == 0:
            yield row(step, "val", accuracy=0.1 if step >= nan_from else 1 - level / 3 + noise.random() / 50)


def write_sweep(work):
    for schedule, batch, seed in itertools.product(("cosine", "constant"), (32, 64), range(3)):
        write_run(
            work, f"{schedule}-{batch}-{seed}", trial(schedule, batch, seed), tags={"team": schedule[:3]}
        )
    return work


def journal_frame(work):
    """A row for each line of numbers, with its run's config."""
    rows = []
    for journal in Path(work).rglob("*.jsonl"):
        events = [json.loads(line) for line in journal.read_text().splitlines()]
        config = next(event["values"] for event in events if event["event"] == "config")
        known = {"run": events[0]["run"], "schedule": config["schedule"], "seed": config["seed"]}
        known |= {"batch": config["data"]["batch_size"], "lr": config["optim"]["lr"]}
        numbers = (event for event in events if event["event"] == "scalars")
        rows += [known | {"step": event["step"]} | event["values"] for event in numbers]
    return pd.DataFrame(rows).astype({"loss": float})
