"""Works in the moments when no chart is being waited for. Two busy threads would only slow each other."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Quiet:
    def __init__(self) -> None:
        self._requests = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def broken(self) -> Iterator[None]:
        with self._changed:
            self._requests += 1
        try:
            yield
        finally:
            with self._changed:
                self._requests -= 1
                self._changed.notify_all()

    def wait(self) -> None:
        """But not for ever: a request may itself be waiting, for a store."""
        with self._changed:
            self._changed.wait_for(lambda: not self._requests, timeout=1)


class Background:
    """`work` yields after each short slice."""

    def __init__(self, work: Callable[[], Iterator[None]], quiet: Quiet) -> None:
        self._work, self._quiet = work, quiet
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Does nothing while the last round is still going."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=self._run, name="hookline-index", daemon=True)
                thread.start()
                self._thread = thread

    def wait(self, seconds: float) -> None:
        if self._thread is not None:
            self._thread.join(max(seconds, 0))

    def _run(self) -> None:
        for _ in self._work():
            self._quiet.wait()
