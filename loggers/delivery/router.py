"""Decides what one destination gets from each journal event."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from loggers.backends.base import Backend
from loggers.delivery.cursor import Cursor
from loggers.delivery.windows import StepAxis
from loggers.events import Artifact, Checkpoint, Dropped, End, Event, Keyed, Pause, Plan, Scalars, Start


class Router:
    """All that it remembers is in `cursor`, so it can start again from any saved one."""

    def __init__(self, name: str, backend: Backend, cursor: Cursor, notify: Callable[[str], None]) -> None:
        self._name = name
        self._backend = backend
        self._cursor = cursor
        self._notify = notify

    def route(self, event: Event) -> list[Event]:
        cursor = self._cursor
        if isinstance(event, Scalars):
            return self._rows(cursor.windows.add(event, self._backend))
        if isinstance(event, Pause):
            return self._seal()
        if isinstance(event, Start | Dropped | End):
            return []
        if isinstance(event, Plan):
            cursor.windows.total_steps = event.total_steps
        if isinstance(event, Checkpoint):
            return self._checkpoint(event)
        if isinstance(event, Artifact) and event.to not in (None, self._name):
            return []
        if isinstance(event, Keyed | Artifact) and not isinstance(event, self._backend.holds):
            kind = "file" if isinstance(event, Artifact) else type(event).__name__.lower()
            self._notify(f"cannot hold {kind}s; they stay in the run's folder")
            return []
        return [self._numbered(event)]

    def route_at_once(self, row: Scalars) -> list[Event]:
        """Without waiting to see whether more comes at the row's step."""
        windows = self._cursor.windows
        rows = windows.add(row, self._backend)
        if windows.late and self._backend.verbatim:
            windows.late.discard("time")  # it follows each checkpoint, and a line is better off not waiting
        return self._rows(rows + windows.seal(self._backend))

    def _seal(self) -> list[Event]:
        return self._rows(self._cursor.windows.seal(self._backend))

    def finish(self, *, is_final: bool) -> list[Event]:
        """What the end of an attempt lets go. A later attempt has a later last checkpoint, so ours waits."""
        cursor = self._cursor
        events = self._rows(cursor.windows.finish(self._backend))
        events += [self._numbered(row) for row in cursor.axis.release()]
        cursor.axis = StepAxis()
        cursor.seq += 1  # taken whether or not a checkpoint goes, so that replays number alike
        if is_final:
            wanted = cursor.waiting.get(self._backend.checkpoints or "")
            events += [replace(wanted, seq=cursor.seq)] if wanted else []
            if not wanted and self._backend.checkpoints == "best" and cursor.waiting:
                self._notify("checkpoints='best', but no checkpoint was marked as the best")
            cursor.waiting = {}
        return events

    def _checkpoint(self, checkpoint: Checkpoint) -> list[Event]:
        if self._backend.checkpoints == "all":
            return [self._numbered(checkpoint)]
        if self._backend.checkpoints is not None:
            self._cursor.waiting |= dict.fromkeys(checkpoint.tags, checkpoint)
        return []

    def _rows(self, rows: list[Scalars]) -> list[Event]:
        if not rows:
            return []
        if exclude := self._backend.exclude:
            rows = [replace(r, values={k: v for k, v in r.values.items() if k not in exclude}) for r in rows]
        if not self._backend.verbatim:
            repeated: list[str] = []
            rows = [placed for row in rows for placed in self._cursor.axis.place(row, repeated)]
            for tag in repeated:
                self._notify(f"{tag!r} was logged again at a step already delivered; the first value stays")
        return [self._numbered(row) for row in rows]

    def _numbered(self, event: Event) -> Event:
        self._cursor.seq += 1
        return replace(event, seq=self._cursor.seq)
