"""Closes open runs with their true status however the process ends."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from loggers.events import Status

Closer = Callable[[Status, BaseException | None], None]
_open: list[Closer] = []
_was_terminated = False


class Terminated(SystemExit):
    """SIGTERM, raised in the main thread so that `finally` and `with` blocks run."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


def status_of(error: BaseException | None) -> Status:
    if isinstance(error, KeyboardInterrupt | Terminated):
        return "interrupted"
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished"
    return "failed"


def guard(close: Closer) -> None:
    """Call `close` at exit. SIGTERM is taken over only if it would otherwise kill the process outright."""
    global _was_terminated
    _open.append(close)
    atexit.unregister(_close_all)  # registered last, it runs before the exit handlers of torch and the SDKs
    atexit.register(_close_all)
    if (children := sys.modules.get("multiprocessing")) and children.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _close_all, exitpriority=100)  # a forked child runs no exit handlers
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        _was_terminated = False
        signal.signal(signal.SIGTERM, _terminate)


def release(close: Closer) -> None:
    if close in _open:
        _open.remove(close)
    if not _open:
        _restore_sigterm()


def _restore_sigterm() -> None:
    if _is_main_thread() and signal.getsignal(signal.SIGTERM) is _terminate:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _terminate(number: int, frame: FrameType | None) -> None:
    global _was_terminated
    _was_terminated = True
    raise Terminated


def _close_all() -> None:
    # At a prompt or in a notebook, the last exception was some earlier cell's and ended nothing.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    error = Terminated() if _was_terminated else sys.exception() or uncaught
    for close in list(_open):
        close(status_of(error), error)


def _forget_in_child() -> None:
    _open.clear()
    _restore_sigterm()


os.register_at_fork(after_in_child=_forget_in_child)
