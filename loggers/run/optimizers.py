"""Reads the LR and momentum of param groups as tags, one per distinct curve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from loggers._util.jsonable import clean
from loggers.run.values import to_number


def momentum_of(group: Mapping[str, Any]) -> Any:
    momentum = group.get("momentum")
    if momentum is not None:
        return momentum
    betas = group.get("betas")
    return betas[0] if betas else 0.0


class _Curves:
    """Groups share a curve until their values part; they never merge again, so a tag keeps its meaning."""

    def __init__(self, tag: str, marks: tuple[str, ...]) -> None:
        self._tag = tag
        self._marks = marks
        self._leaders: list[int] = []
        self._tags: dict[int, str] = {}

    def read(self, groups: Sequence[Mapping[str, Any]], values: list[Any], into: dict[str, Any]) -> None:
        if len(values) == 1 and type(values[0]) is float:
            into[self._tag] = values[0]
            return
        if {*map(type, values)} != {float}:
            values = [to_number(float("nan") if value is None else value) for value in values]
        into[self._tag] = _snapshot(values[0])
        if len(values) == 1:
            return
        # Comparing tensors would wait for their device, so each counts as a curve of its own.
        keys = [value if type(value) is float else (index,) for index, value in enumerate(values)]
        if len(keys) != len(self._leaders) or [keys[leader] for leader in self._leaders] != keys:
            self._split(groups, keys)
        if len(self._tags) > 1:
            for leader, tag in self._tags.items():
                into[tag] = _snapshot(values[leader])

    def _split(self, groups: Sequence[Mapping[str, Any]], keys: list[Any]) -> None:
        first: dict[tuple[Any, ...], int] = {}
        leaders = []
        for index, (group, key) in enumerate(zip(groups, keys, strict=True)):
            before = self._leaders[index] if index < len(self._leaders) else 0
            marks = tuple(
                mark if type(mark := group.get(name)) in (bool, float) else None for name in self._marks
            )
            leaders.append(first.setdefault((before, key, *marks), index))
        self._leaders = leaders
        self._tags = {leader: tag for leader, tag in self._tags.items() if leader in leaders}
        for leader in first.values():
            if leader not in self._tags:
                tag = f"{self._tag}/{clean(str(groups[leader].get('name') or f'group_{leader}'))}"
                self._tags[leader] = f"{tag}_{leader}" if tag in self._tags.values() else tag


def _snapshot(value: Any) -> Any:
    return value if type(value) is float else value.clone()


class ScheduleReader:
    """For one optimizer. `name` tells it from others: `learning_rate/<name>`."""

    def __init__(self, name: str | None = None) -> None:
        suffix = "" if name is None else f"/{clean(str(name))}"
        self._lr = _Curves(f"learning_rate{suffix}", marks=("initial_lr", "fix_lr"))
        self._momentum = _Curves(f"momentum{suffix}", marks=("initial_momentum",))

    def read(self, optimizer: Any, into: dict[str, Any]) -> None:
        if groups := optimizer.param_groups:
            self._lr.read(groups, [group.get("lr") for group in groups], into)
            self._momentum.read(groups, [momentum_of(group) for group in groups], into)


class OptimizersReader:
    """For what `runner.optimizer` may be: an optimizer, a dict of them, or None."""

    def __init__(self) -> None:
        self._readers: dict[str | None, ScheduleReader] = {}

    def read(self, optimizers: Any) -> dict[str, Any]:
        schedule: dict[str, Any] = {}
        is_single = optimizers is None or hasattr(optimizers, "param_groups")
        for name, optimizer in [(None, optimizers)] if is_single else optimizers.items():
            if optimizer is not None:
                if name not in self._readers:
                    self._readers[name] = ScheduleReader(name)
                self._readers[name].read(optimizer, schedule)
        return schedule
