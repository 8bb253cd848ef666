"""Waits for a store only so long. A call that hangs cannot be stopped, so it gets a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from loggers.errors import HooklineError

STORE_SECONDS = 8.0
"""How long a request waits for a store."""
_FORGET_SECONDS = 60  # an answer that nobody came back for
T = TypeVar("T")


class SlowStoreError(HooklineError):
    """The call goes on, and a later request gets its answer."""


def in_thread(call: Callable[[], T]) -> Future[T]:
    """Not in a pool: the interpreter would wait for a pool's threads at Ctrl-C."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:  # whoever asks for the result gets it
            future.set_exception(error)

    threading.Thread(target=run, name="hookline-store", daemon=True).start()
    return future


class Calls(Generic[T]):
    """One call at a time for each key, however many requests ask, and a few at a time in all."""

    def __init__(self, at_once: int = 8) -> None:
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(at_once)
        self._running: dict[Hashable, tuple[Future[T], float]] = {}

    def start(self, key: Hashable, call: Callable[[], T]) -> Future[T]:
        def in_turn() -> T:
            with self._turns:
                return call()

        with self._lock:
            for other, (future, began) in list(self._running.items()):
                if future.done() and began < time.monotonic() - _FORGET_SECONDS and other != key:
                    del self._running[other]
            if key not in self._running:
                self._running[key] = in_thread(in_turn), time.monotonic()
            return self._running[key][0]

    def result(self, key: Hashable, call: Callable[[], T], store: object, since: float | None = None) -> T:
        """Several calls that were started together share their time, which runs from `since`."""
        future = self.start(key, call)
        left = STORE_SECONDS - (0 if since is None else time.monotonic() - since)
        if not wait([future], max(left, 0)).done:
            raise SlowStoreError(
                f"the store {store} is slow to answer; still trying" if store else "it is still being read"
            )
        with self._lock:
            self._running.pop(key, None)
        return future.result()
