"""Delivery from the training process, at once and without a cursor: the console, and backends for tests."""

from __future__ import annotations

from loggers._util import notices
from loggers.backends.base import Backend
from loggers.delivery.batches import BatchWriter, batches, make_context
from loggers.delivery.cursor import Cursor
from loggers.delivery.router import Router
from loggers.events import End, Event, Scalars, Start
from loggers.journal.folder import RunFolder


class InProcessDelivery:
    """A failure costs this destination its rows, with a warning. The journal still has them."""

    def __init__(self, folder: RunFolder, start: Start, name: str, backend: Backend) -> None:
        self._name = name
        self._backend = backend
        self._once = notices.Once()
        cursor = Cursor()
        self._router = Router(name, backend, cursor, self._notify)
        self._batches = BatchWriter(backend, folder, cursor, self._notify)
        self._context = make_context(folder, [start], cursor, self._notify)
        self._is_open = False

    def deliver(self, event: Event) -> None:
        try:
            if not self._is_open:
                self._backend.open(self._context)
                self._is_open = True
            if isinstance(event, Scalars):
                if rows := self._router.route_at_once(event):
                    self._backend.write(rows)
                return
            events = (
                self._router.finish(is_final=True) if isinstance(event, End) else self._router.route(event)
            )
            for batch in batches(events, self._backend.batch_size):
                self._batches.send(batch)
            if isinstance(event, End):
                self._backend.close(event.status)
        except Exception as error:
            self._once.warn(
                type(error).__name__,
                f"{self._name} failed ({notices.describe(error)}). Training continues; the journal has its points.",
            )

    def _notify(self, message: str) -> None:
        self._once.warn(message, f"{self._name}: {message}")
