"""A run as its readers see it: one value per tag and step, with superseded points left out."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from loggers._util import notices
from loggers.errors import ArgumentError, suggest
from loggers.events import Artifact, Checkpoint, Config, Dropped, Event, Gap, Keyed, Plan, Resume, Status
from loggers.journal.folder import RunFolder
from loggers.journal.reader import newest_run, read_starts, read_status, surviving_steps
from loggers.record.scan import EPOCH, FIRST_VALUE, SEQ, STEP, TIME, Floats, Scan, scan_file

TIDY_COLUMNS = ("run", "name", "tag", "step", "epoch", "time", "value")


class UnknownTagError(ArgumentError, KeyError):
    __str__ = Exception.__str__  # KeyError would quote the message


@dataclass(frozen=True)
class Series:
    """One tag's points, by rising step. An epoch that was not given is NaN."""

    steps: NDArray[np.int64]
    values: Floats
    epochs: Floats
    times: Floats

    def where(self, chosen: slice | NDArray[np.bool_]) -> Series:
        return Series(self.steps[chosen], self.values[chosen], self.epochs[chosen], self.times[chosen])


class _Column(NamedTuple):
    """Where some of a tag's points lie."""

    pieces: Sequence[Floats]
    number: int
    last_step: float
    mode: str


class RunRecord:
    """A snapshot of a run, taken when the object is made."""

    def __init__(self, folder: RunFolder, scan: Callable[[Path], Scan] = scan_file) -> None:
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
        self.dropped: list[Dropped] = []
        self.problems: list[str] = []
        self._columns: dict[str, list[_Column]] = defaultdict(list)
        self._clocks: list[_Column] = []
        for attempt, last_step in surviving_steps(folder).items():
            self._add_attempt(scan(folder.journal(attempt)), last_step)
        self.dropped = Dropped.totals(self.dropped)

    def __repr__(self) -> str:
        return f"<RunRecord {self.id} {self.name!r}: {self.status}, {len(self._columns)} tags>"

    def _add_attempt(self, scan: Scan, last_step: float) -> None:
        self.problems += scan.problems
        for event in scan.events:
            if isinstance(event, Resume) or getattr(event, "step", last_step) <= last_step:
                self._add_event(event)
        for shape, growing in scan.blocks.items():
            pieces = tuple(growing)
            if last_step == np.inf or any(piece[STEP].min() <= last_step for piece in pieces):
                for number, tag in enumerate(shape.tags, FIRST_VALUE):
                    self._columns[tag].append(_Column(pieces, number, last_step, shape.mode))
                if shape.mode != "system":
                    self._clocks.append(_Column(pieces, STEP, last_step, shape.mode))

    def _add_event(self, event: Event) -> None:
        match event:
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
            case Dropped():
                self.dropped.append(event)

    def keys(self) -> list[str]:
        """The scalar tags."""
        return sorted(self._columns)

    def scalars(self, tag: str) -> tuple[list[int], list[float]]:
        """A tag's steps and values."""
        steps, values = self.points(tag)
        return steps.astype(np.int64).tolist(), values.tolist()

    def points(self, tag: str) -> tuple[Floats, Floats]:
        """A tag's steps and values as arrays, which may be shared: do not write to them."""
        steps, values = _gather(self._find(tag))
        return steps, values

    def series(self, tag: str) -> Series:
        """A tag's points with their epochs and times."""
        return _series(self._find(tag))

    @cached_property
    def timeline(self) -> Series:
        """Every step at which anything but a system metric was logged. Its values are the steps."""
        return _series(self._clocks)

    @cached_property
    def last_step(self) -> int:
        """The furthest step that has a point, or 0."""
        steps = ((piece[STEP], at.last_step) for at in self._clocks for piece in at.pieces)
        return int(max((part.max(where=part <= limit, initial=0) for part, limit in steps), default=0))

    def values_at(self, steps: Iterable[int]) -> dict[int, dict[str, float]]:
        """By step: every tag that has a point there, but for system metrics."""
        found: dict[int, dict[str, float]] = {step: {} for step in steps}
        for tag in self.keys() if found else ():
            if not tag.startswith("system/"):
                at, values = self.points(tag)
                for step, index in zip(found, np.searchsorted(at, list(found)), strict=True):
                    if index < len(at) and at[index] == step:
                        found[step][tag] = float(values[index])
        return found

    def tidy(self, tags: Iterable[str] | None = None) -> dict[str, NDArray[Any]]:
        """One row per point, as columns: `pandas.DataFrame(record.tidy())`."""
        names = self.keys() if tags is None else [tags] if isinstance(tags, str) else list(tags)
        found = [self.series(tag) for tag in names]
        counts = [len(series.steps) for series in found]
        found.append(_series([]))  # gives the columns their types even if there is no point
        columns = (
            np.full(sum(counts), self.id, dtype=object),
            np.full(sum(counts), self.name, dtype=object),
            np.repeat(np.array(names, dtype=object), counts),
            np.concatenate([series.steps for series in found]),
            np.concatenate([series.epochs for series in found]),
            np.concatenate([series.times for series in found]),
            np.concatenate([series.values for series in found]),
        )
        return dict(zip(TIDY_COLUMNS, columns, strict=True))

    def _find(self, tag: str) -> list[_Column]:
        if tag not in self._columns:
            known = self.keys()
            raise UnknownTagError(f"run {self.id} has no {tag!r}. {suggest(tag, known)} It has: {known}")
        return self._columns[tag]


def _series(columns: Sequence[_Column]) -> Series:
    steps, values, epochs, times = _gather(columns, EPOCH, TIME)
    return Series(steps.astype(np.int64), values.copy(), epochs.copy(), times.copy())


def _gather(columns: Sequence[_Column], *extra: int) -> list[Floats]:
    """Steps, values and the `extra` columns, with one point per step. Copies only where it must."""
    pieces = [(piece, column) for column in columns for piece in column.pieces]
    fields = [_join([piece[STEP] for piece, _ in pieces]), _join([piece[at.number] for piece, at in pieces])]
    fields += [_join([piece[number] for piece, _ in pieces]) for number in extra]
    steps = fields[0]
    if all(column.last_step == np.inf for column in columns) and (steps[1:] > steps[:-1]).all():
        return fields
    lengths = [piece.shape[1] for piece, _ in pieces]
    kept = np.flatnonzero(steps <= np.repeat([column.last_step for _, column in pieces], lengths))
    kept = kept[np.argsort(steps[kept], kind="stable")]
    if not (distinct := np.diff(steps[kept]) != 0).all():
        # The training row's LR wins over a validation row's; otherwise the later row does.
        trains = np.repeat([column.mode == "train" for _, column in pieces], lengths)
        rank = _join([piece[SEQ] for piece, _ in pieces]) + trains * 2.0**50
        starts = np.flatnonzero(np.append(True, distinct))
        kept = kept[first_reaching(np.maximum, rank[kept], starts)]
    return [field[kept] for field in fields]


def first_reaching(extreme: np.ufunc, values: Floats, starts: NDArray[np.intp]) -> NDArray[np.intp]:
    """For each stretch of `values` that begins at one of `starts`, the index of its minimum or maximum."""
    reached = np.repeat(extreme.reduceat(values, starts), np.diff(starts, append=len(values)))
    matches = np.flatnonzero(values == reached)
    return matches[np.searchsorted(matches, starts)]


def _join(arrays: Sequence[Floats]) -> Floats:
    return arrays[0] if len(arrays) == 1 else np.concatenate([np.empty(0), *arrays])


def read_run(path: str | os.PathLike[str]) -> RunRecord:
    """Read a run's folder, or the newest run of a work dir."""
    return read_folder(newest_run(path))


def read_folder(folder: RunFolder) -> RunRecord:
    record = RunRecord(folder)
    for problem in record.problems:
        notices.warn(problem)
    return record
