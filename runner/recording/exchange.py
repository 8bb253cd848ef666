"""Sample-weighted means over the ranks of a distributed job. Every rank must make the same calls."""

from __future__ import annotations

from typing import Any, TypeVar

from msgspec.structs import replace

from loggers._util.ranks import group_info
from loggers.delivery.means import Means
from loggers.events import Scalars

T = TypeVar("T")


def world_size() -> int:
    return (group_info() or (0, 1))[1]


def _gather(mine: T) -> list[T]:
    if world_size() == 1:
        return [mine]
    import torch.distributed as dist

    everyones: list[Any] = [None] * world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


def reduce_means(mine: Means) -> Means:
    merged = Means()
    for means in _gather(mine):
        for name, mean in means.result().items():
            merged.add({name: mean}, means.totals[name][1])
    return merged


def reduce_rows(mine: list[Scalars]) -> list[Scalars]:
    """Rank 0's rows, with each training step's values averaged over the ranks, in one exchange."""
    everyones = _gather(mine)
    by_step: dict[int, Means] = {}
    samples: dict[int, float] = {}
    for rows in everyones:
        weights = {}
        for row in rows:
            if row.mode == "train":
                by_step.setdefault(row.step, Means()).add(row.values, row.samples)
                weights[row.step] = row.samples
        for step, weight in weights.items():
            samples[step] = samples.get(step, 0.0) + weight
    reduced = []
    is_partial = {row.step: row.partial for row in everyones[0] if row.mode == "train"}
    for row in everyones[0]:
        if row.mode != "train":
            reduced.append(row)
        elif means := by_step.pop(row.step, None):
            reduced.append(
                replace(row, values=means.result(), samples=samples[row.step], partial=is_partial[row.step])
            )
    return reduced
