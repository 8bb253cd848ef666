"""Which runs a command's arguments mean, and what to call them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping

from loggers._util.secrets import redact_text
from loggers.errors import ArgumentError, RunNotFoundError
from loggers.journal.folder import find_runs
from loggers.record.run import RunRecord, read_folder

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def as_list(paths: Paths) -> list[str | os.PathLike[str]]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def read_runs(paths: Paths) -> list[RunRecord]:
    """Every run at or below each path, once. Those below one path come oldest first."""
    records: dict[str, RunRecord] = {}
    for path in as_list(paths):
        folders = find_runs(path) if os.path.isdir(path) else []
        if not folders:
            raise RunNotFoundError(_why_no_run(os.fspath(path)))
        for record in sorted(map(read_folder, folders), key=lambda record: record.started):
            records.setdefault(record.id, record)
    if not records:
        raise ArgumentError("give at least one run or work dir")
    return list(records.values())


def _why_no_run(path: str) -> str:
    from loggers.store import is_store

    if "://" in path or (os.path.isdir(path) and is_store(path)):
        return f"{redact_text(path)} is no work dir. `hookline ui` opens a store, and gives its runs as CSV."
    if not os.path.exists(path):
        return f"{path} does not exist."
    problem = "holds no run" if os.path.isdir(path) else "is a file, not a run's folder"
    return f"{path} {problem}. `hookline import` turns old logs into runs."


def distinct_labels(names: Mapping[str, str]) -> dict[str, str]:
    """By run id: the run's name, with the end of its id where several runs share the name."""
    shared = Counter(names.values())
    short = {run: name if shared[name] == 1 else f"{name} ({run[-4:]})" for run, name in names.items()}
    shared = Counter(short.values())
    return {run: label if shared[label] == 1 else f"{names[run]} ({run})" for run, label in short.items()}
