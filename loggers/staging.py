"""Keeps a checkpoint's bytes until they are delivered, whatever training does to the original."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import secrets
import shutil
import threading
from pathlib import Path, PurePosixPath

from loggers.digest import digest_path
from loggers.errors import FormatError
from loggers.events import Checkpoint
from loggers.journal.folder import RunFolder, resolve_inside

STAGED = "staged"
"""Freed after delivery."""
MEDIA = "media"
"""Kept with the run."""
_DIGESTS = "digests"
_FICLONE = 0x40049409
_hashing = threading.Lock()


def reserve(folder: RunFolder, area: str, name: str) -> str:
    """A new place for `name`, relative to the run's folder."""
    slot = f"{area}/{secrets.token_hex(6)}"
    (folder.path / slot).mkdir(parents=True)
    return f"{slot}/{name}"


def stage(folder: RunFolder, source: Path, area: str = STAGED, *, link: bool = False) -> str:
    """Copy a file or folder into the run. A hard `link` is free, but follows later writes to the same inode."""
    relative = reserve(folder, area, source.name)
    target = folder.path / relative
    copy = functools.partial(_copy_file, link=link)
    try:
        if source.is_dir():
            shutil.copytree(source, target, copy_function=copy)
        else:
            copy(str(source), str(target))
    except BaseException:
        shutil.rmtree(target.parent, ignore_errors=True)
        raise
    return relative


def _copy_file(source: str, target: str, *, link: bool) -> None:
    # Each quick way fails on file systems that lack it; the plain copy reports real faults.
    if link:
        with contextlib.suppress(OSError):
            return os.link(os.path.realpath(source), target)
    with contextlib.suppress(OSError), open(source, "rb") as reader, open(target, "wb") as writer:
        fcntl.ioctl(writer.fileno(), _FICLONE, reader.fileno())
        return None
    shutil.copyfile(source, target)
    return None


def slot_of(relative: str) -> str:
    return PurePosixPath(relative).parent.name


def digest(path: Path) -> str:
    """Hashes a file once, however many destinations ask."""
    if path.is_dir():
        return digest_path(path)
    stat = path.stat()
    with _hashing:
        return _digest_version(path, stat.st_ino, stat.st_size, stat.st_mtime_ns)


@functools.lru_cache(maxsize=64)
def _digest_version(path: Path, *version: int) -> str:
    return digest_path(path)


def locate(folder: RunFolder, checkpoint: Checkpoint) -> Path | None:
    """The staged copy or, once that is freed, the original if it is in the work dir and has the same bytes."""
    try:
        staged = folder.inside(checkpoint.file)
        if staged.is_file() or staged.is_dir():
            return staged
        original = resolve_inside(folder.work_dir, checkpoint.path)
        expected = folder.inside(f"{_DIGESTS}/{slot_of(checkpoint.file)}").read_text(errors="replace")
        return (
            original if (original.is_file() or original.is_dir()) and digest(original) == expected else None
        )
    except (FormatError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def free(folder: RunFolder, slot: str, checkpoint: Checkpoint | None = None) -> None:
    """Remove a staged copy. A checkpoint leaves its digest, by which `locate` knows the original."""
    if checkpoint and (folder.work_dir / checkpoint.path).exists():
        receipt = folder.inside(f"{_DIGESTS}/{slot}")
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(digest(folder.inside(checkpoint.file)))
    # Renamed first, so that nobody uploads half a folder.
    doomed = folder.inside(f"{STAGED}/{slot}").rename(folder.inside(f"{STAGED}/freed-{secrets.token_hex(6)}"))
    shutil.rmtree(doomed)
