"""Turns a run's steps into positions on the axis that the reader chose."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from loggers.errors import ArgumentError, suggest
from loggers.record import RunRecord
from loggers.record.scan import Floats

AXIS_TITLES = {"iteration": "iteration", "epoch": "epoch", "percent": "% of the run", "time": "minutes"}


@dataclass(frozen=True)
class Axis:
    """Straight between its knots, and rising at `slope` a step beyond the last."""

    steps: Floats
    positions: Floats
    slope: float

    @classmethod
    def linear(cls, slope: float = 1.0) -> Axis:
        return cls(np.empty(0), np.empty(0), slope)

    def place(self, steps: ArrayLike) -> Floats:
        at = np.asarray(steps, dtype=np.float64)
        if not len(self.steps):
            return at if self.slope == 1 else at * self.slope
        beyond: Floats = np.maximum(at - self.steps[-1], 0) * self.slope
        return np.interp(at, self.steps, self.positions) + beyond


def check_axis(name: str) -> None:
    if name not in AXIS_TITLES:
        raise ArgumentError(f"there is no axis {name!r}. {suggest(name, AXIS_TITLES)}")


def make_axis(record: RunRecord, name: str) -> Axis | None:
    """None if the run recorded no epochs, or no times."""
    check_axis(name)
    if name == "iteration":
        return Axis.linear()
    if name == "percent":
        total = record.plan.total_steps if record.plan else None
        return Axis.linear(100 / max(total or 0, record.last_step, 1))
    return _epochs(record) if name == "epoch" else _minutes(record)


def _epochs(record: RunRecord) -> Axis | None:
    """Epochs completed, so the first one spans 0 to 1."""
    planned = record.plan.steps_per_epoch if record.plan else None
    given = ~np.isnan(record.timeline.epochs)
    steps, epochs = record.timeline.steps[given], np.maximum.accumulate(record.timeline.epochs[given])
    if not len(steps):
        return Axis.linear(1 / planned) if planned else None
    if (epochs[steps > 0][:1] == 0).any():  # the loop counts its epochs from 0
        epochs += 1
    if planned and np.ceil(steps[-1] / planned) == epochs[-1]:
        return Axis.linear(1 / planned)
    last_of_epoch = np.append(np.diff(epochs) > 0, True) & (steps > 0)
    ends, counts = np.append(0.0, steps[last_of_epoch]), np.append(0.0, epochs[last_of_epoch])
    if len(ends) == 1 or counts[-1] <= 0:
        return None
    lengths = np.diff(ends) / np.maximum(np.diff(counts), 1)
    length = max(planned or 1, lengths[-2:].max())
    ends[-1] += length - lengths[-1]  # the newest epoch may not be over
    return Axis(ends, counts, 1 / length)


def _minutes(record: RunRecord) -> Axis | None:
    """Time spent training. The wait before a resume, and the work that it threw away, are left out."""
    steps, times = record.timeline.steps, record.timeline.times
    waits = np.diff(times, prepend=record.started)
    for resume in record.resumes:
        after = np.searchsorted(steps, resume.step, side="right")
        if after < len(steps):
            waits[after] = min(waits[after], times[after] - resume.time)
    minutes = np.maximum.accumulate(np.maximum(np.cumsum(np.nan_to_num(waits)), 0)) / 60
    if not len(minutes) or minutes[-1] <= 0:
        return None
    if steps[0] > 0:
        steps, minutes = np.append(0, steps), np.append(0, minutes)
    return Axis(steps.astype(np.float64), minutes, minutes[-1] / max(steps[-1], 1))
