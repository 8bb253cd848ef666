"""What the table says of a run."""

from __future__ import annotations

import math

import msgspec
import numpy as np

from loggers._util.direction import is_lower_better
from loggers.events import Status
from loggers.record import RunRecord

_MAX_PROBLEMS = 3


class Summary(msgspec.Struct, kw_only=True):
    id: str
    name: str
    status: Status
    started: float
    tags: dict[str, str]
    revision: str
    """Changes whenever the run does."""
    indexed: bool = True
    """False while only the run's header has been read."""
    step: int | None = None
    total_steps: int | None = None
    last: dict[str, float] = {}
    best: dict[str, float] = {}
    problems: list[str] = []


def summarize(record: RunRecord, revision: str) -> Summary:
    last, best = {}, {}
    for tag in record.keys():
        values = record.points(tag)[1]
        last[tag] = float(values[-1])
        extreme, worst = (np.min, math.inf) if is_lower_better(tag) else (np.max, -math.inf)
        if (reached := float(extreme(values, where=np.isfinite(values), initial=worst))) != worst:
            best[tag] = reached
    problems = [*record.problems, *(gap.describe() for gap in record.gaps)]
    if len(problems) > _MAX_PROBLEMS:
        problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS} more"]
    return Summary(
        id=record.id,
        name=record.name,
        status=record.status,
        started=record.started,
        tags=record.tags,
        revision=revision,
        step=record.last_step,
        total_steps=record.plan.total_steps if record.plan else None,
        last=last,
        best=best,
        problems=problems,
    )
