"""Gives a journal's scan, and reads only what was added since it was last asked."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path

from hookline.dashboard.cache import Cache, digest_to
from loggers.record.scan import Scan

_MAX_OPEN_JOURNALS = 1000  # each mapped scan holds a file descriptor
_WORTH_SAVING_BYTES = 256 << 10


@dataclass
class _Followed:
    lock: threading.Lock = field(default_factory=threading.Lock)
    scan: Scan | None = None
    digest: bytes = b""
    saved: int = 0
    """How much of the journal the cache on disk covers."""


class Index:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        self._open: OrderedDict[Path, _Followed] = OrderedDict()

    def scan(self, journal: Path) -> Scan:
        """A copy that later reading leaves alone, since a run and its forks share a journal."""
        followed = self._followed(journal)
        with followed.lock:
            scan, _ = self._advance(followed, journal, math.inf)
            blocks = {shape: list(pieces) for shape, pieces in scan.blocks.items()}
            return replace(scan, blocks=blocks, events=list(scan.events), problems=list(scan.problems))

    def catch_up(self, journal: Path, deadline: float) -> bool:
        """False if the monotonic clock passed `deadline` first. The next call goes on from there."""
        followed = self._followed(journal)
        with followed.lock:
            return self._advance(followed, journal, deadline)[1]

    def _followed(self, journal: Path) -> _Followed:
        with self._lock:
            followed = self._open.setdefault(journal, _Followed())
            self._open.move_to_end(journal)
            if len(self._open) > _MAX_OPEN_JOURNALS:
                self._open.popitem(last=False)
            return followed

    def _advance(self, followed: _Followed, journal: Path, deadline: float) -> tuple[Scan, bool]:
        scan = followed.scan
        if scan is None or followed.digest != digest_to(journal, scan.offset):
            scan = followed.scan = self._cache.load_scan(journal) or Scan(journal)
            followed.saved = scan.offset
        complete = scan.advance(deadline)
        followed.digest = digest_to(journal, scan.offset)
        # A live run is saved each time that it has grown by a quarter, which bounds the rewriting.
        if complete and scan.offset - followed.saved > max(_WORTH_SAVING_BYTES, followed.saved // 4):
            self._cache.save_scan(scan)
            followed.saved = scan.offset
            mapped = self._cache.load_scan(journal)
            if mapped is not None and mapped.offset == scan.offset:
                scan = followed.scan = mapped  # the same numbers, in memory that the system can take back
        return scan, complete
