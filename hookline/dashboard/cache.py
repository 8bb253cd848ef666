"""Keeps scans on disk, so that a long run is parsed once. Any file here may be deleted at any time."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from loggers._util import notices
from loggers._util.files import replacing
from loggers.journal import codec
from loggers.record.packed_columns import PackedColumns
from loggers.record.scan import FIRST_VALUE, Piece, Scan, Shape

FORMAT_VERSION = 2
_UNUSED_SECONDS = 30 * 24 * 3600
_WORD = 8
T = TypeVar("T")


class _Header(msgspec.Struct):
    """A scan's file holds this header's length, the header, and then each block column by column."""

    offset: int
    digest: bytes
    blocks: list[tuple[Shape, list[tuple[int, bool]]]]
    """For each part, its rows and whether it is packed. A packed part has offsets in place of its values."""
    events: bytes
    problems: list[str]


def digest_to(journal: Path, offset: int) -> bytes:
    """Tells a journal that has only grown since `offset` from another file that has taken its place."""
    with journal.open("rb") as file:
        head = file.read(min(offset, 4096))
        file.seek(start := max(0, offset - 4096))
        return hashlib.sha256(head + file.read(offset - start)).digest()


class Cache:
    def __init__(self, home: Path) -> None:
        self.folder = home / f"index-v{FORMAT_VERSION}"
        self._once = notices.Once()

    def load_scan(self, journal: Path) -> Scan | None:
        """The columns are mapped, not read: a chart touches only its own."""
        try:
            with self._path(journal, "scan").open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            end = _WORD + int.from_bytes(data[:_WORD], "little")
            header = msgspec.msgpack.decode(data[_WORD:end], type=_Header)
            if header.digest != digest_to(journal, header.offset):
                return None
            scan = Scan(
                journal, header.offset, {}, codec.decoder.decode_lines(header.events), header.problems
            )
            end += -end % _WORD
            for shape, parts in header.blocks:
                pieces = scan.blocks[shape] = []
                for rows, is_packed in parts:
                    width = FIRST_VALUE + len(shape.schedule) + (1 if is_packed else len(shape.names))
                    block = np.frombuffer(data, np.float64, width * rows, end).reshape(-1, rows)
                    end += block.nbytes
                    if is_packed:
                        offsets = block[0].astype(np.int64)
                        pieces.append(
                            PackedColumns(journal, FIRST_VALUE, len(shape.names), offsets, block[1:])
                        )
                    else:
                        pieces.append(block)
        except (OSError, ValueError, msgspec.DecodeError):
            return None  # absent or damaged, and the journal has it all
        return scan

    def save_scan(self, scan: Scan) -> None:
        self._write(self._path(scan.path, "scan"), _scan_bytes(scan))

    def load(self, source: Path, kind: type[T]) -> T | None:
        try:
            return msgspec.msgpack.decode(self._path(source, kind.__name__).read_bytes(), type=kind)
        except (OSError, ValueError, msgspec.DecodeError):
            return None  # as above

    def save(self, source: Path, value: msgspec.Struct) -> None:
        self._write(self._path(source, type(value).__name__), [msgspec.msgpack.encode(value)])

    def prune(self) -> None:
        """Remove what has not been used for a month, such as the scans of deleted runs."""
        for path in self.folder.glob("*"):
            with contextlib.suppress(OSError):  # another dashboard was quicker
                if max((stat := path.stat()).st_atime, stat.st_mtime) < time.time() - _UNUSED_SECONDS:
                    path.unlink()

    def _path(self, source: Path, kind: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(source)).hexdigest()[:32]}.{kind.lower()}"

    def _write(self, path: Path, parts: Iterable[Any]) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as draft, draft.open("wb") as file:
                file.writelines(parts)
        except OSError as error:
            self._once.warn(
                "write",
                f"the dashboard cannot keep its index ({notices.describe(error)}), so long runs will be read "
                "again at each start. Point XDG_CACHE_HOME at a folder with room.",
            )


def _scan_bytes(scan: Scan) -> Iterator[bytes]:
    parts = {shape: list(_parts(pieces)) for shape, pieces in scan.blocks.items()}
    header = msgspec.msgpack.encode(
        _Header(
            offset=scan.offset,
            digest=digest_to(scan.path, scan.offset),
            blocks=[
                (
                    shape,
                    [(sum(piece.shape[1] for piece in part), _is_packed(part[0])) for part in shape_parts],
                )
                for shape, shape_parts in parts.items()
            ],
            events=b"".join(map(codec.encode, scan.events)),
            problems=scan.problems,
        )
    )
    yield len(header).to_bytes(_WORD, "little") + header + bytes(-len(header) % _WORD)
    for part in itertools.chain.from_iterable(parts.values()):
        arrays = [
            np.vstack([piece.offsets, piece.others]) if isinstance(piece, PackedColumns) else piece
            for piece in part
        ]
        for column in range(len(arrays[0])):
            yield from (array[column].tobytes() for array in arrays)


def _parts(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Pieces in memory are saved as one. Packed ones stay apart, since each is read from the journal whole."""
    for is_packed, run in itertools.groupby(pieces, _is_packed):
        alike = list(run)
        yield from ([piece] for piece in alike) if is_packed else [alike]


def _is_packed(piece: Piece) -> bool:
    return isinstance(piece, PackedColumns)
