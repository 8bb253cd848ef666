"""Every run that the dashboard serves, by id. A run that is in several places is there once."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from hookline.dashboard.cache import Cache
from hookline.dashboard.index import Index
from hookline.dashboard.sources import Listing, Source
from hookline.dashboard.summary import Summary
from loggers._util import notices
from loggers._util.homes import user_folder
from loggers.delivery.backlog import backlog
from loggers.errors import HooklineError, RunNotFoundError
from loggers.journal.folder import RunFolder
from loggers.record import RunRecord
from loggers.store import Store, StoredRun

_SETTLED_SECONDS = 30
_SLICE_SECONDS = 0.02
_UNREADABLE = (HooklineError, OSError, OverflowError)


@dataclass(frozen=True)
class Entry:
    summary: Summary
    where: str
    origin: RunFolder | Store
    """Where its points are read from. A work dir comes first: it has every step and is never behind."""
    store: Store | None = None


class Library:
    def __init__(self, locations: Sequence[str | os.PathLike[str]]) -> None:
        self.sources = [Source(location) for location in locations]
        self._home = user_folder("cache")
        cache = Cache(self._home)
        cache.prune()
        self._index = Index(cache)
        self._entries: dict[str, Entry] = {}
        self._mirrors: dict[str, tuple[str, RunFolder]] = {}
        self._settled: dict[RunFolder, tuple[str, float]] = {}

    def refresh(self, patience: float) -> tuple[list[Entry], list[str]]:
        """The runs, newest first, and what went wrong. Journals are read for `patience` seconds at most."""
        listings = [(source, source.listing()) for source in self.sources]
        problems = [listing.problem for _, listing in listings if listing.problem]
        deadline = time.monotonic() + patience
        entries: dict[str, Entry] = {}
        for source, folder in _newest_first(listings):
            try:
                entry = Entry(self._index.summary(folder, deadline), _where(source, folder), folder)
            except _UNREADABLE as error:
                if folder.path.exists():
                    problems.append(f"Cannot read the run {folder.path}: {notices.describe(error)}")
                continue
            copy = entries.get(entry.summary.id)
            if copy is None or (entry.summary.step or 0) > (copy.summary.step or 0):
                entries[entry.summary.id] = entry
        for store, run in (found for _, listing in listings for found in listing.stored):
            known = entries.get(run.id) or Entry(self._stored_summary(run, deadline), str(store), store)
            entries[run.id] = replace(known, store=known.store or store)
        self._entries = entries
        return sorted(entries.values(), key=lambda entry: -entry.summary.started), problems

    def index_all(self) -> Iterator[None]:
        """Reads every run in the work dirs, and yields after each moment's work."""
        listings = [(source, source.listing()) for source in self.sources if source.folder]
        for _, folder in _newest_first(listings):
            with contextlib.suppress(*_UNREADABLE):  # `refresh` meets the same error, and reports it
                yield
                while not self._index.summary(folder, time.monotonic() + _SLICE_SECONDS).indexed:
                    yield

    def entry(self, run_id: str) -> Entry:
        if run_id not in self._entries:
            self.refresh(patience=0)
        if (entry := self._entries.get(run_id)) is None:
            raise RunNotFoundError(f"there is no run {run_id!r} in {', '.join(map(str, self.sources))}")
        return entry

    def record(self, run_id: str) -> RunRecord:
        entry = self.entry(run_id)
        if isinstance(entry.origin, RunFolder):
            return self._index.record(entry.origin)
        revision, mirror = self._mirrors.get(run_id, ("", None))
        if mirror is None or revision != entry.summary.revision or not mirror.path.exists():
            mirror = RunFolder(entry.origin.mirror(run_id, self._home / ".mirrors"))
            self._mirrors[run_id] = entry.summary.revision, mirror
        record = self._index.record(mirror)
        record.status = entry.summary.status  # nobody holds a mirror's lock, so it would look killed
        return record

    def reading(self, run_ids: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        """Within it, asking for these runs' records in turn is quicker."""
        if any(run_id not in self._entries for run_id in run_ids):
            self.refresh(patience=0)
        origins = (entry.origin for run_id in run_ids if (entry := self._entries.get(run_id)))
        return self._index.reading(origin for origin in origins if isinstance(origin, RunFolder))

    def backlog(self, entry: Entry) -> dict[str, int]:
        """Undelivered events by destination. A run that had none, and has not changed, is seldom asked."""
        if not isinstance(folder := entry.origin, RunFolder):
            return {}
        revision, until = self._settled.get(folder, ("", 0.0))
        if revision == entry.summary.revision and time.monotonic() < until:
            return {}
        waiting = {name: count for name, count in backlog(folder).items() if count}
        if not waiting:
            self._settled[folder] = entry.summary.revision, time.monotonic() + _SETTLED_SECONDS
        return waiting

    def serves(self, path: Path) -> bool:
        real = path.resolve()
        return any(source.folder and real.is_relative_to(source.folder.resolve()) for source in self.sources)

    def _stored_summary(self, run: StoredRun, deadline: float) -> Summary:
        """The store has no best values. They are known once the run has been opened."""
        summary = Summary(
            id=run.id,
            name=run.name,
            status=run.status,
            started=run.started,
            tags=run.tags,
            revision=f"{run.updated} {run.last_step} {run.status}",
            step=run.last_step,
            total_steps=run.total_steps,
            last=run.last_values,
        )
        _, mirror = self._mirrors.get(run.id, ("", None))
        if mirror is None or not mirror.path.exists():
            return summary
        return msgspec.structs.replace(summary, best=self._index.summary(mirror, deadline).best)


def _newest_first(listings: Sequence[tuple[Source, Listing]]) -> list[tuple[Source, RunFolder]]:
    found = [(source, folder) for source, listing in listings for folder in listing.folders]
    return sorted(found, key=lambda pair: pair[1].path.name, reverse=True)  # ids begin with the date


def _where(source: Source, folder: RunFolder) -> str:
    """The work dir, from the served folder's name down."""
    above = os.path.dirname(source.url).rstrip("/") + "/"
    return str(folder.work_dir).removeprefix(above).encode(errors="replace").decode()
