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
    draft = target.parent / f".{secrets.token_hex(6)}.part"
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            with target.open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise HooklineError(f"cannot write {target}: {error.strerror or error}") from error
    finally:
        if os.path.lexists(draft):
            draft.unlink()
