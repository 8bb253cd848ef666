"""Follows a script's own step numbers, and counts its optimizers' steps in between."""

from __future__ import annotations

from collections import Counter
from typing import Any


class ScriptSteps:
    """An update is a round in which no optimizer steps twice, unless the script is seen to count the slowest one."""

    def __init__(self, step: int = 0, updates: int = 0) -> None:
        self.logged = step
        """The step of the newest row."""
        self.is_ahead = False
        """That row came before its step's update."""
        self.updates = self._updates_then = updates
        """Since the run began."""
        self._counts: Counter[int] = Counter()
        self._counts_then: Counter[int] = Counter()
        self._round: set[int] = set()
        self._parameters: set[int] = set()
        self._pacer: int | None = None

    def count(self, optimizer: Any) -> None:
        key = id(optimizer)
        if key in self._round or (key not in self._counts and self._takes_over(optimizer)):
            self._round = set()
        self.updates += not self._round if self._pacer is None else key == self._pacer
        self._round.add(key)
        self._counts[key] += 1

    def _takes_over(self, optimizer: Any) -> bool:
        """Whether it starts a new phase on the same weights. A GAN's second optimizer does not."""
        own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        takes_over = not own.isdisjoint(self._parameters) and max(self._counts.values()) > 1
        self._parameters |= own
        self._pacer = None if takes_over else self._pacer
        return takes_over

    @property
    def current(self) -> int:
        return self.logged + max(0, self.updates - self._updates_then)

    def place(self, step: Any) -> int:
        """Counting from 0 lags by one. What lags by more, such as an epoch, cannot order the LRs and checkpoints."""
        if step is None:
            return self.current
        try:
            self._find_pacer(step)
            return self.current if step < self.updates - 1 else step
        except TypeError:
            return step or 0  # the run says what is wrong with it, and keeps the row

    def _find_pacer(self, step: int) -> None:
        """A GAN's script may count the generator's steps, while its critic makes several for each."""
        if self._pacer is None and len(made := self._counts - self._counts_then) > 1:
            key, count = made.most_common()[-1]
            if count < self.updates - self._updates_then and step - self.logged in (count, count - 1):
                self._pacer, self.updates = key, self._updates_then + count

    def move_to(self, step: int) -> None:
        self.is_ahead = step == self.updates + 1
        self.logged, self._updates_then = step, self.updates + self.is_ahead
        self._counts_then = self._counts.copy()
