"""Draws a comparison as PNG or SVG. No pyplot: its global state and its windows are the user's."""

from __future__ import annotations

import io
import math
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from loggers._util import notices
from loggers.charts.curves import Line
from loggers.charts.figure import GRID, INK, MUTED, Figure, Plot, Stroke, format_number

_DASHES: tuple[Any, ...] = ("-", (0, (5, 2)), (0, (1, 1.5)), (0, (6, 2, 1, 2)), (0, (10, 3)))
_WARMUP: dict[str, Any] = {"linestyle": (0, (1, 2)), "linewidth": 1}
_RESUME: dict[str, Any] = {"linestyle": (0, (6, 3)), "linewidth": 1}
_CHECKPOINT: dict[str, Any] = {"linestyle": "", "marker": "^", "markersize": 4}
_NOT_FINITE: dict[str, Any] = {"linestyle": "", "marker": "x", "markersize": 5}
_LARGEST = 1e200  # matplotlib's axes overflow on the perplexity of a run that has diverged
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a run named `$a$` is text
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": INK,
    "axes.edgecolor": GRID,
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
}


def render(figure: Figure, file_format: str) -> bytes:
    with matplotlib.rc_context(_STYLE):
        keys = {label: {"color": colour, "linewidth": 2.5} for label, colour in figure.colours.items()}
        columns = max(1, min(len(keys), 110 // (max(map(len, keys), default=0) + 7)))
        height = 0.7 + 1.6 * len(figure.plots) + 0.22 * math.ceil(len(keys) / columns)
        canvas = Canvas(figsize=(9, height), layout="constrained", facecolor="white")
        stack = canvas.subplots(len(figure.plots), sharex=True, squeeze=False)[:, 0]
        for axes, plot in zip(stack, figure.plots, strict=True):
            _draw_plot(axes, plot, first=axes is stack[0], last=axes is stack[-1])
        stack[-1].set_xlabel(figure.axis_title)
        stack[-1].xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        _legend(canvas, keys, loc="outside upper left", ncols=columns)
        if marks := _mark_keys(figure):
            _legend(canvas, marks, loc="outside lower right", ncols=len(marks))
        output = io.BytesIO()
        canvas.savefig(output, format=file_format, dpi=130)
    return output.getvalue()


def _draw_plot(axes: Axes, plot: Plot, first: bool, last: bool) -> None:
    axes.set_title(plot.title, loc="left", fontsize=10, fontweight="bold")
    axes.grid(color=GRID, linewidth=0.8)
    axes.tick_params(length=0, which="both")
    axes.margins(x=0.005, y=0.08)
    for number, stroke in enumerate(plot.strokes):
        _draw_curve(axes, stroke)
        edge: dict[str, Any] = {"transform": axes.get_xaxis_transform(), "color": stroke.colour}
        for x in stroke.marks.warmup if first else ():
            axes.axvline(x, color=stroke.colour, **_WARMUP)
        for x in stroke.marks.resumes:
            axes.axvline(x, color=stroke.colour, **_RESUME)
        if last and (saved := stroke.marks.checkpoints):
            axes.plot(saved, [0.025 + 0.045 * (number % 4)] * len(saved), **edge, **_CHECKPOINT)
        if lost := stroke.curve.not_finite:
            axes.plot(lost, [0.95] * len(lost), **edge, **_NOT_FINITE)
    if plot.log and any(value > 0 for stroke in plot.strokes for value in stroke.curve.line.y):
        axes.set_yscale("log", nonpositive="mask")
        low, high = axes.get_ylim()
        if high < 10 * low:  # there may be no power of ten to label
            axes.yaxis.set_major_locator(MaxNLocator(5))
        elif high < 1000 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_number(value)))
    if groups := plot.dashes:
        keys = {
            name: {"color": MUTED, "linestyle": _DASHES[dash % len(_DASHES)]} for name, dash in groups.items()
        }
        _legend(
            axes, keys, loc="lower right", bbox_to_anchor=(1, 1), ncols=5, borderaxespad=0, handlelength=3
        )


def _draw_curve(axes: Axes, stroke: Stroke) -> None:
    curve = stroke.curve
    style: dict[str, Any] = {"color": stroke.colour, "linestyle": _DASHES[stroke.dash % len(_DASHES)]}
    if any(_LARGEST < abs(y) < math.inf for y in curve.line.y):
        notices.warn(f"{stroke.label!r} has values beyond {_LARGEST:g}, which are drawn at that height")
    if curve.smooth:
        axes.plot(*_drawable(curve.line), **style, linewidth=0.7, alpha=0.2)
    main = curve.smooth or curve.line
    axes.plot(
        *_drawable(main), **style, linewidth=1.5, marker="o" if curve.count <= 40 else "", markersize=2.5
    )
    if curve.planned:
        axes.plot(curve.planned.x, curve.planned.y, **style, linewidth=1.5, alpha=0.35)


def _drawable(line: Line) -> tuple[list[float], list[float]]:
    return line.x, [math.copysign(_LARGEST, y) if _LARGEST < abs(y) < math.inf else y for y in line.y]


def _mark_keys(figure: Figure) -> dict[str, dict[str, Any]]:
    strokes = [stroke for plot in figure.plots for stroke in plot.strokes]
    kinds = {
        "end of warm-up": (_WARMUP, any(stroke.marks.warmup for stroke in figure.plots[0].strokes)),
        "resume": (_RESUME, any(stroke.marks.resumes for stroke in strokes)),
        "checkpoint": (_CHECKPOINT, any(stroke.marks.checkpoints for stroke in figure.plots[-1].strokes)),
        "NaN or Inf": (_NOT_FINITE, any(stroke.curve.not_finite for stroke in strokes)),
    }
    return {name: {"color": MUTED, **style} for name, (style, used) in kinds.items() if used}


def _legend(owner: Axes | Canvas, keys: dict[str, dict[str, Any]], **placement: Any) -> None:
    # The texts are set afterwards, because matplotlib drops a label that starts with an underscore.
    legend = owner.legend(
        [Line2D([], [], **style) for style in keys.values()], ["-"] * len(keys), **placement
    )
    for text, label in zip(legend.get_texts(), keys, strict=True):
        text.set_text(label if len(label) <= 100 else label[:99] + "…")
