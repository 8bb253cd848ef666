"""Reads a journal while it may still be written. Readers take no lock that a writer could wait for."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from loggers.errors import FormatError, RunNotFoundError
from loggers.events import FORMAT_VERSION, End, Event, Scalars, Start, Status
from loggers.journal.codec import decoder, is_unknown_event
from loggers.journal.folder import RunFolder, is_safe_name
from loggers.journal.locks import is_held

CHUNK_BYTES = 256 << 10
E = TypeVar("E", bound=Event)


@dataclass
class Chunk:
    end: int
    """The offset after the last whole line. A torn line stays unread."""
    events: list[Event] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_chunk(path: Path, offset: int, size: int = CHUNK_BYTES) -> Chunk:
    data = _whole_lines(path, offset, size)
    chunk = Chunk(end=offset + len(data))
    try:
        chunk.events = decoder.decode_lines(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        first = _count_lines(path, offset) + 1
        for number, line in enumerate(data.split(b"\n"), first):
            try:
                chunk.events += decoder.decode_lines(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                if not is_unknown_event(line):
                    chunk.problems.append(f"{path}, line {number} is damaged and was skipped ({error})")
    return chunk


def read_chunks(path: Path, offset: int = 0) -> Iterator[Chunk]:
    while (chunk := read_chunk(path, offset)).end > offset:
        offset = chunk.end
        yield chunk


def find_events(path: Path, kind: type[E], offset: int = 0) -> Iterator[E]:
    """The events of one rare kind, found without decoding the rest. `read_chunk` reports damage."""
    marker = f'{{"event":"{kind.__name__.lower()}"'.encode()
    while data := _whole_lines(path, offset, CHUNK_BYTES):
        offset += len(data)
        at = data.find(marker)
        while at >= 0:
            end = data.index(b"\n", at)
            if isinstance(event := _decode_or_none(data[at:end]), kind):
                yield event
            at = data.find(marker, end)


def end_of_lines(path: Path) -> int:
    """The offset after the last whole line."""
    with path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        while end > 0:
            start = file.seek(max(0, end - 4096))
            if (at := file.read(end - start).rfind(b"\n")) >= 0:
                return start + at + 1
            end = start
    return 0


def last_event(path: Path, wanted: Callable[[Event], bool] = lambda event: True) -> Event | None:
    with path.open("rb") as file:
        end, window, rest = end_of_lines(path), 4096, b""
        while end > 0:
            start = file.seek(max(0, end - window))
            lines = (file.read(end - start) + rest).split(b"\n")
            rest = lines.pop(0) if start else b""
            for line in reversed(lines):
                if (event := _decode_or_none(line)) is not None and wanted(event):
                    return event
            end, window = start, min(window * 4, CHUNK_BYTES)
    return None


def last_rows(path: Path) -> list[Scalars]:
    """The training rows near the end of a journal."""
    start = max(0, end_of_lines(path) - CHUNK_BYTES)
    events = [*map(_decode_or_none, _whole_lines(path, start, CHUNK_BYTES).split(b"\n"))]
    rows = [event for event in events if isinstance(event, Scalars) and event.mode == "train"]
    return rows or ([row] if isinstance(row := last_event(path, is_training_row), Scalars) else [])


def is_training_row(event: Event) -> bool:
    return isinstance(event, Scalars) and event.mode == "train"


def read_start(path: Path) -> Start | None:
    """An attempt's first line, or None if that is damaged. Refuses a format that we do not know."""
    with path.open("rb") as file:
        line = file.readline()
    try:
        version = json.loads(line)["format"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise FormatError(
            f"{path} has journal format {version} and this hookline reads up to {FORMAT_VERSION}. "
            "Upgrade hookline to open it."
        )
    event = _decode_or_none(line)
    return event if isinstance(event, Start) and is_safe_name(event.run + event.uid) else None


def derived_uid(number: int, started: float) -> str:
    """For an attempt in format 1, which has none. A journal and a store come to the same one."""
    return hashlib.sha256(f"{number} {float(started)!r}".encode()).hexdigest()[:8]


def read_starts(folder: RunFolder) -> list[Start]:
    """One header per attempt, oldest first. A damaged one is replaced by what the folder tells."""
    starts = []
    for attempt in folder.attempts():
        path = folder.journal(attempt)
        name = folder.path.name
        start = read_start(path) or Start(
            format=FORMAT_VERSION,
            run=name if is_safe_name(name) else "unnamed",
            name=folder.work_dir.name,
            attempt=attempt,
            time=path.stat().st_mtime,
        )
        start.attempt = attempt
        start.uid = start.uid or derived_uid(attempt, start.time)
        starts.append(start)
    if not starts:
        raise RunNotFoundError(f"{folder.path} holds no journal")
    return starts


def is_live(folder: RunFolder, attempt: int) -> bool:
    """Whether the attempt's trainer may still write. Ask first and read afterwards, or a last line is missed."""
    return is_held(folder.writer_lock) and attempt >= folder.attempts()[-1]


def read_status(folder: RunFolder) -> Status:
    """Of the folder's newest attempt. A run's status is a matter of its `History`."""
    attempt = folder.attempts()[-1]
    live = is_live(folder, attempt)
    last = last_event(folder.journal(attempt))
    if isinstance(last, End):
        return last.status
    return "running" if live else "killed"


def _whole_lines(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read(size) + file.readline()
    return data[: data.rfind(b"\n") + 1]


def _count_lines(path: Path, end: int) -> int:
    count = 0
    with path.open("rb") as file:
        for block in iter(functools.partial(file.read, CHUNK_BYTES), b""):
            count += block[:end].count(b"\n")
            if (end := end - len(block)) <= 0:
                break
    return count


def _decode_or_none(line: bytes) -> Event | None:
    try:
        return decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
