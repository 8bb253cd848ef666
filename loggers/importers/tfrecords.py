"""Reads the records of a TensorBoard event file that anyone may have written."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

from loggers.backends.tfevents import frame
from loggers.errors import FormatError
from loggers.importers.draft import check_size

MAX_FILE_BYTES = 1 << 30
_HEAD = struct.Struct("<Q4s")


def read_records(path: Path) -> Iterator[tuple[int, bytes | None]]:
    """Numbered records. None stands for a last one that is cut short."""
    check_size(path, MAX_FILE_BYTES)
    with path.open("rb") as file:
        for number in itertools.count(1):
            if not (head := file.read(_HEAD.size)):
                return
            if len(head) == _HEAD.size:
                length, checksum = _HEAD.unpack(head)
                _check(head[:8], checksum, path, number)
                body = file.read(min(length + 4, MAX_FILE_BYTES))
                if len(body) == length + 4:
                    _check(body[:-4], body[-4:], path, number)
                    yield number, body[:-4]
                    continue
            yield number, None
            return


def _check(data: bytes, stored: bytes, path: Path, number: int) -> None:
    if frame(data)[-4:] != stored:  # a frame ends in its payload's checksum
        problem = "it is no TensorBoard event file" if number == 1 else "it is damaged"
        raise FormatError(f"{path}, record {number}: {problem} (a checksum does not match)")
