"""TensorBoard's file format: length-prefixed records with masked CRC-32C checksums."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path


def _checksum(data: bytes) -> bytes:
    from google_crc32c import value

    crc = value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def payloads(path: Path, size: int) -> Iterator[bytes]:
    """The records in the first `size` bytes of a file that we wrote."""
    with path.open("rb") as file:
        while file.tell() < size and len(head := file.read(12)) == 12:
            yield file.read(struct.unpack_from("<Q", head)[0])
            file.read(4)
