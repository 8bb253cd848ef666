"""Turns what users log into floats, without ever waiting for a device."""

from __future__ import annotations

import numbers
import sys
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from loggers.events import Scalars

if TYPE_CHECKING:
    import torch


def to_number(value: Any) -> Any:
    """A float or, for a tensor on a device, that tensor detached. Raises `ValueError` with the cause."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_complex() or value.is_meta:
            raise ValueError(f"a {value.dtype} tensor of shape {tuple(value.shape)} is not one real number")
        return float(value.item()) if value.is_cpu else value.detach()
    if hasattr(value, "shape") and hasattr(value, "item"):
        if getattr(value, "size", 1) != 1:
            raise ValueError(f"an array of shape {tuple(value.shape)} is not one number")
        value = value.item()
    if not isinstance(value, numbers.Real) and type(value).__name__ != "Decimal":
        raise ValueError(f"its type, {type(value).__name__}, is not a number")
    try:
        return float(value)
    except OverflowError as error:
        raise ValueError("it is too large for a float") from error


class Transfer:
    """The device tensors of a row, on their way to the host. The row is unfit to read until `finish`."""

    def __init__(self, row: Scalars) -> None:
        import torch

        groups: dict[Any, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        for table in (row.values, row.schedule):
            for name, value in table.items():
                if isinstance(value, torch.Tensor):
                    groups[value.device, value.dtype].append((table, name))
        self._copies = []
        for (device, _), places in groups.items():
            # Stacking is also a snapshot: the caller may change its tensors in place from here on.
            stacked = torch.stack([table[name].reshape(()) for table, name in places])
            marker = None
            if hasattr(getattr(torch, device.type, None), "Event"):
                stacked = stacked.to("cpu", non_blocking=True)
                marker = mark_stream(device)
            self._copies.append((places, stacked, marker))

    def is_ready(self) -> bool:
        return all(marker is None or marker.query() for _, _, marker in self._copies)

    def finish(self) -> None:
        """Put the floats into the row. Waits for the device only if `is_ready` is false."""
        for places, stacked, marker in self._copies:
            if marker is not None:
                marker.synchronize()
            for (table, name), value in zip(places, stacked.tolist(), strict=True):
                table[name] = float(value)
        self._copies = []


def mark_stream(device: torch.device) -> Any:
    """An event that completes when the work queued on `device` so far has."""
    import torch

    module = getattr(torch, device.type)
    marker = module.Event()
    marker.record(*([module.current_stream(device)] if hasattr(module, "current_stream") else []))
    return marker


def start_transfer(row: Scalars) -> Transfer | None:
    """None if the row holds floats only."""
    kinds = {*map(type, row.values.values()), *map(type, row.schedule.values())}
    return None if kinds <= {float} else Transfer(row)
