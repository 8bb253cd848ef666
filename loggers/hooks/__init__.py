"""mmcv's logger hooks, as thin layers over a run."""

from __future__ import annotations

from typing import Any

import loggers

LOGGER_HOOKS: dict[str, type]


def __getattr__(name: str) -> Any:
    if name != "LOGGER_HOOKS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return {each: getattr(loggers, each) for each in loggers.__all__ if each.endswith("LoggerHook")}
