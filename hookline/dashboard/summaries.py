"""Sums up every run for the table, in the background: the page lists runs before their values are read."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from hookline.dashboard.background import Background, Quiet
from hookline.dashboard.failures import explained
from hookline.dashboard.library import Library, Listed
from hookline.dashboard.summary import Summaries, Summary, from_header, summarize

_STORE_READERS = 4
_RETRY_SECONDS = 10


class Summarizer:
    """Stores have readers of their own, so that one which hangs holds up no work dir."""

    def __init__(self, library: Library, quiet: Quiet) -> None:
        self._library = library
        self._name = Path(" ".join(sorted(source.place.url for source in library.sources)))
        saved = library.cache.load(self._name, Summaries)
        self._summaries = saved.by_run if saved else {}
        self._failures: dict[str, tuple[float, Summary]] = {}
        self._resting: dict[str, float] = {}
        """Until when a live run that takes long to sum up is left alone."""
        self._lock = threading.Lock()
        self._taken: set[str] = set()
        self._workers = [Background(lambda: self._read(local=True), quiet)]
        self._workers += [Background(lambda: self._read(local=False), quiet) for _ in range(_STORE_READERS)]

    def catch_up(self, patience: float) -> None:
        """Waits up to `patience` seconds for the runs that have changed."""
        deadline = time.monotonic() + patience
        kinds = {listed.is_local for listed in self._library.runs.values() if self._is_due(listed)}
        workers = self._workers[:1] * (True in kinds) + self._workers[1:] * (False in kinds)
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.wait(deadline - time.monotonic())

    def of(self, listed: Listed) -> Summary:
        """Its `revision` tells whether it is up to date."""
        _, failed = self._failures.get(listed.run.id, (0, None))
        return failed or self._summaries.get(listed.run.id) or from_header(listed.run)

    def _is_due(self, listed: Listed) -> bool:
        if (failure := self._failures.get(listed.run.id)) and failure[1].revision == listed.revision:
            return time.monotonic() > failure[0] + _RETRY_SECONDS
        if listed.run.line.status == "running" and time.monotonic() < self._resting.get(listed.run.id, 0):
            return False
        summary = self._summaries.get(listed.run.id)
        return summary is None or summary.revision != listed.revision or failure is not None

    def _read(self, local: bool) -> Iterator[None]:
        has_news = False
        for listed in self._library.runs.values():
            with self._lock:
                if listed.is_local != local or listed.run.id in self._taken or not self._is_due(listed):
                    continue
                self._taken.add(listed.run.id)
            yield
            try:
                yield from self._library.read_slowly(listed)
                opened, began = self._library.open(listed), time.thread_time()
                self._summaries[listed.run.id] = summarize(*opened)
                self._resting[listed.run.id] = time.monotonic() + 10 * (time.thread_time() - began)
                self._failures.pop(listed.run.id, None)
                has_news |= listed.run.line.status != "running"
            except Exception as error:  # each fsspec driver has errors of its own
                problem = f"it cannot be read: {explained(error)}"
                self._failures[listed.run.id] = (
                    time.monotonic(),
                    from_header(listed.run, listed.revision, problem),
                )
            self._taken.remove(listed.run.id)
        if has_news:
            # A problem may pass while the run stays as it is, as when a fork's parent comes back.
            sound = {run: it for run, it in self._summaries.copy().items() if not it.problems}
            self._library.cache.save(
                self._name, Summaries({r: sound[r] for r in self._library.runs if r in sound})
            )
