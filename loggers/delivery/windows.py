"""Turns every step's row into one destination's rows.

The result depends on the journal alone, never on timing, and the state is plain data that a cursor can save.
So a replay after a kill produces the same points with the same timestamps.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Protocol

import msgspec
from msgspec.structs import replace

from loggers.events import Scalars


class Cadence(Protocol):
    interval: int
    by_epoch: bool
    ignore_last: bool


class Means(msgspec.Struct):
    """Weighted means, each over the rows that had its name."""

    totals: dict[str, list[float]] = {}

    def add(self, values: Mapping[str, float], weight: float) -> None:
        totals = self.totals
        for name, value in values.items():
            if (total := totals.get(name)) is None:
                totals[name] = [value * weight, weight, value]
            else:
                total[0] += value * weight
                total[1] += weight
                if total[2] != value:
                    total[2] = float("nan")

    def result(self) -> dict[str, float]:
        # The third number is the value itself while it has been constant, which spares it any rounding.
        return {
            name: constant if constant == constant else total / weight
            for name, (total, weight, constant) in self.totals.items()
        }


def is_due(row: Scalars, cadence: Cadence, total_steps: int | None) -> bool:
    """Whether this training row ends a window."""
    if _position(row, cadence) % cadence.interval == 0 or row.step == total_steps:
        return True
    if row.epoch_steps is None or row.epoch_step != row.epoch_steps:
        return False
    return not cadence.ignore_last or (cadence.by_epoch and row.epoch_steps < cadence.interval)


def _position(row: Scalars, cadence: Cadence) -> int:
    return row.epoch_step if cadence.by_epoch and row.epoch_step is not None else row.step


def _merged(first: Scalars, second: Scalars) -> Scalars:
    """Two calls at one step. Either may be the one that gave the epoch, or the number of samples."""
    return replace(
        second if first.epoch is None and second.epoch is not None else first,
        time=first.time,
        values=first.values | second.values,
        schedule=first.schedule | second.schedule,
        samples=second.samples if first.samples == 1 else first.samples,
    )


class Windows(msgspec.Struct, omit_defaults=True):
    """Means of training rows per interval. Rows of other modes pass through, as do those that weigh nothing."""

    total_steps: int | None = None
    newest: Scalars | None = None
    """Kept open, because another call may log more at the same step."""
    means: Means = msgspec.field(default_factory=Means)
    tail: Scalars | None = None
    """The last row that went into `means`."""
    step: int | None = None
    late: set[str] = set()
    """Names that come in a step's second row. A window waits for them."""

    def add(self, row: Scalars, cadence: Cadence) -> list[Scalars]:
        if not row.samples:
            return [row]
        if row.mode == "train":
            if row.step == self.step:
                self.late.update(row.values)
            self.step = row.step
        old = self.newest
        if old and old.step == row.step and old.mode == row.mode and old.between_steps == row.between_steps:
            self.newest = _merged(old, row)
            return []
        complete = self.seal(cadence)
        self.newest = row
        return complete

    def seal(self, cadence: Cadence) -> list[Scalars]:
        """Take the newest row as complete."""
        row, self.newest = self.newest, None
        if row is None:
            return []
        if row.mode != "train":
            return [row]
        complete = self._leave_window(self.tail, row, cadence) if self.tail else []
        due = is_due(row, cadence, self.total_steps)
        if due and self.tail is None:
            return [*complete, row]
        self.means.add(row.values, row.samples)
        self.tail = row if row.schedule or not self.tail else replace(row, schedule=self.tail.schedule)
        return complete + self._close(keep=self.late.difference(row.values)) if due else complete

    def finish(self, cadence: Cadence) -> list[Scalars]:
        """The run's final, partial window is always reported."""
        return self.seal(cadence) + self._close()

    def _leave_window(self, tail: Scalars, row: Scalars, cadence: Cadence) -> list[Scalars]:
        if row.step != tail.step and is_due(tail, cadence, self.total_steps):
            return self._close()
        if cadence.by_epoch and row.epoch_step is not None and row.epoch != tail.epoch:
            partial = self._close()
            # A loader without a length shows only now that its epoch was shorter than the interval.
            return partial if not cadence.ignore_last or _position(tail, cadence) < cadence.interval else []
        windows = {(_position(each, cadence) - 1) // cadence.interval for each in (tail, row)}
        return self._close() if len(windows) > 1 else []

    def _close(self, keep: Collection[str] = ()) -> list[Scalars]:
        if self.tail is None:
            return []
        kept = {name: self.means.totals.pop(name) for name in sorted(keep) if name in self.means.totals}
        row = replace(self.tail, values=self.means.result())
        self.tail, self.means = replace(row, values={}, schedule={}) if kept else None, Means(kept)
        return [row]


class StepAxis(msgspec.Struct, omit_defaults=True):
    """Numbers rows as mmcv does for trackers, and sees that a tag has one value at a step."""

    sent: dict[str, Scalars] = {}
    """By mode, what went out at the latest step."""
    schedule_step: int | None = None
    schedule_tags: list[str] = []
    """What training rows have sent at `schedule_step`."""
    held: list[Scalars] = []
    """Validation rows' LRs, which give way if a training row comes to the same step."""

    def place(self, row: Scalars, repeated: list[str]) -> list[Scalars]:
        """The rows to send. Tags that were already sent at this step go to `repeated` instead."""
        reached = row.step  # a stop can still end a window here, whatever number this row is given
        if row.between_steps:
            row = replace(row, step=row.step + 1)
        row = self._without_repeats(row, repeated)
        rows = []
        if row.schedule:
            if self.held:
                rows = [each for each in self.held if each.step < reached]
                self.held = [each for each in self.held if reached <= each.step != row.step]
            sent = self.schedule_tags if row.step == self.schedule_step else []
            if sent:
                row = replace(row, schedule={tag: v for tag, v in row.schedule.items() if tag not in sent})
            if row.mode == "train":
                self.schedule_step, self.schedule_tags = row.step, [*sent, *row.schedule]
            elif row.schedule:
                self.held.append(replace(row, values={}))
                row = replace(row, schedule={})
        return [*rows, row] if row.values or row.schedule else rows

    def release(self) -> list[Scalars]:
        held, self.held = self.held, []
        return held

    def _without_repeats(self, row: Scalars, repeated: list[str]) -> Scalars:
        before = self.sent.get(row.mode)
        if before is None or before.step != row.step:
            self.sent[row.mode] = row
            return row
        repeated += [f"{row.mode}/{name}" for name in row.values if name in before.values]
        self.sent[row.mode] = replace(row, values=row.values | before.values)
        return replace(row, values={k: v for k, v in row.values.items() if k not in before.values})
