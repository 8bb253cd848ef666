"""A row as one line of mmcv's console log. Rounding happens here alone."""

from __future__ import annotations

import functools
import sys
from itertools import islice

from loggers.events import Scalars
from loggers.journal.packing import WIDEST_PLAIN_ROW

_FIXED_FROM, _FIXED_BELOW = 1e-3, 1e6
_SHOWN_OF_A_WIDE_ROW = 20
_MAX_ETA_SECONDS = 1e9


class ConsoleLines:
    def __init__(self, by_epoch: bool) -> None:
        self.total_steps: int | None = None
        self._by_epoch = by_epoch
        self._first: tuple[int, float] | None = None

    def line(self, row: Scalars) -> str:
        fields = []
        if row.mode == "train":
            for tag, value in row.schedule.items():
                if tag.startswith("learning_rate"):
                    fields.append(f"lr{tag.removeprefix('learning_rate')}: {value:.3e}")
            if eta := self._eta(row):
                fields.append(f"eta: {eta}")
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            fields.append(f"memory: {torch.cuda.max_memory_allocated() >> 20}")
        if len(row.values) > WIDEST_PLAIN_ROW:
            first = dict(islice(row.values.items(), _SHOWN_OF_A_WIDE_ROW))
            fields.append(f"{_format_values(first)} and {len(row.values) - len(first):,} more")
        elif row.values:
            fields.append(_format_values(row.values))
        return f"{self._head(row)}\t{', '.join(fields)}"

    def _head(self, row: Scalars) -> str:
        if row.mode != "train":
            by_epoch = self._by_epoch and row.epoch is not None
            return f"Epoch({row.mode}) [{row.epoch}]" if by_epoch else f"Iter({row.mode}) [{row.step}]"
        if self._by_epoch and row.epoch_step is not None:
            return f"Epoch [{row.epoch}][{row.epoch_step}/{row.epoch_steps or '?'}]"
        return f"Iter [{row.step}/{self.total_steps}]" if self.total_steps else f"Iter [{row.step}]"

    def _eta(self, row: Scalars) -> str:
        """From the pace since the first row, which includes validation and saving."""
        self._first = first_step, first_time = self._first or (row.step, row.time)
        steps = row.step - first_step
        pace = (row.time - first_time) / steps if steps > 0 else row.values.get("time")
        if not self.total_steps or pace is None:
            return ""
        seconds = pace * (self.total_steps - row.step)
        return _clock(round(seconds)) if 0 <= seconds < _MAX_ETA_SECONDS else ""


@functools.lru_cache(maxsize=1)
def _clock(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _format_values(values: dict[str, float]) -> str:
    numbers = tuple(values.values())
    if min(numbers) >= _FIXED_FROM and max(numbers) < _FIXED_BELOW:
        return _template(tuple(values)) % numbers  # one call, as this runs on the training thread
    return ", ".join(
        f"{name}: {value:.4f}"
        if _FIXED_FROM <= abs(value) < _FIXED_BELOW or not value
        else f"{name}: {value:.3e}"
        for name, value in values.items()
    )


@functools.lru_cache(maxsize=64)
def _template(names: tuple[str, ...]) -> str:
    return ", ".join(f"{name.replace('%', '%%')}: %.4f" for name in names)
