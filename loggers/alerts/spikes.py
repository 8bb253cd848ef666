"""How high a loss or a norm may go, given its past.

Six deviations alone fire all the time on heavy tails and on curves that have almost reached zero. So a value must
also lie far beyond the recent maximum, and matter on the scale of the whole run.
"""

from __future__ import annotations

import math

WINDOW = 128
_SHORTEST_WINDOW = 16
_FIRST_VALUES = 4
"""They give the level of the untrained model."""


class History:
    """The finite values of one curve. The caller appends to `values`, and calls `update` when it has `due`."""

    def __init__(self, is_loss: bool) -> None:
        self.values: list[float] = []
        self.due = _FIRST_VALUES
        self.limit = math.inf
        self.usual = 0.0
        self._is_loss = is_loss
        self._forgotten = 0
        self._first = self._peak = 0.0

    @property
    def count(self) -> int:
        return self._forgotten + len(self.values)

    @property
    def restart_limit(self) -> float:
        """A rising LR may undo all progress. Only what is much worse than the untrained model is a spike then."""
        return self._first + abs(self._first) if self._is_loss else 10 * self._peak

    def update(self) -> None:
        values, count = self.values, self.count
        if count == _FIRST_VALUES:
            self._first = max(values)
        # The later half, so that the steep start of training soon stops counting as noise.
        window = sorted(values[-min(max(count // 2, _SHORTEST_WINDOW), WINDOW) :])
        self.usual = usual = window[len(window) // 2]
        top, size = window[-1], max(window[-1], -window[0])
        self._peak = max(self._peak, top)
        if not size:
            self.limit = math.inf
        elif count < _SHORTEST_WINDOW:
            self.limit = 100 * size
        elif self._is_loss:
            deviation = math.dist(window, [usual] * len(window)) / math.sqrt(len(window))
            # Where most batches have almost no loss, one hard sample undoes much of the progress.
            setback = (self._first - usual) / (1 if top > 5 * usual > 0 else 10)
            share = abs(usual) / (2 if count < WINDOW else 4)  # a short past says little of the tail
            margins = 6 * deviation, 3 * (top - usual), share, setback
            self.limit = usual + max(margins)
        else:
            self.limit = max(10 * usual, 4 * top, 3 * self._peak)
        self._forgotten += len(values[:-WINDOW])
        del values[:-WINDOW]
        self.due = len(values) + (_FIRST_VALUES if count < _SHORTEST_WINDOW else min(count // 4, WINDOW // 4))
