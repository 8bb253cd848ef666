"""Runs written straight into a journal, with fixed times."""

import math
import random

from loggers.events import Config, End, Plan, Resume, Scalars
from loggers.journal.writer import JournalWriter, run_folder

STARTED = 1_700_000_000.0


def cosine(step, total=200, base=0.1):
    return base * (1 + math.cos(math.pi * (step - 1) / total)) / 2


def open_run(work_dir, run_id, name=None, started=STARTED, **options):
    return JournalWriter(run_folder(work_dir, run_id), run_id, name or run_id, started=started, **options)


def row(step, mode="train", schedule=None, epoch=None, time=None, **values):
    at = STARTED + step if time is None else time
    return Scalars(time=at, mode=mode, step=step, epoch=epoch, values=values, schedule=schedule or {})


def write_run(work_dir, run_id, events, status="finished", **options):
    """One attempt. Call it again with the same id for the next."""
    writer = open_run(work_dir, run_id, **options)
    for event in events:
        writer.append(event)
    writer.close(End(status=status))
    return writer.folder


def training(first=1, last=200, total=200, per_epoch=50, base=0.1, config=None):
    """A cosine schedule, a noisy loss, and validation after each epoch."""
    noise = random.Random(first)
    if first > 1:
        yield Resume(step=first - 1, time=STARTED + first - 1)
    yield Config(values=config or {"optimizer": {"lr": base, "type": "SGD"}})
    sampled = list(range(1, total + 1, max(1, total // 200)))
    yield Plan(
        total_steps=total,
        steps_per_epoch=per_epoch,
        warmup_steps=total // 10,
        steps=sampled,
        schedule={"learning_rate": [cosine(step, total, base) for step in sampled]},
    )
    for step in range(first, last + 1):
        epoch = (step - 1) // per_epoch + 1
        schedule = {"learning_rate": cosine(step, total, base), "momentum": 0.9}
        loss = 2 * math.exp(-3 * step / total) + noise.random() / 5
        yield row(step, schedule=schedule, epoch=epoch, loss=loss, grad_norm=1 + noise.random())
        if step % per_epoch == 0:
            yield row(step, "val", epoch=epoch, accuracy=step / total * (1 - base), loss=2 - step / total)
