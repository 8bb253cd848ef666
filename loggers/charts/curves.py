"""What a panel draws for a run. The dashboard and the saved plots both draw exactly this."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from loggers.charts.axes import Axis
from loggers.charts.panels import Panel
from loggers.charts.reduce import keep_peaks, moving_mean, visible
from loggers.errors import ArgumentError
from loggers.events import Plan, Resume
from loggers.record import RunRecord
from loggers.record.scan import Floats

Points = tuple[Floats, Floats]
MAX_SMOOTHING = 20.0


@dataclass(frozen=True)
class Detail:
    """How much of a curve to draw."""

    low: float = -math.inf
    high: float = math.inf
    buckets: int = 1000
    smoothing: float = 0.0
    """The width of a moving mean, as a percentage of the points in view."""

    def __post_init__(self) -> None:
        if not 0 <= self.smoothing <= MAX_SMOOTHING:
            raise ArgumentError(
                f"smoothing is a percentage from 0 to {MAX_SMOOTHING:g}, not {self.smoothing}"
            )
        if not self.low < self.high:
            raise ArgumentError(f"the range must rise, and {self.low} to {self.high} does not")


@dataclass(frozen=True)
class Line:
    x: list[float]
    y: list[float]


@dataclass(frozen=True)
class Curve:
    group: str
    """The optimizer or param group. Empty if there is but one."""
    line: Line
    count: int
    """The points in view, before they were reduced."""
    smooth: Line | None = None
    planned: Line | None = None
    not_finite: list[float] = field(default_factory=list)
    """Where the value was NaN or infinite."""


@dataclass(frozen=True)
class Marks:
    warmup: list[float] = field(default_factory=list)
    resumes: list[float] = field(default_factory=list)
    checkpoints: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Subject:
    """A run, or anything else that has points by tag, placed on an axis."""

    tags: Collection[str]
    points: Callable[[str], Points]
    axis: Axis
    ahead: Plan | None = None
    marks: Marks = field(default_factory=Marks)

    @classmethod
    def of_run(cls, record: RunRecord, axis: Axis) -> Subject:
        warmup = record.plan.warmup_steps if record.plan else None
        marks = Marks(
            warmup=axis.place([warmup] if warmup else []).tolist(),
            resumes=axis.place(_standing(record.resumes)).tolist(),
            checkpoints=axis.place(sorted({checkpoint.step for checkpoint in record.checkpoints})).tolist(),
        )
        ahead = record.plan if record.status == "running" else None
        return cls(set(record.keys()), record.points, axis, ahead, marks)

    def known_tags(self) -> set[str]:
        """With those that are only planned so far."""
        return {*self.tags, *(self.ahead.schedule if self.ahead else ())}

    def curves(self, panel: Panel, detail: Detail) -> list[Curve]:
        present = {tag: self.points(tag) for tag in panel.tags if tag in self.tags}
        if not panel.schedule:
            return [self._curve("", points, detail, detail.smoothing) for points in present.values()]
        actual, planned = dict(_by_group(panel, present)), dict(_by_group(panel, self._plans(panel)))
        if len(actual) == 1 and "" in actual and "" not in planned and planned:
            actual = {next(iter(planned)): actual[""]}  # the groups have yet to part
        elif len(planned) == 1 and "" in planned and actual:
            planned = {next(iter(actual)): planned[""]}
        nothing = (np.empty(0), np.empty(0))
        return [
            self._curve(group, actual.get(group, nothing), detail, plan=planned.get(group))
            for group in actual | planned
        ]

    def _plans(self, panel: Panel) -> dict[str, Points]:
        if (plan := self.ahead) is None:
            return {}
        steps = np.array(plan.steps, dtype=np.float64)
        sampled = ((tag, plan.schedule.get(tag, ())) for tag in panel.tags)
        return {tag: (steps, np.array(values)) for tag, values in sampled if 0 < len(values) == len(steps)}

    def _curve(
        self, group: str, points: Points, detail: Detail, smoothing: float = 0, plan: Points | None = None
    ) -> Curve:
        steps, values = points
        positions = self.axis.place(steps)
        view = visible(positions, detail.low, detail.high)
        x, y = positions[view], values[view]
        smooth = None
        if reach := int(len(x) * smoothing / 200):
            at = np.unique(np.linspace(0, len(x) - 1, min(detail.buckets, len(x))).astype(np.intp))
            smooth = Line(x[at].tolist(), moving_mean(y, reach, at).tolist())
        line = _reduced(x, y, detail)
        return Curve(
            group,
            line,
            count=len(x),
            smooth=smooth,
            planned=None if plan is None else self._still_to_come(plan, points, detail),
            not_finite=[at for at, value in zip(line.x, line.y, strict=True) if not math.isfinite(value)],
        )

    def _still_to_come(self, plan: Points, done: Points, detail: Detail) -> Line:
        later = plan[0] > (done[0][-1] if len(done[0]) else -math.inf)
        x = self.axis.place(np.append(done[0][-1:], plan[0][later]))
        y = np.append(done[1][-1:], plan[1][later])
        view = visible(x, detail.low, detail.high)
        return _reduced(x[view], y[view], detail)


def _reduced(x: Floats, y: Floats, detail: Detail) -> Line:
    kept = keep_peaks(x, y, detail.buckets)
    return Line(x[kept].tolist(), y[kept].tolist())


def _by_group(panel: Panel, curves: dict[str, Points]) -> Iterator[tuple[str, Points]]:
    """A tag repeats the first of the groups below it, and may start earlier. It is drawn as that group."""
    if any(
        tag.startswith(panel.key) for tag in curves
    ):  # what the optimizer used beats a copy logged by hand
        curves = {tag: points for tag, points in curves.items() if tag.startswith(panel.key)}
    pending = dict(sorted(curves.items()))
    while pending:
        tag = next(iter(pending))
        points = pending.pop(tag)
        below = [other for other in pending if other.startswith(tag + "/")]
        while twin := next((other for other in below if _repeats(points, pending[other])), None):
            del pending[twin]
            tag, below = twin, [other for other in below if other.startswith(twin + "/")]
        yield tag.partition("/")[2] if tag.startswith(panel.key) else "", points


def _repeats(whole: Points, part: Points) -> bool:
    if np.array_equal(whole[0], part[0]):
        return np.array_equal(whole[1], part[1], equal_nan=True)
    at = np.minimum(np.searchsorted(whole[0], part[0]), len(whole[0]) - 1)
    return np.array_equal(whole[0][at], part[0]) and np.array_equal(whole[1][at], part[1], equal_nan=True)


def _standing(resumes: list[Resume]) -> list[int]:
    """The steps of the resumes that no later resume went back beyond."""
    steps: list[int] = []
    for resume in sorted(resumes, key=lambda resume: resume.seq):
        steps = [*(step for step in steps if step < resume.step), resume.step]
    return steps
