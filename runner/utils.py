"""Console logging and facts about the machine."""

from __future__ import annotations

import getpass
import logging
import os
import socket
import sys
import time

from loggers._util.ranks import global_rank

_FORMAT = logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s")


class _Console(logging.Handler):
    """Writes to the current stderr, unless the root logger is about to print the same record."""

    def emit(self, record: logging.LogRecord) -> None:
        if global_rank() != 0 and record.levelno < logging.ERROR:
            return
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if logging.getLogger(record.name).propagate and (sys.stderr in streams or sys.stdout in streams):
            return
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


def _prints(logger: logging.Logger | None) -> bool:
    return logger is not None and (
        any(isinstance(handler, _Console) for handler in logger.handlers) or _prints(logger.parent)
    )


def get_logger(
    name: str,
    log_file: str | os.PathLike[str] | None = None,
    log_level: int | str = logging.INFO,
    file_mode: str = "w",
) -> logging.Logger:
    """A logger that prints, and also writes to `log_file`. Ranks other than 0 show errors only."""
    logger = logging.getLogger(name)
    handlers: list[logging.Handler] = []
    if not _prints(logger):
        handlers.append(_Console())
        logger.setLevel(log_level)
    if log_file is not None and global_rank() == 0:
        path = os.path.abspath(log_file)
        if all(getattr(handler, "baseFilename", None) != path for handler in logger.handlers):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            handlers.append(logging.FileHandler(path, file_mode, encoding="utf-8"))
    for handler in handlers:
        handler.setFormatter(_FORMAT)
        logger.addHandler(handler)
    return logger


def get_host_info() -> str:
    try:
        return f"{getpass.getuser()}@{socket.gethostname()}"
    except (KeyError, OSError):  # Containers often run as a user id that has no name.
        return socket.gethostname()


def get_time_str() -> str:
    return time.strftime("%Y%m%d_%H%M%S")
