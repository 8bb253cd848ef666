"""The snapshot store as a destination."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import msgspec

from loggers.backends.base import Backend, CheckpointPolicy, Context
from loggers.errors import BlockedError, FormatError
from loggers.events import Artifact, Checkpoint, Event, Histogram, Image, Status, Text
from loggers.journal.folder import RunFolder, is_safe_name
from loggers.journal.reader import read_start
from loggers.store.layout import Attempt
from loggers.store.store import STORE_VARIABLE, Store, store_url
from loggers.store.writer import AttemptWriter


class StoreBackend(Backend, kw_only=True):
    store: str | None = None
    """A folder or an fsspec URL; `HOOKLINE_STORE` or ./hookline-store if not given."""
    run_name: str | None = None
    """The run's name in the store, if not its own."""
    tags: dict[str, str] = {}
    checkpoints: CheckpointPolicy = "last"

    holds: ClassVar[tuple[type[Event], ...]] = (Text, Image, Histogram, Artifact, Checkpoint)
    portable: ClassVar[frozenset[str]] = frozenset({"run_name", "tags"})
    environment: ClassVar[Mapping[str, str]] = {"store": STORE_VARIABLE}
    verbatim: ClassVar[bool] = True

    def resolve(self) -> Self:
        return msgspec.structs.replace(self, store=store_url(self.store))

    def open(self, context: Context) -> None:
        # Events are numbered alike only under one cursor, so each cursor writes under keys of its own.
        if "writer" not in context.state:
            context.state["writer"] = secrets.token_hex(6)
            context.save_state()
        if not is_safe_name(key := f"{context.attempt:03d}-{context.state['writer']}"):
            raise BlockedError(
                f"the store's cursor in {context.folder} is damaged. Delete it and sync again."
            )
        attempt = Attempt(
            run=context.run_id,
            key=key,
            number=context.attempt,
            name=self.run_name or context.name,
            started=_attempt_started(context),
            tags={**context.tags, **self.tags},
        )
        try:
            self._writer = AttemptWriter(Store(self.store, create=True)._files, attempt)
        except FormatError as error:
            raise BlockedError(str(error)) from error

    def write(self, events: Sequence[Event]) -> None:
        self._writer.write(events)

    def close(self, status: Status) -> None:
        self._writer.close(status)


def _attempt_started(context: Context) -> float:
    journal = RunFolder(context.folder).journal(context.attempt)
    start = read_start(journal) if journal.exists() else None
    return context.started if start is None else start.time
