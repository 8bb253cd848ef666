"""Opens a store and reads it."""

from __future__ import annotations

import os
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO

import msgspec

from loggers._util import notices
from loggers._util.secrets import redact_text
from loggers.errors import FormatError, HooklineError, RunNotFoundError, suggest
from loggers.store import layout
from loggers.store.catalog import Catalog
from loggers.store.files import normalize_url, open_files
from loggers.store.history import StoredRun, in_order, summarize
from loggers.store.layout import Attempt, Snapshot
from loggers.store.mirror import update_mirror

STORE_VARIABLE = "HOOKLINE_STORE"
DEFAULT_STORE = "hookline-store"


class StoreNotFoundError(RunNotFoundError):
    """A path or URL leads to no store."""


def store_url(url: str | os.PathLike[str] | None = None) -> str:
    """`url`, else `HOOKLINE_STORE`, else ./hookline-store; a path is made absolute."""
    return normalize_url((os.environ.get(STORE_VARIABLE) or DEFAULT_STORE) if url is None else url)


def is_store(path_or_url: str | os.PathLike[str]) -> bool:
    try:
        open_files(normalize_url(path_or_url)).read(layout.MARKER)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


class Store:
    """A store in a folder or at an fsspec URL. Without a `url`, `HOOKLINE_STORE` or ./hookline-store."""

    def __init__(self, url: str | os.PathLike[str] | None = None, *, create: bool = False) -> None:
        self.url = store_url(url)
        self._files = open_files(self.url)
        self._attempts = Catalog(self._files, layout.ATTEMPTS, Attempt)
        self._snapshots = Catalog(self._files, layout.SNAPSHOTS, Snapshot)
        self._once = notices.Once()
        self._check_format(create)

    def __str__(self) -> str:
        return redact_text(self.url)

    def __repr__(self) -> str:
        return f"Store({str(self)!r})"

    def _check_format(self, create: bool) -> None:
        try:
            data = self._files.read(layout.MARKER)
        except (FileNotFoundError, NotADirectoryError):
            if not create:
                raise StoreNotFoundError(
                    f"there is no store at {self}. Name one with --store, store= or {STORE_VARIABLE}."
                ) from None
            self._files.write(layout.MARKER, layout.encode(layout.Marker(layout.FORMAT_VERSION)))
            return
        except Exception as error:  # each fsspec driver has its own classes
            raise HooklineError(f"cannot reach the store {self}: {notices.describe(error)}") from error
        version = layout.decode(data, layout.Marker, f"{self}/{layout.MARKER}").format
        if version > layout.FORMAT_VERSION:
            raise FormatError(
                f"the store {self} has format {version} and this hookline reads up to "
                f"{layout.FORMAT_VERSION}. Upgrade hookline to open it."
            )

    def _skip_damaged(self, error: FormatError) -> None:
        self._once.warn(str(error), f"skipped in the store {self}: {error}")

    def runs(self) -> list[StoredRun]:
        """Oldest first."""
        by_run = defaultdict(list)
        for attempt in self._attempts.load(None, self._skip_damaged):
            by_run[attempt.run].append(attempt)
        runs = (summarize(in_order(attempts)) for attempts in by_run.values())
        return sorted(runs, key=lambda run: (run.started, run.id))

    def run(self, id_or_name: str) -> StoredRun:
        """A name that several runs have is an error, since wrong weights look just like right ones."""
        if attempts := self._attempts.load(id_or_name, self._skip_damaged):
            return summarize(in_order(attempts))
        runs = self.runs()
        named = [run for run in runs if run.name == id_or_name]
        if len(named) > 1:
            raise RunNotFoundError(
                f"{len(named)} runs in the store {self} are named {id_or_name!r}. Give the id of one; "
                f"the newest come first: {', '.join(run.id for run in named[:-11:-1])}"
            )
        if not named:
            hint = suggest(id_or_name, {label for run in runs[-200:] for label in (run.id, run.name)})
            raise RunNotFoundError(f"the store {self} has no run {id_or_name!r}. {hint}")
        return named[0]

    def snapshots(self, run_id: str) -> list[Snapshot]:
        """Oldest first."""
        return settle_tags(self._snapshots.load(run_id, self._skip_damaged))

    def open_blob(self, sha256: str) -> BinaryIO:
        """The bytes as they are stored, unchecked. `pull_checkpoint` checks them."""
        return self._files.open(layout.blob_path(sha256))

    def mirror(self, run_id: str, cache_dir: str | os.PathLike[str]) -> Path:
        """Bring a local run folder below `cache_dir` up to date with the run's records, and return it."""
        attempts = self._attempts.load(run_id, self._skip_damaged)
        if not attempts:
            raise RunNotFoundError(f"the store {self} has no run with the id {run_id!r}")
        return update_mirror(self._files, self.url, in_order(attempts), Path(cache_dir))


def oldest_first(snapshots: list[Snapshot]) -> list[Snapshot]:
    return sorted(snapshots, key=lambda snapshot: (snapshot.time, snapshot.step))


def settle_tags(snapshots: list[Snapshot]) -> list[Snapshot]:
    """One run's snapshots, each tag on its newest bearer only. No pointer is stored, so none can race."""
    ordered = oldest_first(snapshots)
    bearer = {tag: snapshot for snapshot in ordered for tag in snapshot.tags}
    return [
        msgspec.structs.replace(snapshot, tags=[tag for tag in snapshot.tags if bearer[tag] is snapshot])
        for snapshot in ordered
    ]
