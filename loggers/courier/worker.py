"""One destination's thread: it polls, retries, and says once when the tracker fails and once when it is back."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import threading
import time

from loggers.backends.base import Backend
from loggers.backends.registry import configure
from loggers.courier.cursor import MAX_LISTED, cursor_path
from loggers.courier.delivery import Delivery
from loggers.courier.protocol import Notice, Order, Reporter
from loggers.digest import size_of
from loggers.errors import BlockedError, FormatError
from loggers.events import Artifact, Checkpoint
from loggers.journal.folder import RunFolder
from loggers.journal.locks import Lock
from loggers.notices import describe

_POLL_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 4.0
_CALM_SECONDS = 5.0
"""A tracker that fails now and then is having one outage, not many."""
_START_UP_SECONDS = 120.0
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 1 << 20
_importing = threading.Lock()


class Worker(threading.Thread):
    def __init__(self, folder: RunFolder, order: Order, ended: threading.Event, report: Reporter) -> None:
        super().__init__(name=order.name, daemon=True)
        self.position = 0
        self._folder = folder
        self._order = order
        self._ended = ended
        self._report = report
        self._told: set[str] = set()
        self._failures = 0
        self._furthest: tuple[int, ...] = ()
        self._failed_at: float | None = None
        self._progress_at = time.monotonic()
        self._allowance = _START_UP_SECONDS
        """Extra patience for work that shows no progress until it is done."""

    def stalled_for(self, since: float) -> float:
        return time.monotonic() - max(self._progress_at + self._allowance, since)

    def run(self) -> None:
        try:
            backend = self._load()
            self._progress_at, self._allowance = time.monotonic(), 0.0
            path = cursor_path(self._folder, self.name, "lock")
            path.parent.mkdir(exist_ok=True)
            lock = Lock(path)
            while not lock.acquire(timeout=1.0):
                self._notify("is being delivered by another process; waiting for it")
            try:
                self._deliver(backend)
            finally:
                lock.release()
        except (Exception, SystemExit) as error:
            self._report(Notice(f"{self.name} cannot be delivered: {describe(error)}"))

    def _load(self) -> Backend:
        with _importing:  # SDKs that import each other's parts deadlock when imported side by side
            backend = configure(pkgutil.resolve_name(self._order.backend), self._order.options)
            for module in backend.requires:
                importlib.import_module(module)
        with contextlib.suppress(Exception):  # `open` meets the same fault, and reports and retries it
            backend.prepare()
        return backend

    def _deliver(self, backend: Backend) -> None:
        delivery: Delivery | None = None
        while delivery is None or not delivery.done:
            try:
                delivery = delivery or Delivery(
                    self._folder, self.name, backend, self._order.through, self._notify
                )
                self._advance(delivery, backend)
            except Exception as error:
                is_final = isinstance(error, BlockedError) and self._ended.is_set() and self._failures > 0
                if is_final or isinstance(error, FormatError):
                    raise
                self._back_off(error)
        self._report_recovery()

    def _advance(self, delivery: Delivery, backend: Backend) -> None:
        sending = delivery.outbox[0] if delivery.outbox else None
        if sending and isinstance(upload := sending[0], Checkpoint | Artifact) and not self._failures:
            self._allowance += _upload_seconds(self._folder, upload)
        if not delivery.advance():
            if self._failed_at and time.monotonic() - self._failed_at > _CALM_SECONDS:
                self._report_recovery()
            if not delivery.done:
                self._wait(_POLL_SECONDS)
        elif sending is not None and (reached := _reach(delivery)) > self._furthest:
            self._furthest = reached  # what is sent again after a rewind is no progress
            self._failures, self._progress_at = 0, time.monotonic()
            if not backend.durable_on_close:
                self._allowance = 0.0
        if not delivery.outbox:
            self.position = delivery.cursor.journal_seq

    def _back_off(self, error: Exception) -> None:
        if self._failed_at is None:
            self._report(
                Notice(
                    f"{self.name} is failing ({describe(error)}). Its points are kept and will be sent again."
                )
            )
        self._failures, self._failed_at, self._allowance = self._failures + 1, time.monotonic(), 0.0
        seconds = min(0.1 * 2 ** min(self._failures, 10), _MAX_BACKOFF_SECONDS)
        if self._ended.is_set():
            time.sleep(min(seconds, 1.0))
        else:
            self._ended.wait(seconds)

    def _wait(self, seconds: float) -> None:
        if self._ended.wait(seconds):
            time.sleep(0.01)

    def _report_recovery(self) -> None:
        if self._failed_at is not None:
            self._failed_at = None
            self._report(Notice(f"{self.name} is back and has caught up", is_warning=False))

    def _notify(self, message: str) -> None:
        if message not in self._told and len(self._told) < MAX_LISTED:
            self._told.add(message)
            self._report(Notice(f"{self.name}: {message}"))


def _reach(delivery: Delivery) -> tuple[int, ...]:
    cursor = delivery.cursor
    return cursor.attempt, cursor.offset, cursor.ending is not None, -len(delivery.outbox)


def _upload_seconds(folder: RunFolder, upload: Checkpoint | Artifact) -> float:
    if isinstance(upload, Checkpoint):
        return upload.size / _SLOWEST_UPLOAD_BYTES_PER_SECOND
    path = folder.path / upload.file
    is_staged = path.exists() and path.resolve().is_relative_to(folder.path.resolve())
    return size_of(path) / _SLOWEST_UPLOAD_BYTES_PER_SECOND if is_staged else 0.0
