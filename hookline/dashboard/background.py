"""Indexes runs in the moments when no request is being answered."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Background:
    """`work` yields after each short slice. Two busy threads would only take the interpreter from each other."""

    def __init__(self, work: Callable[[], Iterator[None]]) -> None:
        self._work = work
        self._requests = 0
        self._quiet = threading.Condition()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Does nothing while the last round is still going."""
        with self._quiet:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="hookline-index", daemon=True)
                self._thread.start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._quiet:
            self._requests += 1
        try:
            yield
        finally:
            with self._quiet:
                self._requests -= 1
                self._quiet.notify()

    def _run(self) -> None:
        for _ in self._work():
            with self._quiet:
                self._quiet.wait_for(lambda: not self._requests)
