"""The bytes of a download: a file as it is, or a folder as a zip that is sent while it is made."""

from __future__ import annotations

import functools
import hashlib
import io
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from loggers.errors import FormatError
from loggers.journal.folder import resolve_inside
from loggers.store import Snapshot, Store
from loggers.store.layout import blob_path

_BLOCK = 1 << 20
Reader = Callable[[], Iterator[bytes]]
Content = Reader | dict[str, Reader]
"""A file, or a folder's files by relative path."""


def local_content(path: Path) -> Content:
    if not path.is_dir():
        return functools.partial(_read_file, path)
    files = (file for file in sorted(path.rglob("*")) if file.is_file() and not file.is_symlink())
    return {str(file.relative_to(path)): functools.partial(_read_file, file) for file in files}


def stored_content(store: Store, snapshot: Snapshot) -> Content:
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


def zipped(files: dict[str, Reader]) -> Iterator[bytes]:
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
