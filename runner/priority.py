"""Hook priorities: the lower the number, the earlier the hook."""

from __future__ import annotations

from enum import Enum

from runner.arguments import check, one_of


class Priority(Enum):
    HIGHEST = 0
    VERY_HIGH = 10
    HIGH = 30
    ABOVE_NORMAL = 40
    NORMAL = 50
    BELOW_NORMAL = 60
    LOW = 70
    VERY_LOW = 90
    LOWEST = 100


def get_priority(priority: int | str | Priority) -> int:
    if isinstance(priority, Priority):
        return priority.value
    if isinstance(priority, str):
        return Priority[one_of("priority", priority, Priority.__members__)].value
    check(
        isinstance(priority, int) and 0 <= priority <= 100,
        f"priority must be a name such as 'LOW' or an integer from 0 to 100, not {priority!r}.",
    )
    return priority


def priority_name(priority: int) -> str:
    return next((member.name for member in Priority if member.value == priority), str(priority))
