"""Replaces a file in one step, so that a reader or a crash never meets half of it."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

DRAFT_SUFFIX = ".partial"


@contextlib.contextmanager
def replacing(target: Path, *, durable: bool = False, draft: Path | None = None) -> Iterator[Path]:
    """Yields a path to write, which takes the place of `target` unless the block raises.

    A `durable` file also survives a power cut. A `draft` of your own must be on the same file system.
    """
    draft = draft or target.with_name(f".{secrets.token_hex(6)}{DRAFT_SUFFIX}")
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(target)
    finally:
        if os.path.lexists(draft):
            draft.unlink()
    if durable:
        sync(target.parent)


def write_whole(target: Path, data: bytes, *, durable: bool = False) -> None:
    with replacing(target, durable=durable) as draft:
        draft.write_bytes(data)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network mounts cannot sync a folder
            raise
    finally:
        os.close(fd)
