"""Saves a comparison as PNG, SVG or one HTML file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from loggers._util import notices
from loggers.charts.axes import AXIS_TITLES, Axis, make_axis
from loggers.charts.curves import Detail, Points, Subject
from loggers.charts.figure import Figure, lay_out
from loggers.charts.panels import Panel, arrange
from loggers.errors import ArgumentError, require, suggest
from loggers.record.choose import Paths, distinct_labels, read_runs
from loggers.record.output import output_file

Curves = Mapping[str, Mapping[str, tuple[Sequence[float], Sequence[float]]]]
_LIBRARIES = {".png": "matplotlib", ".svg": "matplotlib", ".html": "plotly"}


def plot_runs(
    paths: Paths,
    out: str | os.PathLike[str],
    *,
    tags: Sequence[str] = (),
    axis: str = "iteration",
    log: Sequence[str] = (),
    smoothing: float = 2.0,
) -> Path:
    """Compare every run at or below `paths`.

    `tags` replaces the usual LR, momentum, loss and validation panels. `log` names those on a log scale.
    `smoothing` is the width of a moving mean, in percent of a metric's points. Schedules are never smoothed.
    """
    target = _checked(out)
    detail = Detail(smoothing=smoothing)
    records = read_runs(paths)
    labels = distinct_labels({record.id: record.name for record in records})
    subjects = {}
    for record in records:
        if (placed := make_axis(record, axis)) is None:
            notices.warn(f"{labels[record.id]!r} recorded no {axis}, so it is left out of the plot")
        else:
            subjects[labels[record.id]] = Subject.of_run(record, placed)
    panels = _arranged(subjects)
    shown = _named(tags, panels) or [panel for panel in panels if panel.stacked] or panels[:4]
    logarithmic = _named(log, panels)
    if hidden := [panel.key for panel in logarithmic if panel not in shown]:
        raise ArgumentError(
            f"{hidden[0]!r} is to have a log scale, but is not drawn. Name it with --tag too."
        )
    return _save(subjects, shown, logarithmic, detail, AXIS_TITLES[axis], target)


def plot_curves(curves: Curves, path: str | os.PathLike[str], *, log: Sequence[str] = ()) -> Path:
    """Draw `{label: {tag: (steps, values)}}`, with a colour for each label, as `plot_runs` would."""
    target = _checked(path)
    subjects = {}
    for label, by_tag in curves.items():
        points = {tag: _points(label, tag, *curve) for tag, curve in by_tag.items() if len(curve[0])}
        subjects[label] = Subject(points.keys(), points.__getitem__, Axis.linear())
    panels = _arranged(subjects)
    return _save(subjects, panels, _named(log, panels), Detail(), AXIS_TITLES["iteration"], target)


def _checked(path: str | os.PathLike[str]) -> Path:
    target = Path(path)
    if target.suffix.lower() not in _LIBRARIES:
        raise ArgumentError(f"cannot tell the format of {target}: end its name in .png, .svg or .html")
    require(_LIBRARIES[target.suffix.lower()], f"a {target.suffix} plot")
    return target


def _points(label: str, tag: str, steps: Sequence[float], values: Sequence[float]) -> Points:
    if len(steps) != len(values):
        raise ArgumentError(f"{tag!r} of {label!r} has {len(steps)} steps and {len(values)} values")
    order = np.argsort(steps, kind="stable")
    return np.asarray(steps, dtype=np.float64)[order], np.asarray(values, dtype=np.float64)[order]


def _arranged(subjects: Mapping[str, Subject]) -> list[Panel]:
    panels = arrange(tag for subject in subjects.values() for tag in subject.known_tags())
    if not panels:
        raise ArgumentError("there is nothing to plot: no run has a point on this axis")
    return panels


def _named(keys: Sequence[str], panels: Sequence[Panel]) -> list[Panel]:
    by_key = {key: panel for panel in panels for key in (panel.key, *panel.tags)}
    for key in keys:
        if key not in by_key:
            raise ArgumentError(f"there is no panel for {key!r}. {suggest(key, by_key)}")
    return list(dict.fromkeys(by_key[key] for key in keys))


def _save(
    subjects: Mapping[str, Subject],
    panels: Sequence[Panel],
    logarithmic: Sequence[Panel],
    detail: Detail,
    axis_title: str,
    target: Path,
) -> Path:
    figure = Figure(axis_title, [lay_out(subjects, panel, detail, panel in logarithmic) for panel in panels])
    if target.suffix.lower() == ".html":
        from loggers.charts import page

        content = page.render(figure)
    else:
        from loggers.charts import image

        content = image.render(figure, target.suffix.lower()[1:])
    with output_file(target) as file:
        file.write(content)
    return target
