"""Messages for the user. They go to the `hookline` logger, and to stderr when no handler would show them."""

from __future__ import annotations

import contextlib
import logging
import reprlib
import sys

from loggers._util.secrets import redact_text

logger = logging.getLogger("hookline")
logger.setLevel(logging.INFO)
_short = reprlib.Repr()
_short.maxlevel, _short.maxstring, _short.maxother = 2, 200, 200


def warn(message: str) -> None:
    _emit(logging.WARNING, message)


def inform(message: str) -> None:
    _emit(logging.INFO, message)


def describe(error: BaseException, limit: int = 400) -> str:
    """One line, without secrets."""
    try:
        text = " ".join(redact_text(str(error)).split())
    except Exception:  # the error's own `__str__` failed, so its type has to do
        text = ""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def show(value: object) -> str:
    """A short `repr` of anything, however large or broken it is."""
    try:
        return _short.repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


class Once:
    """Warns once per key, so that a fault in every step does not flood the console."""

    MAX_KEYS = 1000

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def warn(self, key: str, message: str) -> None:
        if key not in self._seen and len(self._seen) < self.MAX_KEYS:
            self._seen.add(key)
            warn(message)


def _emit(level: int, message: str) -> None:
    message = f"hookline: {redact_text(message)}"
    if logger.hasHandlers():
        logger.log(level, "%s", message)
    elif logger.isEnabledFor(level):
        with contextlib.suppress(OSError, ValueError):  # with stderr gone there is nobody left to tell
            print(message, file=sys.stderr, flush=True)
