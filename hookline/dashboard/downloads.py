"""A run's checkpoints and files, from its work dirs and from its stores. Each row stands for one save."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from msgspec.structs import replace

from hookline.dashboard.content import Content, local_content, stored_content, zipped
from hookline.dashboard.failures import explained
from hookline.dashboard.library import Library
from hookline.dashboard.media import file_of
from hookline.dashboard.patience import Calls
from loggers.errors import FormatError, RunNotFoundError
from loggers.events import Artifact, Checkpoint
from loggers.journal.folder import RunFolder, resolve_inside
from loggers.journal.staging import locate
from loggers.record import RunRecord
from loggers.store import Snapshot
from loggers.sweep.metrics import headline_tags


@dataclass
class Download:
    name: str
    kind: str
    step: int
    times: list[float]
    """When it was logged. One file may be announced twice, as `last` and then as `best`."""
    mark: str
    """Tells it from another of the same name and step."""
    size: int | None = None
    epoch: int | None = None
    tags: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    superseded: bool = False
    path: str = ""
    problem: str = ""
    places: dict[str, Callable[[], Content | None]] = field(default_factory=dict)
    """Where the bytes seem to be. To be sure may take a checksum, so that waits for the download."""

    @property
    def short_key(self) -> str:
        return f"{self.kind}/{self.step}/{self.name}"

    @property
    def key(self) -> str:
        return f"{self.short_key}@{self.times[0]!r}-{self.mark}"

    def describe(self) -> dict[str, Any]:
        metrics = {tag: self.metrics[tag] for tag in headline_tags(self.metrics)[::-1] or self.metrics}
        return vars(self) | {"key": self.key, "places": list(self.places), "metrics": metrics}

    def open(self) -> tuple[str, Iterator[bytes]]:
        """A name to save it under, and its bytes. A folder becomes a zip."""
        name = PurePosixPath(self.name).name or "snapshot"
        for find in self.places.values():
            if (content := find()) is not None:
                return (f"{name}.zip", zipped(content)) if isinstance(content, dict) else (name, content())
        raise RunNotFoundError(
            self.problem or f"{self.name} of step {self.step} has been deleted or overwritten"
        )


class Downloads:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._calls = Calls[list[Snapshot]]()
        self._failures: dict[tuple[str, str], str] = {}

    def describe(self, run_ids: Sequence[str]) -> dict[str, list[dict[str, Any]]]:
        began = time.monotonic()
        for run_id in run_ids:
            for store in self._library.find(run_id).run.stores:
                self._calls.start((store.url, run_id), functools.partial(store.snapshots, run_id))
        return {run_id: self._describe(run_id, began) for run_id in run_ids}

    def _describe(self, run_id: str, began: float) -> list[dict[str, Any]]:
        """A browser shows nothing of a failed download's answer, so the reason comes with the next listing."""
        downloads = self._list(run_id, began)
        namesakes = Counter((item.short_key, item.superseded) for item in downloads)
        for item in downloads:
            item.problem = self._failures.get((run_id, item.key), "" if item.places else item.problem)
            item.path = item.path if namesakes[item.short_key, item.superseded] > 1 else ""
        return [item.describe() for item in downloads]

    def open(self, run_id: str, key: str) -> tuple[str, Iterator[bytes]]:
        """A key without its mark means the newest of that name and step."""
        item = next((item for item in self._list(run_id) if key in (item.key, item.short_key)), None)
        if item is None:
            raise RunNotFoundError(f"the run {run_id} has no snapshot {key!r}")
        self._failures.pop((run_id, item.key), None)

        def remembering_failure() -> Iterator[Any]:
            try:
                name, chunks = item.open()
                yield name
                yield from chunks
            except Exception as error:  # each fsspec driver has errors of its own
                self._failures[run_id, item.key] = f"The download failed: {explained(error)}"
                raise

        return next(parts := remembering_failure()), parts

    def _list(self, run_id: str, began: float | None = None) -> list[Download]:
        """Newest first. One that is in a work dir and in a store is taken from the work dir."""
        run = self._library.find(run_id).run
        found = list(self._local(run_id)) if run.folders else []
        bearers = {tag: item.step for item in found for tag in item.tags}
        by_save = {(item.short_key, at): item for item in found for at in item.times}
        for store in run.stores:
            try:
                snapshots = self._calls.result(
                    (store.url, run_id), functools.partial(store.snapshots, run_id), store, began
                )
            except Exception:  # the banner names a store that cannot be listed
                if not found:
                    raise
                continue
            for snapshot in snapshots:
                stored = _stored(snapshot)
                item = by_save.setdefault((stored.short_key, snapshot.time), stored)
                if item is stored:
                    item.tags = [tag for tag in item.tags if bearers.get(tag, item.step) == item.step]
                    found.append(item)
                item.places.setdefault("store", functools.partial(stored_content, store, snapshot))
        return sorted(found, key=lambda item: (item.step, not item.superseded))[::-1]

    def _local(self, run_id: str) -> Iterator[Download]:
        """Oldest first. A copy of a stored attempt names no file: the store lists its snapshots."""
        record = self._library.record(run_id)
        records = [*(self._library.earlier(run_id, attempt) for attempt in record.attempts[:-1]), record]
        saves = {(saved.time, saved.seq): (each, saved) for each in records for saved in each.checkpoints}
        standing = {(saved.time, saved.seq) for saved in record.checkpoints}
        bearers = {tag: saved.step for saved in record.checkpoints for tag in saved.tags}
        if "last" in bearers:  # an evaluation job may save an earlier step's model
            bearers["last"] = max(saved.step for saved in record.checkpoints if "last" in saved.tags)
        measured = {each: _measured(each) for each in records}
        newest = {(each.folder_of(saved).work_dir, saved.path): key for key, (each, saved) in saves.items()}
        rows: dict[object, Download] = {}
        for key, (each, saved) in saves.items():
            if saved.file:
                folder, file = file_of(each, saved)
                is_newest = newest[folder.work_dir, saved.path] == key
                item = self._checkpoint(folder, replace(saved, file=file), is_newest)
                item.superseded, item.metrics = (
                    key not in standing,
                    saved.metrics | measured[each][saved.step],
                )
                item.tags = [tag for tag in saved.tags if not item.superseded and bearers[tag] == saved.step]
                same = (each, folder, saved.path, saved.name, saved.step)
                if earlier := rows.pop(same, None):
                    item.times, item.tags = (
                        [*item.times, *earlier.times],
                        [*dict.fromkeys(earlier.tags + item.tags)],
                    )
                rows[same] = item
        yield from rows.values()
        yield from filter(None, (self._artifact(record, artifact) for artifact in record.artifacts))

    def _checkpoint(self, folder: RunFolder, saved: Checkpoint, is_newest: bool) -> Download:
        roots = self._library.roots(folder)

        def find() -> Content | None:
            path = locate(folder, saved, roots)
            return local_content(path) if path is not None and self._library.serves(folder, path) else None

        item = Download(
            saved.name, "checkpoint", saved.step, [saved.time], str(saved.seq), saved.size, saved.epoch
        )
        item.path, original = saved.path, folder.work_dir / saved.path.replace("\0", "")
        staged = _existing(folder.path, saved.file)
        if not staged and not is_newest:
            item.problem = "Overwritten by a later save."
        elif not self._library.serves(folder, staged or original):
            item.problem = f"Outside the folders that are served. Give `hookline ui` {original.parent} too."
        elif staged or original.exists():
            item.places["work dir"] = find
        return item

    def _artifact(self, record: RunRecord, artifact: Artifact) -> Download | None:
        item = Download(artifact.name, artifact.kind, artifact.step, [artifact.time], str(artifact.seq))
        folder, file = file_of(record, artifact)
        if (path := _existing(folder.path, file)) and self._library.serves(folder, path):
            item.size = path.stat().st_size if path.is_file() else None
            item.places["work dir"] = functools.partial(local_content, path)
        # One that was meant for a tracker is freed once it is there.
        return item if item.places or (artifact.file and artifact.to is None) else None


def _measured(record: RunRecord) -> dict[int, dict[str, float]]:
    """The main metrics at each checkpoint's step. Validation usually follows the save."""
    tags = record.keys()
    shown = headline_tags(tags) or [tag for tag in tags if tag.startswith(("train/", "val/"))][:4]
    return record.values_at((saved.step for saved in record.checkpoints), shown)


def _stored(snapshot: Snapshot) -> Download:
    item = Download(
        snapshot.name, snapshot.kind, snapshot.step, [snapshot.time], snapshot.sha256[:12], snapshot.size
    )
    item.epoch, item.metrics, item.superseded = snapshot.epoch, snapshot.metrics, snapshot.superseded
    item.tags, item.path = snapshot.tags, f"SHA-256 {item.mark}"
    return item


def _existing(root: Path, relative: str) -> Path | None:
    try:
        path = resolve_inside(root, relative)
    except FormatError:
        return None  # it is listed all the same, as not here
    return path if path.is_file() or path.is_dir() else None
