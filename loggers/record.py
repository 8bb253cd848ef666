"""A run as its readers see it: one value per tag and step, with superseded points left out."""

from __future__ import annotations

import os
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loggers import notices
from loggers.errors import ArgumentError, suggest
from loggers.events import Artifact, Checkpoint, Config, Event, Gap, Keyed, Plan, Resume, Scalars, Status
from loggers.journal.folder import RunFolder
from loggers.journal.reader import newest_run, read_chunks, read_starts, read_status, surviving_steps


class UnknownTagError(ArgumentError, KeyError):
    __str__ = Exception.__str__  # KeyError would quote the message


@dataclass(frozen=True)
class Series:
    """One tag's points, by rising step. An epoch that was not given is NaN."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    epochs: NDArray[np.float64]
    times: NDArray[np.float64]


@dataclass
class _Block:
    """The rows that share their keys, flat: seq, step, epoch, time, then each value."""

    numbers: array[float] = field(default_factory=lambda: array("d"))


class RunRecord:
    """A snapshot of a run, taken when the object is made."""

    def __init__(self, folder: RunFolder) -> None:
        starts = read_starts(folder)
        self.path: Path = folder.path
        self.id = starts[-1].run
        self.name = starts[-1].name
        self.tags = {key: value for start in starts for key, value in start.tags.items()}
        self.started = starts[0].time
        self.status: Status = read_status(folder)
        self.config: dict[str, Any] = {}
        self.plan: Plan | None = None
        self.checkpoints: list[Checkpoint] = []
        self.artifacts: list[Artifact] = []
        self.media: list[Keyed] = []
        self.resumes: list[Resume] = []
        self.gaps: list[Gap] = []
        self.problems: list[str] = []
        self._blocks: dict[tuple[str, tuple[str, ...], tuple[str, ...]], _Block] = defaultdict(_Block)
        for attempt, limit in surviving_steps(folder).items():
            for chunk in read_chunks(folder.journal(attempt)):
                self.problems += chunk.problems
                for event in chunk.events:
                    if isinstance(event, Resume) or getattr(event, "step", limit) <= limit:
                        self._add(event)

    def _add(self, event: Event) -> None:
        match event:
            case Scalars():
                numbers = self._blocks[event.mode, tuple(event.values), tuple(event.schedule)].numbers
                epoch = np.nan if event.epoch is None else event.epoch
                numbers.extend((event.seq, event.step, epoch, event.time))
                numbers.extend((*event.values.values(), *event.schedule.values()))
            case Config():
                self.config |= event.values
            case Plan():
                self.plan = event
            case Checkpoint():
                self.checkpoints.append(event)
            case Artifact():
                self.artifacts.append(event)
            case Keyed():
                self.media.append(event)
            case Resume():
                self.resumes.append(event)
            case Gap():
                self.gaps.append(event)

    def keys(self) -> list[str]:
        """The scalar tags."""
        return sorted({tag for shape in self._blocks for tag in _tags(*shape)})

    def scalars(self, tag: str) -> tuple[list[int], list[float]]:
        series = self.series(tag)
        return series.steps.tolist(), series.values.tolist()

    def series(self, tag: str) -> Series:
        parts = []
        for shape, block in self._blocks.items():
            if tag in (tags := _tags(*shape)):
                table = np.frombuffer(block.numbers).reshape(-1, 4 + len(tags))
                # The training row's LR wins over a validation row's; otherwise the later row does.
                rank = np.full((len(table), 1), shape[0] == "train")
                parts.append(np.hstack([rank, table[:, [0, 1, 2, 3, 4 + tags.index(tag)]]]))
        if not parts:
            known = self.keys()
            raise UnknownTagError(f"run {self.id} has no {tag!r}. {suggest(tag, known)} It has: {known}")
        rank, seq, step, epoch, time, value = np.concatenate(parts).T
        order = np.lexsort((seq, rank, step))
        kept = order[np.append(np.diff(step[order]) != 0, True)]
        return Series(step[kept].astype(np.int64), value[kept], epoch[kept], time[kept])


def _tags(mode: str, names: tuple[str, ...], schedule: tuple[str, ...]) -> list[str]:
    return [*(f"{mode}/{name}" for name in names), *schedule]


def read_run(path: str | os.PathLike[str]) -> RunRecord:
    """Read a run's folder, or the newest run of a work dir."""
    record = RunRecord(newest_run(path))
    for problem in record.problems:
        notices.warn(problem)
    return record
