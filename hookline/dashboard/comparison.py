"""The chosen runs on one axis: their panels, their curves, and the same as CSV."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from hookline.dashboard.library import Library
from loggers._util import notices
from loggers.charts.axes import AXIS_TITLES, Axis, check_axis, make_axis
from loggers.charts.curves import Detail, Subject
from loggers.charts.figure import assign_dashes
from loggers.charts.panels import Panel, arrange
from loggers.record import RunRecord
from loggers.record.export import Part

# The index makes a new record when a run changes, so nothing here can be stale.
_axes: weakref.WeakKeyDictionary[RunRecord, dict[str, Axis | None]] = weakref.WeakKeyDictionary()


class Comparison:
    """A run that cannot be drawn is named in `left_out`, and the others are still drawn."""

    def __init__(self, library: Library, run_ids: Sequence[str], axis: str) -> None:
        check_axis(axis)
        self._axis = axis
        self._runs: dict[str, tuple[RunRecord, Subject]] = {}
        self.left_out: dict[str, str] = {}
        with library.reading(run_ids):
            for run_id in run_ids:
                self._add(library, run_id)

    def _add(self, library: Library, run_id: str) -> None:
        try:
            record = library.record(run_id)
        except Exception as error:  # each fsspec driver has errors of its own
            self.left_out[run_id] = notices.describe(error)
            return
        axes = _axes.setdefault(record, {})
        if self._axis not in axes:
            axes[self._axis] = make_axis(record, self._axis)
        if (placed := axes[self._axis]) is None:
            self.left_out[run_id] = f"it recorded no {self._axis}"
        else:
            self._runs[run_id] = record, Subject.of_run(record, placed)

    def panels(self, wanted: str = "") -> list[Panel]:
        return arrange((tag for _, subject in self._runs.values() for tag in subject.known_tags()), wanted)

    def overview(self, wanted: str) -> dict[str, Any]:
        ends = [_end(record, subject) for record, subject in self._runs.values()]
        return {
            "panels": self.panels(wanted),
            "others": sum(not panel.stacked for panel in self.panels()),
            "axisTitle": AXIS_TITLES[self._axis],
            "end": max(ends, default=0) or 1,
            "marks": {run_id: subject.marks for run_id, (_, subject) in self._runs.items()},
            "leftOut": self.left_out,
        }

    def curves(self, key: str, detail: Detail) -> dict[str, Any]:
        panels = [panel for panel in self.panels() if panel.key == key]
        by_run = {
            run_id: [curve for panel in panels for curve in subject.curves(panel, detail)]
            for run_id, (_, subject) in self._runs.items()
        }
        return {"runs": by_run, "dashes": assign_dashes(list(by_run.values()))}

    def parts(self, wanted: str, low: float = -math.inf, high: float = math.inf) -> Iterator[Part]:
        """Every point of the panels shown, within the zoom: neither reduced nor smoothed."""
        tags = [tag for panel in self.panels(wanted) for tag in panel.tags]
        for record, subject in self._runs.values():
            for tag in (tag for tag in tags if tag in subject.tags):
                series = record.series(tag)
                x = subject.axis.place(series.steps)
                yield Part(record, tag, series.where((low <= x) & (x <= high)))


def _end(record: RunRecord, subject: Subject) -> float:
    plan = subject.ahead
    planned = [plan.total_steps or 0, *plan.steps[-1:]] if plan else []
    return float(subject.axis.place(max([record.last_step, *planned])))
