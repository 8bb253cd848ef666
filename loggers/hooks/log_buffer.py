"""mmcv's `runner.log_buffer`: where a step's values are left for the loggers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from loggers.errors import ArgumentError
from loggers.run.values import to_number

Update = tuple[dict[str, Any], float]
_MAX_UPDATES = 10_000


class LogBuffer:
    """The history holds the latest 10,000 updates. Loggers do not read it: each has a window of its own."""

    def __init__(self) -> None:
        self.output: dict[str, Any] = {}
        self.ready = False
        self._history: deque[Update] = deque(maxlen=_MAX_UPDATES)
        self._fresh: list[Update] = []
        self._averaged: dict[str, float] = {}

    @property
    def val_history(self) -> dict[str, list[Any]]:
        return {name: [value for value, _ in pairs] for name, pairs in _by_name(self._history).items()}

    @property
    def n_history(self) -> dict[str, list[float]]:
        return {name: [count for _, count in pairs] for name, pairs in _by_name(self._history).items()}

    def update(self, vars: Mapping[str, Any], count: float = 1) -> None:
        if type(vars) is not dict and not isinstance(vars, Mapping):
            raise ArgumentError(f"log_vars must be a dict of names and values, not a {type(vars).__name__}")
        values = numbers = dict(vars)
        for name, value in values.items():
            if type(value) is not float:
                try:
                    values[name] = to_number(value)
                except (ValueError, RuntimeError):
                    # Reported when the row is recorded. Kept in the history, logits would fill the device.
                    numbers = {key: each for key, each in numbers.items() if key != name}
                else:
                    numbers[name] = values[name]
        self._fresh.append((values, count))
        self._history.append((numbers, count))

    def average(self, n: int = 0) -> None:
        """Put the weighted mean of each name's latest `n` values in `output`; 0 means all."""
        if n < 0:
            raise ArgumentError(f"n must be 0 or more, not {n}")
        for name, pairs in _by_name(self._history).items():
            numbers = [(float(value), count) for value, count in pairs[-n:]]
            if weight := sum(count for _, count in numbers):
                mean = sum(value * count for value, count in numbers) / weight
                self.output[name] = self._averaged[name] = mean
        self.ready = True

    def clear(self) -> None:
        """Values that are not yet recorded stay owed to the journal."""
        self._history.clear()
        self.clear_output()

    def clear_output(self) -> None:
        self.output.clear()
        self._averaged.clear()
        self.ready = False

    def take_updates(self) -> list[Update]:
        """What has come since the last call."""
        fresh, self._fresh = self._fresh, []
        return fresh

    def take_step(self) -> dict[str, Any]:
        """`take_updates` as one row. A number that came more than once is averaged."""
        updates, row, size = self.take_updates(), {}, 0
        for values, _ in updates:
            row.update(values)
            size += len(values)
        if size > len(row):
            for name, pairs in _by_name(updates).items():
                if len(pairs) > 1:
                    row[name] = _mean_or_last(pairs)
        return row

    def take_output(self) -> dict[str, Any]:
        """What hooks have put straight into `output`, as mmcv's evaluation hooks do."""
        written = {name: v for name, v in self.output.items() if self._averaged.get(name) is not v}
        written.pop("eval_iter_num", None)
        self.clear_output()
        return written


def _by_name(updates: Iterable[Update]) -> dict[str, list[tuple[Any, float]]]:
    pairs: dict[str, list[tuple[Any, float]]] = {}
    for values, count in updates:
        for name, value in values.items():
            pairs.setdefault(name, []).append((value, count))
    return pairs


def _mean_or_last(pairs: list[tuple[Any, float]]) -> Any:
    try:
        weighted = [(to_number(value), float(count)) for value, count in pairs]
        return sum(value * count for value, count in weighted) / sum(count for _, count in weighted)
    except (TypeError, ValueError, RuntimeError, ZeroDivisionError):
        return pairs[-1][0]  # a text, or something that is reported when the row is recorded
