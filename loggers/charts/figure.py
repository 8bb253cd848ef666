"""A comparison that is ready to be drawn, whatever the file's format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loggers.charts.curves import Curve, Detail, Marks, Subject
from loggers.charts.panels import PALETTE, Panel

INK, MUTED, GRID = "#1c2330", "#667085", "#e7eaf0"


@dataclass(frozen=True)
class Stroke:
    label: str
    colour: str
    dash: int
    """0 is solid. Each param group of a panel has its own number."""
    curve: Curve
    marks: Marks


@dataclass(frozen=True)
class Plot:
    title: str
    log: bool
    strokes: list[Stroke]

    @property
    def dashes(self) -> dict[str, int]:
        return {printable(stroke.curve.group): stroke.dash for stroke in self.strokes if stroke.curve.group}


@dataclass(frozen=True)
class Figure:
    axis_title: str
    plots: list[Plot]

    @property
    def colours(self) -> dict[str, str]:
        return {stroke.label: stroke.colour for plot in self.plots for stroke in plot.strokes}


def assign_dashes(curves: Sequence[Sequence[Curve]]) -> dict[str, int]:
    """By group. The first named group is solid, like a run that has only one."""
    named = dict.fromkeys(curve.group for of_run in curves for curve in of_run if curve.group)
    beside_unnamed = any(len(of_run) > 1 and not of_run[0].group for of_run in curves)
    return {"": 0} | {group: number for number, group in enumerate(named, int(beside_unnamed))}


def lay_out(subjects: Mapping[str, Subject], panel: Panel, detail: Detail, log: bool) -> Plot:
    curves = [subject.curves(panel, detail) for subject in subjects.values()]
    dashes = assign_dashes(curves)
    strokes = [
        Stroke(printable(label), PALETTE[number % len(PALETTE)], dashes[curve.group], curve, subject.marks)
        for number, (label, subject) in enumerate(subjects.items())
        for curve in curves[number]
    ]
    return Plot(printable(panel.title), log, strokes)


def printable(text: str) -> str:
    """Control characters are illegal in SVG, and would drive a terminal."""
    return "".join(letter if letter.isprintable() else "\N{REPLACEMENT CHARACTER}" for letter in text)


def format_number(value: float) -> str:
    """Five digits, in scientific notation where plain decimals would be hard to read."""
    if value == 0 or 1e-3 <= abs(value) < 1e5:
        return f"{value:.5g}"
    digits, _, exponent = f"{value:.4e}".partition("e")
    return f"{digits.rstrip('0').rstrip('.')}e{int(exponent)}" if exponent else digits
