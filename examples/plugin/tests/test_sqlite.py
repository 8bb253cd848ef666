import math
import sqlite3
from contextlib import closing

from hookline_sqlite import SqliteBackend

from loggers.testing import BackendConformance


def query(backend, sql, *parameters):
    with closing(sqlite3.connect(backend.database)) as connection:
        return connection.execute(sql, parameters).fetchall()


class TestSqlite(BackendConformance):
    def make_backend(self, folder):
        return SqliteBackend(database=str(folder / "points.db"))

    def read_points(self, backend, context):
        points = {}
        for tag, step, value in query(
            backend, "SELECT tag, step, value FROM points WHERE run = ?", context.run_id
        ):
            points.setdefault(tag, []).append(
                (step, math.nan if value is None else value)
            )  # SQLite's NaN is NULL
        return points

    def read_status(self, backend, context):
        return query(backend, "SELECT status FROM runs WHERE run = ?", context.run_id)[0][0]
