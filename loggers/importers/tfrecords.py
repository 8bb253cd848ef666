"""The framing of a TensorBoard event file: each record has a length and two checksums."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from loggers.errors import FormatError
from loggers.importers.draft import check_size

MAX_FILE_BYTES = 1 << 30
_HEAD = struct.Struct("<QI")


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
                    _check(body[:-4], int.from_bytes(body[-4:], "little"), path, number)
                    yield number, body[:-4]
                    continue
            yield number, None
            return


def _check(data: bytes, stored: int, path: Path, number: int) -> None:
    crc = google_crc32c.value(data)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != stored:
        problem = "it is no TensorBoard event file" if number == 1 else "it is damaged"
        raise FormatError(f"{path}, record {number}: {problem} (a checksum does not match)")
