"""Notes the LR and momentum of each optimizer step, at the moment of the step."""

from __future__ import annotations

from collections import deque
from typing import Any

from loggers.run.optimizers import ScheduleReader

_MAX_UNLOGGED_STEPS = 10_000
Schedule = dict[str, Any]


class Watcher:
    def __init__(self) -> None:
        self.pending: deque[Schedule] = deque(maxlen=_MAX_UNLOGGED_STEPS)
        """One entry per round of steps since the last training row."""
        self._stepped: set[int] = set()
        self._handles: dict[int, Any] = {}
        self._names: set[str | None] = set()
        self._one_step_each = False

    def watch(self, optimizer: Any, name: str | None) -> None:
        key = id(optimizer)
        if key in self._handles:
            return
        if name in self._names:
            name = f"{name or 'optimizer'}_{len(self._names) + 1}"
        self._names.add(name)
        reader = ScheduleReader(name)

        def note(optimizer: Any, *_: Any) -> None:
            if key in self._stepped or not self.pending:
                self.pending.append({})
                self._stepped.clear()
            self._stepped.add(key)
            reader.read(optimizer, self.pending[-1])

        self._handles[key] = optimizer.register_step_pre_hook(note)

    def take(self, previous: int, step: int) -> list[tuple[int, Schedule]]:
        """(step, schedule) up to `step`. Unlogged steps get theirs only if their numbers are beyond doubt."""
        rounds = list(self.pending)
        self.pending.clear()
        self._one_step_each = len(rounds) == step - previous
        return list(enumerate(rounds, previous + 1)) if self._one_step_each else [(step, rounds[-1])]

    @property
    def steps_ahead(self) -> int:
        """Of the last training row, if optimizer steps and logged steps have kept pace."""
        return len(self.pending) if self._one_step_each else 0

    def take_rest(self, previous: int) -> list[tuple[int, Schedule]]:
        return self.take(previous, previous + self.steps_ahead) if self.steps_ahead else []

    def stop(self) -> None:
        for handle in self._handles.values():
            handle.remove()
