"""W&B through `wandb.log`, with mmcv's steps, into the run that `WandbLoggerHook` has started and will end."""

from __future__ import annotations

from typing import Any

from loggers.backends.base import Context
from loggers.backends.wandb import WandbBackend
from loggers.events import Keyed, Resume, Scalars, Status


class InlineWandbBackend(WandbBackend):
    commit = True
    with_step = True

    def open(self, context: Context) -> None:
        self._wandb, self._run, is_ours = self.sdk_from_hook()
        self._context, self._state, self._upload_failures = context, context.state, 0
        self._rows: dict[int, dict[str, Any]] = {}
        self._remember_run()
        if is_ours:
            self._run.name = self._arguments().get("name")

    def close(self, status: Status) -> None:
        self._send(sorted(self._rows))
        self._run.summary["hookline/status"] = status

    def _log(self, row: dict[str, Any], event: Scalars | Keyed | Resume) -> None:
        """W&B takes one row per step, so a row waits until training has passed its step."""
        self._rows.setdefault(event.step, {}).update(row)
        if isinstance(event, Scalars):
            self._send(sorted(step for step in self._rows if step < event.step - event.between_steps))

    def _send(self, steps: list[int]) -> None:
        for step in steps:
            row = self._rows.pop(step)
            # W&B drops a row behind its own count, which a resume or the user's own calls may have moved on.
            if self.with_step and step >= int(self._run.step):
                self._wandb.log(row, step=step, commit=self.commit)
            else:
                self._wandb.log(row | {"global_step": step}, commit=self.commit)

    def _probe(self) -> None:
        """Inline, the SDK's own queue is the only one, so it has to ride out an outage."""

    def _wait_for(self, artifact: Any) -> None: ...
