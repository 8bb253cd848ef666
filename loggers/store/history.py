"""A run as the sum of its attempts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loggers.events import Status
from loggers.store.layout import Attempt


@dataclass(frozen=True)
class StoredRun:
    id: str
    name: str
    status: Status
    """As last delivered: a run whose machine died says `running` until it is synced or resumed."""
    started: float
    updated: float
    tags: dict[str, str]
    config: dict[str, Any]
    last_step: int | None
    total_steps: int | None
    last_values: dict[str, float]


def in_order(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Oldest first. Of an attempt that was delivered twice, as after a lost cursor, the fuller one."""
    by_reach = sorted(attempts, key=lambda attempt: (attempt.updated, attempt.seq, attempt.key))
    fullest = {(attempt.started, attempt.number): attempt for attempt in by_reach}
    return [fullest[identity] for identity in sorted(fullest)]


def parent_index(attempts: Sequence[Attempt], index: int) -> int | None:
    """The attempt that wrote the checkpoint that this one resumed from; else the previous one."""
    child = attempts[index]
    named = [at for at in range(index) if attempts[at].number == child.parent]
    far_enough = [at for at in named if (attempts[at].last_step or 0) >= (child.resumed_step or 0)]
    return max(far_enough or named or range(index), default=None)


def summarize(attempts: Sequence[Attempt]) -> StoredRun:
    """`attempts` are in order. Values that a resume has superseded are left out."""
    values: dict[str, float] = {}
    last_step: int | None = None
    index: int | None = len(attempts) - 1
    limit = math.inf
    while index is not None:
        attempt = attempts[index]
        values = {tag: value for tag, (step, value) in attempt.last_values.items() if step <= limit} | values
        if last_step is None and attempt.last_step is not None:
            last_step = int(min(attempt.last_step, limit))
        if attempt.resumed_step is not None:
            limit = min(limit, attempt.resumed_step)
        index = parent_index(attempts, index)
    totals = [attempt.total_steps for attempt in attempts if attempt.total_steps is not None]
    return StoredRun(
        id=attempts[-1].run,
        name=attempts[-1].name,
        status=attempts[-1].status,
        started=attempts[0].started,
        updated=max(max(attempt.started, attempt.updated) for attempt in attempts),
        tags={key: value for attempt in attempts for key, value in attempt.tags.items()},
        config={key: value for attempt in attempts for key, value in attempt.config.items()},
        last_step=last_step,
        total_steps=totals[-1] if totals else None,
        last_values=values,
    )
