"""Profiling the start of a run with torch.profiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import profiler

from loggers.events import Status
from runner.arguments import check, mapping, one_of, whole_number
from runner.checkpoint.files import PathLike
from runner.hooks.periodic import PeriodicHook
from runner.registry import HOOKS, construct

_ACTIVITIES = {"cpu": profiler.ProfilerActivity.CPU, "cuda": profiler.ProfilerActivity.CUDA}


@HOOKS.register_module()
class ProfilerHook(PeriodicHook):
    """Profiles rank 0 for the first `profile_iters` epochs or iterations of this attempt.

    `on_trace_ready` is a function, `dict(type="log_trace", ...)` with the arguments of the profiler's table,
    or `dict(type="tb_trace", ...)` with those of `tensorboard_trace_handler`.
    """

    def __init__(
        self,
        by_epoch: bool | None = None,
        profile_iters: int = 1,
        activities: Sequence[str] = ("cpu", "cuda"),
        schedule: Mapping[str, Any] | None = None,
        on_trace_ready: Callable[..., Any] | Mapping[str, Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        json_trace_path: PathLike | None = None,
    ) -> None:
        super().__init__(by_epoch)
        self.profile_iters = whole_number("profile_iters", profile_iters)
        self.activities = [one_of("activity", name, _ACTIVITIES) for name in activities]
        self.schedule = (
            None if schedule is None else construct(profiler.schedule, mapping("schedule", schedule))
        )
        self.on_trace_ready = on_trace_ready
        self._handler_kind = None
        if on_trace_ready is not None and not callable(on_trace_ready):
            kind = mapping("on_trace_ready", on_trace_ready).get("type")
            self._handler_kind = one_of("on_trace_ready type", kind, ("log_trace", "tb_trace"))
        check(
            self._handler_kind != "tb_trace" or json_trace_path is None,
            "torch exports a trace only once. Use either tb_trace or json_trace_path.",
        )
        self.json_trace_path = json_trace_path
        self._options: dict[str, Any] = {
            "record_shapes": record_shapes,
            "profile_memory": profile_memory,
            "with_stack": with_stack,
            "with_flops": with_flops,
        }
        self.profiler: profiler.profile | None = None
        self._left = 0

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        if runner.rank != 0:
            return
        activities = [
            _ACTIVITIES[name] for name in self.activities if name == "cpu" or torch.cuda.is_available()
        ]
        check(activities, "ProfilerHook has nothing to record without a GPU. Add 'cpu' to its activities.")
        self.profiler = profiler.profile(
            activities=activities,
            schedule=self.schedule,
            on_trace_ready=lambda finished: self._deliver(runner, finished),
            **self._options,
        )
        self.profiler.start()
        self._left = self.profile_iters

    def _deliver(self, runner: Any, finished: profiler.profile) -> None:
        if self.json_trace_path is not None:
            Path(self.json_trace_path).parent.mkdir(parents=True, exist_ok=True)
            finished.export_chrome_trace(str(self.json_trace_path))
        handler = self.on_trace_ready
        if callable(handler):
            handler(finished)
            return
        options = {key: value for key, value in (handler or {}).items() if key != "type"}
        if self._handler_kind == "tb_trace":
            options.setdefault("dir_name", str(Path(runner.work_dir or ".", "tf_logs")))
            profiler.tensorboard_trace_handler(**options)(finished)
        elif self._handler_kind == "log_trace" or self.json_trace_path is None:
            options = options or {"sort_by": "self_cpu_time_total", "row_limit": 20}
            runner.logger.info("Profile:\n%s", finished.key_averages().table(**options))

    def after_train_iter(self, runner: Any) -> None:
        if self._left and self.profiler is not None:
            self.profiler.step()
        super().after_train_iter(runner)

    def tick(self, runner: Any, count: int) -> None:
        if self._left == 1:
            self._stop()
        elif self._left:
            self._left -= 1

    def teardown(self, runner: Any, status: Status) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._left and self.profiler is not None:
            self._left = 0
            self.profiler.stop()
