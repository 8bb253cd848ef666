"""Writes the file that a command was asked for, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from loggers.errors import HooklineError


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    real = Path(os.path.realpath(target))  # a link stays a link
    draft = real.parent / f".{secrets.token_hex(6)}.part"
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as file:
                yield file
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
        os.replace(draft, real)
    except OSError as error:
        reason = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise HooklineError(f"cannot write {target}: {reason or error}") from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
