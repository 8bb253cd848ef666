"""A backend that keeps points in SQLite. The tables' keys make a repeated write harmless."""

import os
import sqlite3
from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from loggers import Backend, Context
from loggers.events import Event, Scalars, Status

TABLES = """
CREATE TABLE IF NOT EXISTS runs (run TEXT PRIMARY KEY, name TEXT, status TEXT);
CREATE TABLE IF NOT EXISTS points (run TEXT, tag TEXT, step INTEGER, value REAL, PRIMARY KEY (run, tag, step));
"""


class SqliteBackend(Backend, kw_only=True):
    database: str = "points.db"

    def resolve(self) -> Self:
        # `hookline sync` may finish the delivery from another folder.
        return replace(self, database=os.path.abspath(self.database))

    def open(self, context: Context) -> None:
        self._run = context.run_id
        self._connection = sqlite3.connect(self.database, check_same_thread=False)
        with self._connection:
            self._connection.executescript(TABLES)
            self._connection.execute("REPLACE INTO runs VALUES (?, ?, 'running')", (self._run, context.name))

    def write(self, events: Sequence[Event]) -> None:
        rows = [event for event in events if isinstance(event, Scalars)]
        points = [(self._run, tag, row.step, value) for row in rows for tag, value in row.by_tag().items()]
        with self._connection:
            self._connection.executemany("REPLACE INTO points VALUES (?, ?, ?, ?)", points)

    def close(self, status: Status) -> None:
        with self._connection:
            self._connection.execute("UPDATE runs SET status = ? WHERE run = ?", (status, self._run))
        self._connection.close()
