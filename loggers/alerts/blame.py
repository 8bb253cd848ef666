"""Which layer broke first, going by the rows of `run.watch(model)` that lead up to an alert."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

Norms = dict[str, float]
_GROWTH = {"weight": 3.0, "grad": 10.0}
_LEAD = 4.0
"""A layer stands out if it has grown this many times as much as any other."""


def first_broken(rows: Sequence[Mapping[str, float]]) -> str:
    """`rows` are oldest first. Empty if all layers broke together, as after a bad batch."""
    half = max(len(rows) // 2, 1) if len(rows) > 1 else 0
    usual = {quantity: _usual([_norms(row, quantity) for row in rows[:half]]) for quantity in _GROWTH}
    for index in range(half, len(rows)):
        weights, grads = _norms(rows[index], "weight"), _norms(rows[index], "grad")
        if broken := [name for name, norm in weights.items() if not math.isfinite(norm)]:
            return broken[0] if len({*map(_module, broken)}) == 1 else ""
        if name := _standing_out(weights, usual["weight"], _GROWTH["weight"]):
            return name
        # Gradients have no memory: an odd one some rows ago, or one that a scaler skipped, is not the cause.
        if index >= len(rows) - 2 and (name := _standing_out(grads, usual["grad"], _GROWTH["grad"])):
            return name
    return _where_backward_broke(_norms(rows[-1], "grad")) if rows else ""


def _where_backward_broke(grads: Norms) -> str:
    """A NaN flows from its layer towards the input. One that the last layer has too came from the loss."""
    names = [name for name, norm in grads.items() if norm]
    broken = [name for name in names if not math.isfinite(grads[name])]
    if not broken:
        return ""
    is_from_loss = _module(broken[-1]) == _module(names[-1]) and _module(broken[0]) != _module(broken[-1])
    return "" if is_from_loss else next(name for name in broken if _module(name) == _module(broken[-1]))


def _standing_out(norms: Norms, usual: Norms, least: float) -> str:
    if not usual or not all(map(math.isfinite, norms.values())):
        return ""
    floor = sum(usual.values()) / len(usual) / 10 or math.inf  # a bias that leaves zero has not exploded
    growth = {name: norm / max(usual[name], floor) for name, norm in norms.items() if name in usual}
    first = max(growth, key=growth.__getitem__, default="")
    if not first or growth[first] < least:
        return ""
    second = max((each for name, each in growth.items() if _module(name) != _module(first)), default=1.0)
    return first if growth[first] - 1 >= _LEAD * (second - 1) else ""


def _usual(rows: Sequence[Norms]) -> Norms:
    medians = {}
    for name in rows[0] if rows else ():
        if finite := sorted(row[name] for row in rows if math.isfinite(row.get(name, math.nan))):
            medians[name] = finite[(len(finite) - 1) // 2]
    return medians


def _norms(row: Mapping[str, float], quantity: str) -> Norms:
    prefix = quantity + "/"
    return {name.removeprefix(prefix): norm for name, norm in row.items() if name.startswith(prefix)}


def _module(parameter: str) -> str:
    return parameter.rpartition(".")[0] or parameter
