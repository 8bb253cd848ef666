"""Copies a stored run into an ordinary run folder, fetching only what is new."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from loggers._util import notices
from loggers._util.files import write_whole
from loggers.errors import FormatError, HooklineError
from loggers.events import FORMAT_VERSION, Artifact, Checkpoint, End, Image, Resume, Start
from loggers.journal import codec
from loggers.journal.folder import RunFolder
from loggers.journal.locks import Lock
from loggers.store import layout
from loggers.store.files import Files
from loggers.store.history import parent_index
from loggers.store.layout import Attempt

_SEQS_PER_ATTEMPT = 10**10  # readers need numbers that rise across attempts; each machine counts for itself
_IMAGE = re.compile(r"media/([0-9a-f]{64})\.png")


class _Position(msgspec.Struct):
    key: str
    segment: int = 0
    offset: int = 0
    written: int = 0
    seen: str = ""


def update_mirror(files: Files, url: str, attempts: Sequence[Attempt], cache_dir: Path) -> Path:
    home = cache_dir.absolute() / hashlib.sha256(url.encode()).hexdigest()[:12]
    folder = RunFolder(home / attempts[0].run)
    home.mkdir(parents=True, exist_ok=True)
    lock = Lock(home / f".{attempts[0].run}.lock")
    if not lock.acquire(timeout=300):
        raise HooklineError(f"another process has been updating {folder.path} for five minutes")
    try:
        state = folder.path / ".mirror.json"
        positions = _load_positions(state, folder, attempts)
        for index, attempt in enumerate(attempts):
            seen = f"{attempt.seq} {attempt.status}"
            if positions[index].seen != seen:
                _catch_up(files, attempts, index, positions[index], folder)
                positions[index].seen = seen
                write_whole(state, msgspec.json.encode(positions))
    finally:
        lock.release()
    return folder.path


def _load_positions(state: Path, folder: RunFolder, attempts: Sequence[Attempt]) -> list[_Position]:
    fresh = [_Position(attempt.key) for attempt in attempts]
    try:
        saved = msgspec.json.decode(state.read_bytes(), type=list[_Position])
        whole = all(folder.journal(n).stat().st_size >= at.written for n, at in enumerate(saved, 1))
    except (FileNotFoundError, msgspec.DecodeError):
        saved, whole = [], False
    if whole and [at.key for at in saved] == [at.key for at in fresh[: len(saved)]]:
        return saved + fresh[len(saved) :]
    # A first visit, a damaged cache, or an early attempt that was synced late and renumbers the others.
    if folder.path.exists():
        shutil.rmtree(folder.path)
    folder.path.mkdir()
    return fresh


def _catch_up(
    files: Files, attempts: Sequence[Attempt], index: int, at: _Position, folder: RunFolder
) -> None:
    attempt, base = attempts[index], index * _SEQS_PER_ATTEMPT
    journal = folder.journal(index + 1)
    if not at.written:
        start = Start(
            seq=base,
            time=attempt.started,
            format=FORMAT_VERSION,
            run=attempt.run,
            name=attempt.name,
            attempt=index + 1,
            tags=attempt.tags,
        )
        write_whole(journal, codec.encode(start))
        at.written = journal.stat().st_size
    parent = parent_index(attempts, index)
    with journal.open("rb+") as file:
        file.truncate(at.written)  # drops what an interrupted update left
        file.seek(at.written)
        for number in segment_numbers(files, attempt):
            if number >= at.segment:
                data = files.read(attempt.segment(number))
                for line in data[at.offset if number == at.segment else 0 :].splitlines():
                    file.write(_translate(line, files, attempt.run, base, parent, folder))
                at.segment, at.offset = number, len(data)
        if attempt.status != "running":
            end = End(seq=base + attempt.seq + 1, time=attempt.updated, status=attempt.status)
            file.write(codec.encode(end))
        at.written = file.tell()


def segment_numbers(files: Files, attempt: Attempt) -> list[int]:
    names = (re.fullmatch(r"([0-9]{8})\.jsonl", entry.name) for entry in files.list(attempt.records))
    return [int(match[1]) for match in names if match]


def _translate(line: bytes, files: Files, run_id: str, base: int, parent: int | None, to: RunFolder) -> bytes:
    try:
        event = codec.decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return b"damaged: " + line + b"\n"  # the journal's reader names the line
    event.seq += base
    match event:
        case Start() | End():
            return b""
        case Resume():
            event.parent = None if parent is None else parent + 1
        case Checkpoint() | Artifact():
            event.file = ""
        case Image():
            try:
                _fetch_image(files, run_id, event.file, to.path)
            except (FileNotFoundError, FormatError) as error:
                notices.warn(f"an image of the stored run {run_id} was left out: {notices.describe(error)}")
                return b""
    return codec.encode(event)


def _fetch_image(files: Files, run_id: str, name: str, folder: Path) -> None:
    if (match := _IMAGE.fullmatch(name)) is None:
        raise FormatError(f"{name!r} is not the name of a stored image")
    target = folder / name
    if not target.exists():
        data = files.read(layout.image_path(run_id, match[1]))
        if hashlib.sha256(data).hexdigest() != match[1]:
            raise FormatError(f"{name} does not match its checksum")
        target.parent.mkdir(exist_ok=True)
        write_whole(target, data)
