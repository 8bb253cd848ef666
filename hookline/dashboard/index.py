"""Gives a run's record or summary, and reads only what was added since it was last asked."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hookline.dashboard.cache import Cache, digest_to
from hookline.dashboard.scanners import scanning_ahead
from hookline.dashboard.summary import Summary, summarize
from loggers.errors import FormatError
from loggers.journal.folder import RunFolder
from loggers.journal.locks import is_held
from loggers.journal.reader import read_starts, read_status
from loggers.record import RunRecord
from loggers.record.scan import Scan

_MAX_OPEN_RUNS = 100  # each mapped scan holds a file descriptor
_WORTH_SAVING_BYTES = 256 << 10


@dataclass
class _Followed:
    scan: Scan
    digest: bytes
    saved: int
    """How much of the journal the cache on disk covers."""


@dataclass
class _OpenRun:
    lock: threading.Lock = field(default_factory=threading.Lock)
    journals: dict[Path, _Followed] = field(default_factory=dict)
    record: RunRecord | None = None
    revision: str = ""


class Index:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._spare_cores = threading.Lock()
        self._open: OrderedDict[RunFolder, _OpenRun] = OrderedDict()
        self._summaries: dict[RunFolder, Summary] = {}

    def record(self, folder: RunFolder) -> RunRecord:
        revision = revision_of(folder)
        run = self._opened(folder)
        with run.lock:
            if run.record is None or run.revision != revision:
                run.record = RunRecord(folder, lambda journal: self._scanned(run, journal))
                run.revision = revision
            return run.record

    def summary(self, folder: RunFolder, deadline: float) -> Summary:
        """What could not be read by `deadline` is left for the next call, and the summary says so."""
        revision = revision_of(folder)
        summary = self._summaries.get(folder) or self._cache.load(folder.path, Summary)
        if summary is None or summary.revision != revision:
            if self._catch_up(folder, deadline):
                summary = summarize(self.record(folder), revision)
                if summary.status != "running":
                    self._cache.save(folder.path, summary)
            elif summary is None:
                summary = _from_headers(folder)
            else:
                summary.indexed = False
        self._summaries[folder] = summary
        return summary

    @contextlib.contextmanager
    def reading(self, folders: Iterable[RunFolder]) -> Iterator[None]:
        """For a caller that is about to ask for these records in turn. One at a time gets the spare cores."""
        with contextlib.ExitStack() as stack:
            if self._spare_cores.acquire(blocking=False):
                stack.callback(self._spare_cores.release)
                unread = [journal for folder in folders for journal in self._unread(folder)]
                stack.enter_context(scanning_ahead(self._cache, unread))
            yield

    def _unread(self, folder: RunFolder) -> list[Path]:
        if folder in self._open:
            return []
        try:
            revision_of(folder)  # refuses links
            journals = map(folder.journal, folder.attempts())
            return [journal for journal in journals if not self._cache.has_scan(journal)]
        except (OSError, FormatError):
            return []  # `record` meets the same error

    def _opened(self, folder: RunFolder) -> _OpenRun:
        with self._lock:
            run = self._open.setdefault(folder, _OpenRun())
            self._open.move_to_end(folder)
            if len(self._open) > _MAX_OPEN_RUNS:
                self._open.popitem(last=False)
            return run

    def _catch_up(self, folder: RunFolder, deadline: float) -> bool:
        if (left := deadline - time.monotonic()) <= 0:
            return False
        run = self._opened(folder)
        if not run.lock.acquire(timeout=min(left, threading.TIMEOUT_MAX)):
            return False
        try:
            return all(self._follow(run, folder.journal(attempt), deadline) for attempt in folder.attempts())
        finally:
            run.lock.release()

    def _scanned(self, run: _OpenRun, journal: Path) -> Scan:
        self._follow(run, journal, math.inf)
        return run.journals[journal].scan

    def _follow(self, run: _OpenRun, journal: Path, deadline: float) -> bool:
        followed = run.journals.get(journal)
        if followed is None or followed.digest != digest_to(journal, followed.scan.offset):
            scan = self._cache.load_scan(journal) or Scan(journal)
            followed = run.journals[journal] = _Followed(scan, b"", saved=scan.offset)
        complete = followed.scan.advance(deadline)
        offset = followed.scan.offset
        followed.digest = digest_to(journal, offset)
        # A live run is saved each time that it has grown by a quarter, which bounds the rewriting.
        if complete and offset - followed.saved > max(_WORTH_SAVING_BYTES, followed.saved // 4):
            self._cache.save_scan(followed.scan)
            followed.saved = offset
            mapped = self._cache.load_scan(journal)
            if mapped is not None and mapped.offset == offset:
                followed.scan = mapped  # the same numbers, in memory that the system can take back
        return complete


def revision_of(folder: RunFolder) -> str:
    facts: list[object] = [is_held(folder.writer_lock)]
    with os.scandir(folder.path) as entries:
        journals = sorted((entry for entry in entries if entry.name.endswith(".jsonl")), key=os.fspath)
    for journal in journals:
        if not journal.is_file(follow_symlinks=False):
            raise FormatError(f"{journal.path} is a link or a special file, and those are not served")
        stat = journal.stat()
        facts += [journal.name, stat.st_size, stat.st_mtime_ns]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _from_headers(folder: RunFolder) -> Summary:
    starts = read_starts(folder)
    return Summary(
        id=starts[-1].run,
        name=starts[-1].name,
        status=read_status(folder),
        started=starts[0].time,
        tags=starts[-1].tags,
        revision="",
        indexed=False,
    )
