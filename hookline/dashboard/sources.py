"""One folder or URL from the command line, and the runs that it holds."""

from __future__ import annotations

import os
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from loggers._util import notices
from loggers._util.secrets import redact_text
from loggers.errors import RunNotFoundError
from loggers.journal.folder import RunFolder, find_runs
from loggers.store import Store, StoredRun, is_store
from loggers.store.files import normalize_url
from loggers.store.layout import MARKER


@dataclass(frozen=True)
class Listing:
    folders: list[RunFolder] = field(default_factory=list)
    stored: list[tuple[Store, StoredRun]] = field(default_factory=list)
    problem: str = ""


class Source:
    """A work dir, a folder of work dirs, or a store. A store just inside a folder is found too."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.url = normalize_url(location)
        self.folder = None if "://" in self.url else Path(self.url)
        if self.folder is not None and not self.folder.is_dir():
            raise RunNotFoundError(
                f"{location} is not a folder. Give a work dir, or a store's folder or URL."
            )
        self._stores: dict[str, Store] = {}
        self._listing: Listing | None = None
        self._fresh_until = 0.0
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return redact_text(self.url)

    def listing(self) -> Listing:
        """A large tree or a distant bucket is listed less often, and one caller's wait is not another's."""
        if self._lock.acquire(blocking=self._listing is None):
            try:
                if (began := time.monotonic()) >= self._fresh_until:
                    self._listing = self._list_or_explain()
                    took = time.monotonic() - began
                    self._fresh_until = began + took + min(10 * took, 60)
            finally:
                self._lock.release()
        return self._listing or Listing()

    def _list_or_explain(self) -> Listing:
        try:
            return self._list()
        except Exception as error:  # each fsspec driver has errors of its own
            return replace(
                self._listing or Listing(), problem=f"Cannot list {self}: {notices.describe(error)}"
            )

    def _list(self) -> Listing:
        if self.url in self._stores or is_store(self.url):
            return Listing(stored=self._stored(self.url))
        if self.folder is None:
            return Listing(problem=f"There is no store at {self} yet.")
        inner = sorted(marker.parent for marker in self.folder.glob(f"*/{MARKER}"))
        stored = [run for path in inner if not path.is_symlink() for run in self._stored(str(path))]
        return Listing(find_runs(self.folder), stored)

    def _stored(self, url: str) -> list[tuple[Store, StoredRun]]:
        if url not in self._stores:
            self._stores[url] = Store(url)
        return [(self._stores[url], run) for run in self._stores[url].runs()]
