"""Weighted means: of a window, of an epoch, over the ranks, and in the log buffer."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from operator import mul
from typing import Any

import msgspec

_MAX_UNSUMMED_VALUES = 2048


def weighted_mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    """Tensors stay on their device."""
    return sum(map(mul, values, weights)) / sum(weights)


class Means(msgspec.Struct, omit_defaults=True):
    """A mean for each name, over the rows that had it. Rows are summed in bulk, which keeps `add` cheap."""

    totals: dict[str, list[float]] = {}
    """By name: the weighted sum, the sum of weights, and the value itself if it never changed, else NaN."""
    unsummed: list[tuple[dict[str, float], float]] = []

    def add(self, values: dict[str, float], weight: float) -> None:
        """`values` is kept, so it must not change afterwards."""
        self.unsummed.append((values, weight))
        if len(self.unsummed) * (len(values) + 1) > _MAX_UNSUMMED_VALUES:
            self.summed()

    def summed(self) -> dict[str, list[float]]:
        """`totals`, with every row in them."""
        rows, self.unsummed = self.unsummed, []
        for names, alike in itertools.groupby(rows, key=lambda row: tuple(row[0])):
            tables, weights = zip(*alike, strict=True)
            weight = sum(weights)
            for name, column in zip(names, zip(*map(dict.values, tables), strict=True), strict=True):
                total = self.totals.setdefault(name, [0.0, 0.0, column[0]])
                total[0] = sum(map(mul, column, weights), total[0])
                total[1] += weight
                if column.count(total[2]) != len(column):
                    total[2] = math.nan
        return self.totals

    def result(self) -> dict[str, float]:
        """A constant comes back exactly, without the rounding of a sum."""
        return {
            name: total / weight if math.isnan(constant) else constant
            for name, (total, weight, constant) in self.summed().items()
        }
