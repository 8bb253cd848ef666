"""Draws a comparison as one HTML file that needs no network."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator
from typing import Any

import plotly.io

from loggers.charts.curves import Line
from loggers.charts.figure import GRID, INK, MUTED, Figure, Plot, Stroke

_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
_GRID_LINES = {"gridcolor": GRID, "zeroline": False}
_CURSOR = {
    "showspikes": True,
    "spikemode": "across",
    "spikethickness": 1,
    "spikedash": "solid",
    "spikecolor": MUTED,
}
_CONFIG = {
    "responsive": True,
    "displaylogo": False,
    "modeBarButtons": [["toImage", "zoom2d", "pan2d", "resetScale2d"]],  # none that uploads the chart
}
_TITLE_SHARE = 0.17
Spec = dict[str, Any]


def render(figure: Figure) -> bytes:
    count = len(figure.plots)
    layout: Spec = {
        "height": 130 + 210 * count,
        "margin": {"t": 30, "b": 50},
        "font": {"family": "system-ui, sans-serif", "color": INK},
        "hovermode": "x",
        "hoversubplots": "axis",
        "hoverlabel": {"namelength": -1, "bgcolor": "white", "font": {"size": 11}},
        "grid": {"rows": count, "columns": 1},
        "xaxis": {**_GRID_LINES, **_CURSOR, "title": {"text": figure.axis_title}},
        "annotations": [],
        "shapes": [],
    }
    traces = [_key(label, {"color": colour}) for label, colour in figure.colours.items()]
    styles: dict[str, Spec] = {}  # of groups and marks, which the legend explains below the runs
    for row, plot in enumerate(figure.plots):
        suffix = str(row + 1) if row else ""
        top = 1 - (row + _TITLE_SHARE) / count
        layout[f"yaxis{suffix}"] = {
            **_GRID_LINES,
            "domain": [max(0.0, 1 - (row + 1) / count), top],
            "type": "log" if plot.log else "linear",
            "exponentformat": "e",
            "minorloglabels": "complete",
            "hoverformat": ".5~g",
            **_range_of_constant(plot),
        }
        title = f"<b>{_text(plot.title)}</b>"
        layout["annotations"].append(
            {"text": title, "showarrow": False, "xref": "paper", "yref": "paper"}
            | {"x": 0, "y": top, "xanchor": "left", "yanchor": "bottom"}
        )
        styles |= {group: {"dash": _DASHES[dash % len(_DASHES)]} for group, dash in plot.dashes.items()}
        for stroke in plot.strokes:
            traces += [trace | {"yaxis": f"y{suffix}"} for trace in _traces(stroke)]
            for name, shape in _marks(stroke, f"y{suffix} domain", first=row == 0, last=row == count - 1):
                layout["shapes"].append(shape)
                styles[name] = shape["line"]
    traces += [_key(name, line | {"color": MUTED}) | {"legendgroup": ""} for name, line in styles.items()]
    page: str = plotly.io.to_html(
        {"data": traces, "layout": layout},
        config=_CONFIG,
        include_plotlyjs=True,
        validate=False,
    )
    return page.encode()


def _range_of_constant(plot: Plot) -> Spec:
    """plotly would show a constant LR of 2e-7 on an axis from -1 to 1."""
    lines = [line for stroke in plot.strokes for line in (stroke.curve.line, stroke.curve.planned) if line]
    values = {y for line in lines for y in line.y if math.isfinite(y)}
    if plot.log or len(values) != 1 or not (value := values.pop()):
        return {}
    return {"range": [value - abs(value) / 8, value + abs(value) / 8]}


def _text(text: str) -> str:
    """plotly reads tags and links in any label."""
    return html.escape(text, quote=False)


def _key(label: str, line: Spec) -> Spec:
    name = _text(label)
    return {
        "x": [None],
        "y": [None],
        "mode": "lines",
        "name": name,
        "legendgroup": name,
        "line": line,
    }


def _traces(stroke: Stroke) -> Iterator[Spec]:
    curve = stroke.curve

    def trace(line: Line, note: str = "", **style: Any) -> Spec:
        return {
            "x": line.x,
            "y": line.y,
            "name": _text(" ".join(filter(None, (stroke.label, curve.group, note)))),
            "mode": "lines+markers" if curve.count <= 40 and not note else "lines",
            "legendgroup": _text(stroke.label),
            "showlegend": False,
            "line": {"color": stroke.colour, "dash": _DASHES[stroke.dash % len(_DASHES)], "width": 1.6},
            **style,
        }

    yield trace(curve.line, opacity=0.2 if curve.smooth else 1)
    if curve.smooth:
        yield trace(curve.smooth, "(smoothed)", hoverinfo="skip")
    if curve.planned:
        yield trace(curve.planned, "(planned)", opacity=0.35)


def _marks(stroke: Stroke, yref: str, first: bool, last: bool) -> Iterator[tuple[str, Spec]]:
    """One shape for each kind: a diverged run has a thousand NaNs, and plotly is slow with many shapes."""
    kinds = (
        (stroke.marks.warmup if first else [], 0, 1, "dot", "end of warm-up"),
        (stroke.marks.resumes, 0, 1, "dash", "resume"),
        (stroke.marks.checkpoints if last else [], 0, 0.05, "solid", "checkpoint (bottom edge)"),
        (stroke.curve.not_finite, 0.92, 1, "solid", "NaN or Inf (top edge)"),
    )
    for positions, bottom, top, dash, name in kinds:
        if positions:
            path = "".join(f"M{x},{bottom}L{x},{top}" for x in positions)
            line = {"color": stroke.colour, "dash": dash, "width": 1}
            yield name, {"type": "path", "path": path, "line": line, "xref": "x", "yref": yref}
