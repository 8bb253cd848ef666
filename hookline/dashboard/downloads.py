"""A run's checkpoints and files, from its work dir and from its store."""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from hookline.dashboard.library import Library
from loggers.charts.panels import headline_tags
from loggers.errors import FormatError, RunNotFoundError
from loggers.events import Artifact, Checkpoint
from loggers.journal.folder import RunFolder, resolve_inside
from loggers.journal.staging import locate
from loggers.record import RunRecord
from loggers.store import Snapshot, Store
from loggers.store.layout import blob_path

_BLOCK = 1 << 20
Reader = Callable[[], Iterator[bytes]]
Content = Reader | dict[str, Reader]
"""A file, or a folder's files by relative path."""


@dataclass
class Download:
    name: str
    kind: str
    step: int
    size: int | None = None
    epoch: int | None = None
    tags: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    places: dict[str, Callable[[], Content | None]] = field(default_factory=dict)
    """Where the bytes seem to be. To be sure may take a checksum, so that waits for the download."""

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.step}/{self.name}"

    def describe(self) -> dict[str, Any]:
        metrics = {tag: self.metrics[tag] for tag in headline_tags(self.metrics)[::-1] or self.metrics}
        return vars(self) | {"key": self.key, "places": list(self.places), "metrics": metrics}

    def open(self) -> tuple[str, Iterator[bytes]]:
        """A name to save it under, and its bytes. A folder becomes a zip."""
        name = PurePosixPath(self.name).name or "snapshot"
        for find in self.places.values():
            if (content := find()) is not None:
                return (f"{name}.zip", _zipped(content)) if isinstance(content, dict) else (name, content())
        raise RunNotFoundError(f"{self.name} of step {self.step} has been deleted or overwritten")


def list_downloads(library: Library, run_id: str) -> list[Download]:
    """Newest first. One that is in both places is taken from the work dir."""
    entry = library.entry(run_id)
    found = {}
    if isinstance(folder := entry.origin, RunFolder):
        record = library.record(run_id)
        local = [*_checkpoints(library, folder, record), *_artifacts(folder, record.artifacts)]
        found = {download.key: download for download in local}
    if entry.store is not None:
        for item in entry.store.snapshots(run_id):
            stored = Download(item.name, item.kind, item.step, item.size, item.epoch, item.tags, item.metrics)
            places = found.setdefault(stored.key, stored).places
            places["store"] = functools.partial(_stored_content, entry.store, item)
    return sorted(found.values(), key=lambda download: -download.step)


def _checkpoints(library: Library, folder: RunFolder, record: RunRecord) -> Iterator[Download]:
    def find(saved: Checkpoint) -> Content | None:
        path = locate(folder, saved)
        return _content(path) if path is not None and library.serves(path) else None

    checkpoints = record.checkpoints
    measured = record.values_at(saved.step for saved in checkpoints)  # validation usually follows the save
    bearers = {tag: saved.step for saved in checkpoints for tag in saved.tags}
    newest = {saved.path: saved.step for saved in checkpoints}
    for saved in checkpoints:
        tags = [tag for tag, step in bearers.items() if step == saved.step and tag in saved.tags]
        metrics = saved.metrics | measured[saved.step]
        download = Download(saved.name, "checkpoint", saved.step, saved.size, saved.epoch, tags, metrics)
        original = _existing(folder.work_dir, saved.path) if newest[saved.path] == saved.step else None
        if _existing(folder.path, saved.file) or (original and library.serves(original)):
            download.places["work dir"] = functools.partial(find, saved)
        yield download


def _artifacts(folder: RunFolder, artifacts: list[Artifact]) -> Iterator[Download]:
    for artifact in artifacts:
        download = Download(artifact.name, artifact.kind, artifact.step)
        if path := _existing(folder.path, artifact.file):
            download.size = path.stat().st_size if path.is_file() else None
            download.places["work dir"] = functools.partial(_content, path)
        if path or artifact.to is None:  # one that was meant for a tracker is freed once it is there
            yield download


def _existing(root: Path, relative: str) -> Path | None:
    try:
        path = resolve_inside(root, relative)
    except FormatError:
        return None  # it is listed all the same, as not here
    return path if path.is_file() or path.is_dir() else None


def _content(path: Path) -> Content:
    if not path.is_dir():
        return functools.partial(_read_file, path)
    files = (file for file in sorted(path.rglob("*")) if file.is_file() and not file.is_symlink())
    return {str(file.relative_to(path)): functools.partial(_read_file, file) for file in files}


def _stored_content(store: Store, snapshot: Snapshot) -> Content:
    if snapshot.members is None:
        return functools.partial(_read_blob, store, snapshot.sha256)
    return {member.path: functools.partial(_read_blob, store, member.sha256) for member in snapshot.members}


def _read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _BLOCK), b"")


def _read_blob(store: Store, sha256: str) -> Iterator[bytes]:
    """The last block waits for the checksum, so a damaged file never looks like a finished download."""
    if "://" not in store.url:
        resolve_inside(Path(store.url), blob_path(sha256))
    digest = hashlib.sha256()
    with store.open_blob(sha256) as file:
        held = file.read(_BLOCK)
        digest.update(held)
        while block := file.read(_BLOCK):
            digest.update(block)
            yield held
            held = block
    if digest.hexdigest() != sha256:
        raise FormatError(
            f"the stored file {sha256} does not match its checksum. Run `hookline store verify`."
        )
    yield held


class _Pipe(io.RawIOBase):
    """Lets zipfile write an archive that is sent while it is made."""

    def __init__(self) -> None:
        self._written = bytearray()

    def write(self, data: Any) -> int:
        self._written += data
        return len(data)

    def drain(self) -> bytes:
        data = bytes(self._written)
        self._written.clear()
        return data


def _zipped(files: dict[str, Reader]) -> Iterator[bytes]:
    for name in files:
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise FormatError(f"the snapshot names a file outside its own folder: {name!r}")
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, read in files.items():
            with archive.open(name, "w", force_zip64=True) as member:
                for block in read():
                    member.write(block)
                    yield pipe.drain()
    yield pipe.drain()
