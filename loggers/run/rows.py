"""Sorts what a caller passes to `log` into events. A bad part gets a warning, and the rest is kept."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

from loggers._util import notices
from loggers._util.jsonable import clean, to_name
from loggers._util.secrets import redact_text
from loggers.events import Scalars, Text
from loggers.run.values import to_number

_SCHEDULE_TAG = re.compile(r"(learning_rate|momentum)(/.+)?")
_MODE_PREFIX = re.compile(r"(train|val|test)/(.+)", re.DOTALL)
_MAX_STEP = 2**53
_FLOATS = {float}


class RowMaker:
    def __init__(self) -> None:
        self.once = notices.Once()
        self._ordinary: set[str] = set()

    def is_ordinary(self, values: Mapping[str, Any]) -> bool:
        """Whether `values` are floats under names that need no sorting: the usual case, and the quick one."""
        return {*map(type, values.values())} == _FLOATS and self._ordinary.issuperset(values)

    def split(self, values: Mapping[Any, Any], row: Scalars, *, by_name: bool) -> list[Scalars | Text]:
        """Fill `row` with the numbers. With `by_name`, `val/acc` and `learning_rate` go where they say."""
        rows, texts = {row.mode: row}, []
        for name, value in _leaves(values):
            mode = row.mode
            if by_name and (match := _MODE_PREFIX.fullmatch(name)):
                mode, name = match[1], match[2]
            if isinstance(value, str):
                text = redact_text(clean(str.__str__(value)))
                texts.append(Text(name=name, mode=mode, step=row.step, epoch=row.epoch, text=text))
                continue
            try:
                number = value if type(value) is float else to_number(value)
            except (ValueError, RuntimeError) as error:
                self.once.warn(name, f"{name!r} at step {row.step} was not logged: {error}")
                continue
            if mode not in rows:
                rows[mode] = Scalars(mode=mode, step=row.step, epoch=row.epoch, samples=row.samples)
            if by_name and _SCHEDULE_TAG.fullmatch(name):
                rows[mode].schedule.setdefault(name, number)
                continue
            rows[mode].values[name] = number
            if len(self._ordinary) < notices.Once.MAX_KEYS and not _MODE_PREFIX.fullmatch(name):
                self._ordinary.add(name)
        return [*rows.values(), *texts]

    def whole_number(self, value: Any, what: str, names: object, fallback: int | None) -> int | None:
        """`value` as an int. If it is not one, `fallback`, with a warning."""
        try:
            number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
            if abs(number) <= _MAX_STEP and not isinstance(value, bool):
                return int(number)
        except TypeError:
            pass
        self.once.warn(what, f"the {what} of {names} must be an integer, not {value!r}; {fallback} is used")
        return fallback

    def weight(self, samples: Any) -> float:
        try:
            weight = float(samples)
        except (TypeError, ValueError, RuntimeError):
            weight = 0.0
        if 0 < weight < float("inf"):
            return weight
        self.once.warn("samples", f"the number of samples must be positive, not {samples!r}; 1 is used")
        return 1.0


def _leaves(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = prefix + to_name(key)
        if type(value) is not float and isinstance(value, Mapping) and prefix.count("/") < 16:
            yield from _leaves(value, name + "/")
        else:
            yield name, value


def is_all_evaluation(values: Mapping[Any, Any]) -> bool:
    return bool(values) and all(str(name).startswith(("val/", "test/")) for name in values)
