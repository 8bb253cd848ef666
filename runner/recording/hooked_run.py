"""Connects a runner's logger hooks to one `Run`, and calls `log` on those that have no backend."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from loggers._util import notices
from loggers._util.ranks import global_rank
from loggers.delivery.backlog import backlog
from loggers.delivery.windows import Windows, is_due
from loggers.errors import ArgumentError
from loggers.events import Plan, Scalars, Status, Text
from loggers.hooks.base import TIMING, LoggerHook
from loggers.hooks.config import runner_config
from loggers.journal.folder import find_runs
from loggers.run import Run
from loggers.run.arguments import name_backends


class _Listener:
    """A hook whose `log` is called, with its window and, by mode, the texts that await its next row."""

    def __init__(self, hook: LoggerHook, total_steps: int | None) -> None:
        self.hook = hook
        self.windows = Windows(total_steps=total_steps)
        self.texts: dict[str, dict[str, str]] = {}

    def report(self, runner: Any, rows: list[Scalars]) -> None:
        for row in rows:
            self.hook.report(runner, row, self.texts.pop(row.mode, {}))


class HookedRun:
    def __init__(
        self, runner: Any, hooks: list[LoggerHook], plan: Plan, resume: Mapping[str, Any] | None
    ) -> None:
        self._runner = runner
        self._hooks = hooks
        self._total = plan.total_steps
        self._is_rank_zero = global_rank() == 0
        backends, self._listeners = [], []
        for hook in hooks:
            if (backend := hook.backend_for(runner)) is not None:
                backends.append(backend)
            elif type(hook).log is LoggerHook.log and "log" not in vars(hook):
                raise ArgumentError(f"{type(hook).__name__} must implement log(runner)")
            else:
                self._listeners.append(_Listener(hook, plan.total_steps))
        self.has_listeners = bool(self._listeners)
        for name, backend in zip(name_backends(backends), backends, strict=True):
            backend.name = name
        self._scratch = (
            None if runner.work_dir or not self._is_rank_zero else tempfile.mkdtemp("", "hookline-")
        )
        self.run = Run(
            runner.work_dir or self._scratch or ".",
            backends,
            config=runner_config(runner),
            resume=resume,
            timeout=max(
                (t for hook in hooks if (t := getattr(hook, "timeout", None)) is not None), default=None
            ),
            system_metrics=any(getattr(hook, "system_metrics", False) for hook in hooks),
            delivery="process",
        )
        self.run.record(plan)
        self._tell(lambda hook: hook.run_opened(runner, self.run))

    def is_awaited(self, row: Scalars, *, by_anyone: bool) -> bool:
        """Whether this training row ends a window of a hook that needs it now."""
        hooks = self._hooks if by_anyone else [listener.hook for listener in self._listeners]
        return any(is_due(row, hook, self._total) for hook in hooks)

    def record_text(self, text: Text) -> None:
        self.run.record(text)
        for listener in self._listeners:
            listener.texts.setdefault(text.mode, {})[text.name] = text.text

    def show(self, rows: list[Scalars], *, more_may_come: bool) -> None:
        """With `more_may_come`, the newest row is kept for the rest of its step's values."""
        for listener in self._listeners:
            hook, windows = listener.hook, listener.windows
            for row in rows:
                is_timing = row.mode == "train" and not (row.schedule or row.values.keys() - TIMING)
                if not is_timing or (windows.newest and windows.newest.mode == "train"):
                    listener.report(self._runner, windows.add(row, hook))
                    windows.late.discard("time")  # no row is worth a call of its own for that
            if not more_may_come:
                listener.report(self._runner, windows.seal(hook))

    def record_checkpoint(self, path: str, step: int, epoch: int | None, last: bool, best: bool) -> None:
        self.run.log_checkpoint(path, step, epoch=epoch, last=last, best=best, link=True)
        tags = [tag for tag, given in (("last", last), ("best", best)) if given]
        self._tell(lambda hook: hook.checkpoint_recorded(self._runner, path, step, tags))

    def close(self, status: Status, error: BaseException | None) -> None:
        try:
            for listener in self._listeners:
                listener.report(self._runner, listener.windows.finish(listener.hook))
            self._tell(lambda hook: hook.run_closing(self._runner, self.run, status))
        finally:
            self.run.close(status, error)
        self._tell(lambda hook: hook.run_closed(self._runner))
        if self._scratch:
            if any(count for folder in find_runs(self._scratch) for count in backlog(folder).values()):
                notices.warn(f"the runner has no work_dir, so the run was kept in {self._scratch}")
            else:
                shutil.rmtree(self._scratch)

    def _tell(self, call: Callable[[LoggerHook], None]) -> None:
        for hook in self._hooks if self._is_rank_zero else ():
            try:
                call(hook)
            except Exception as error:
                hook.warn_of(error)
