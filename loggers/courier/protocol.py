"""What the courier and the process that started it say to each other. Secrets travel here, never on disk."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

import msgspec

JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""A scheduler sends these to the whole job. The trainer answers; the courier stays to deliver its last events."""


class Assignment(msgspec.Struct):
    """Deliver attempts up to `through` to one destination."""

    name: str
    backend: str
    """An import path. It comes from the parent process, never from a journal."""
    options: dict[str, Any]
    through: int


class Job(msgspec.Struct):
    folder: str
    assignments: list[Assignment]
    timeout: float
    attempt: int
    import_paths: list[str]
    system_interval: float | None = None


class Notice(msgspec.Struct, tag=True):
    text: str
    is_warning: bool = True


class Progress(msgspec.Struct, tag=True):
    """The journal event that each unfinished destination has reached. It doubles as a heartbeat."""

    positions: dict[str, int]


class SystemSample(msgspec.Struct, tag=True):
    values: dict[str, float]


class Done(msgspec.Struct, tag=True):
    """The courier is leaving on purpose."""


Report = Notice | Progress | SystemSample | Done
Reporter = Callable[[Report], None]
