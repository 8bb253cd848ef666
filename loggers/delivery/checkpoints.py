"""Which checkpoints go up to a destination, and when. The router and the cleaner of staged files both ask here."""

from __future__ import annotations

from collections.abc import Callable

from loggers.backends.base import CheckpointPolicy, Every, rules_of
from loggers.delivery.cursor import Cursor
from loggers.events import Checkpoint


class CheckpointChoice:
    def __init__(self, policy: CheckpointPolicy) -> None:
        self._rules = rules_of(policy)
        self.final_tags = [tag for tag in ("best", "last") if tag in self._rules]
        """The newest checkpoint with each of these tags goes up when the run ends."""

    def goes_at_once(self, checkpoint: Checkpoint) -> bool:
        return "all" in self._rules or any(
            isinstance(rule, Every) and "last" in checkpoint.tags and rule.includes(rule.count(checkpoint))
            for rule in self._rules
        )

    def offer(self, checkpoint: Checkpoint, cursor: Cursor) -> bool:
        """Whether it goes up now. If not, it waits in `cursor` until a newer one takes its tags."""
        if not self.goes_at_once(checkpoint):
            cursor.waiting |= dict.fromkeys(checkpoint.tags if self._rules else (), checkpoint)
            return False
        for tag in checkpoint.tags:
            cursor.waiting.pop(tag, None)
        cursor.has_sent_best |= "best" in checkpoint.tags
        # Two hooks can write one file at one step. An interval asks for that step once.
        is_repeat = "all" not in self._rules and cursor.picked == (checkpoint.path, checkpoint.step)
        cursor.picked = (checkpoint.path, checkpoint.step)
        return not is_repeat

    def at_the_end(self, cursor: Cursor, notify: Callable[[str], None]) -> list[Checkpoint]:
        """Oldest first, so that `last` ends up on the newest."""
        waiting, cursor.waiting = cursor.waiting, {}
        if "best" in self.final_tags and waiting and "best" not in waiting and not cursor.has_sent_best:
            notify("checkpoints='best', but no checkpoint was marked as the best")
        wanted = {waiting[tag].file: waiting[tag] for tag in self.final_tags if tag in waiting}
        return sorted(wanted.values(), key=lambda checkpoint: checkpoint.seq)
