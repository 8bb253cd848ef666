"""Frees staged files that no destination still needs."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import msgspec

from loggers._util.notices import describe
from loggers.backends.base import CheckpointPolicy
from loggers.delivery.checkpoints import CheckpointChoice
from loggers.delivery.cursor import read_cursor
from loggers.delivery.destinations import recorded_destinations
from loggers.errors import FormatError
from loggers.events import Artifact, Checkpoint, Destination
from loggers.journal import staging
from loggers.journal.folder import RunFolder
from loggers.journal.locks import is_held
from loggers.journal.reader import end_of_lines, find_events


class StagingCleaner:
    def __init__(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._warn = warn
        self._has_warned = False
        self._sweeping = threading.Lock()
        self._scanned: dict[int, int] = {}
        self._staged: dict[str, Checkpoint | Artifact] = {}
        self._newest: dict[str, int] = {}

    def sweep(self) -> None:
        try:
            with self._sweeping:
                self._sweep()
        except FileNotFoundError:
            pass  # nothing is staged, or another courier has just freed it
        except (OSError, FormatError) as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"staged files could not be freed: {describe(error)}")

    def _sweep(self) -> None:
        if not (slots := os.listdir(self._folder.path / staging.STAGED)):
            return
        is_live = is_held(self._folder.writer_lock)  # then a file may be staged that has no event yet
        self._scan()
        needed = self._needed()
        for slot in slots:
            event = self._staged.get(slot)
            if slot not in needed and (event or not is_live):
                staging.free(self._folder, slot, event if isinstance(event, Checkpoint) else None)
                self._staged.pop(slot, None)

    def _scan(self) -> None:
        for attempt in self._folder.attempts():
            path, offset = self._folder.journal(attempt), self._scanned.get(attempt, 0)
            self._scanned[attempt] = end_of_lines(path)
            for checkpoint in find_events(path, Checkpoint, offset):
                self._staged[staging.slot_of(checkpoint.file)] = checkpoint
                self._newest |= dict.fromkeys(checkpoint.tags, checkpoint.seq)
            for artifact in find_events(path, Artifact, offset):
                if artifact.to is not None:
                    self._staged[staging.slot_of(artifact.file)] = artifact

    def _needed(self) -> set[str]:
        needed_seqs: set[int] = set()
        postponed: set[str] = set()
        anyone_holds_checkpoints = False
        for name, (destination, through) in recorded_destinations(self._folder).items():
            cursor, policy = read_cursor(self._folder, name), _policy_of(destination)
            choice = CheckpointChoice(policy)
            anyone_holds_checkpoints |= bool(policy)
            postponed.update(staging.slot_of(each.file) for each in cursor.postponed)
            if cursor.closed and cursor.attempt >= through and not cursor.waiting:
                continue
            needed_seqs.update(self._newest.get(tag, 0) for tag in choice.final_tags)
            needed_seqs.update(
                event.seq
                for event in self._staged.values()
                if event.seq > cursor.journal_seq
                and (choice.goes_at_once(event) if isinstance(event, Checkpoint) else event.to == name)
            )
        if not anyone_holds_checkpoints or is_held(self._folder.writer_lock):
            needed_seqs.update(self._newest.values())  # for a later `hookline sync --to`
        return postponed | {slot for slot, event in self._staged.items() if event.seq in needed_seqs}


def _policy_of(destination: Destination) -> CheckpointPolicy:
    try:
        policy: CheckpointPolicy = msgspec.convert(destination.options.get("checkpoints"), CheckpointPolicy)
    except msgspec.ValidationError as error:
        raise FormatError(f"{destination.name} has an unknown checkpoint policy ({error})") from error
    return policy
