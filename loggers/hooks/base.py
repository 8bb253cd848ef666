"""mmcv's `LoggerHook`."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Collection, Mapping
from typing import Any

from loggers._util import notices
from loggers.backends.base import Backend
from loggers.errors import ArgumentError
from loggers.events import Scalars, Status
from loggers.hooks.hook import Hook
from loggers.run import Run
from loggers.run.optimizers import OptimizersReader

TIMING = ("time", "data_time")


class LoggerHook(Hook):
    """Subclass it and write `log(runner)`, which runs on the training thread once per row.

    During that call `runner.log_buffer.output` holds the row: means over this hook's own interval, or the
    result of a validation. `reset_flag` is accepted and ignored, as hooks share no state.
    """

    _row: Scalars | None = None
    _once: notices.Once | None = None

    def __init__(
        self, interval: int = 10, ignore_last: bool = True, reset_flag: bool = False, by_epoch: bool = True
    ) -> None:
        if isinstance(interval, bool) or not isinstance(interval, int) or interval < 1:
            raise ArgumentError(
                f"{type(self).__name__}: interval must be a positive integer, not {interval!r}"
            )
        self.interval = interval
        self.ignore_last = ignore_last
        self.reset_flag = reset_flag
        self.by_epoch = by_epoch

    def log(self, runner: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must implement log(runner)")

    def before_stop(self, runner: Any, status: Status) -> None:
        runner.recorder.flush()  # the last moment at which the ranks can average their open steps

    @staticmethod
    def is_scalar(val: Any, include_np: bool = True, include_torch: bool = True) -> bool:
        if isinstance(val, numbers.Number):
            return True
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if include_np and numpy and isinstance(val, numpy.ndarray):
            return bool(val.ndim == 0)
        return bool(include_torch and torch and isinstance(val, torch.Tensor) and val.numel() == 1)

    def get_mode(self, runner: Any) -> str:
        return self._row.mode if self._row else str(runner.mode or "train")

    def get_epoch(self, runner: Any) -> int:
        if self._row and self._row.epoch is not None:
            return self._row.epoch
        return int(runner.epoch + (runner.mode != "val"))

    def get_iter(self, runner: Any, inner_iter: bool = False) -> int:
        row = self._row
        if self.by_epoch and inner_iter:
            return row.epoch_step if row and row.epoch_step else int(runner.inner_iter + 1)
        return row.step + row.between_steps if row else int(runner.iter + 1)

    def get_lr_tags(self, runner: Any) -> dict[str, float]:
        return self._schedule(runner, "learning_rate")

    def get_momentum_tags(self, runner: Any) -> dict[str, float]:
        return self._schedule(runner, "momentum")

    def get_loggable_tags(
        self,
        runner: Any,
        allow_scalar: bool = True,
        allow_text: bool = False,
        add_mode: bool = True,
        tags_to_skip: Collection[str] = TIMING,
    ) -> dict[str, Any]:
        prefix = f"{self.get_mode(runner)}/" if add_mode else ""
        tags = {
            prefix + name: value
            for name, value in runner.log_buffer.output.items()
            if name not in tags_to_skip and (allow_text if isinstance(value, str) else allow_scalar)
        }
        return tags | self.get_lr_tags(runner) | self.get_momentum_tags(runner)

    def _schedule(self, runner: Any, prefix: str) -> dict[str, float]:
        schedule = self._row.schedule if self._row else OptimizersReader().read(runner.optimizer)
        return {tag: float(value) for tag, value in schedule.items() if tag.startswith(prefix)}

    # The rest is called by the runner's recorder.

    def backend_for(self, runner: Any) -> Backend | None:
        """The backend that does this hook's work, or None to have `log` called."""
        return None

    def run_opened(self, runner: Any, run: Run) -> None:
        """On rank 0, before the first iteration."""

    def checkpoint_recorded(self, runner: Any, path: str, step: int, tags: list[str]) -> None:
        """On rank 0, possibly from the thread that saved the file."""

    def run_closing(self, runner: Any, run: Run, status: Status) -> None:
        """On rank 0, on every exit, while `run` still takes events."""

    def run_closed(self, runner: Any) -> None:
        """On rank 0, after delivery."""

    def report(self, runner: Any, row: Scalars, texts: Mapping[str, str]) -> None:
        """Call `log` with `row` in the log buffer."""
        buffer = runner.log_buffer
        self._row, buffer.ready = row, True
        buffer.output.update(row.values, **texts)
        try:
            self.log(runner)
        except Exception as error:
            self.warn_of(error)
        finally:
            self._row = None
            buffer.clear_output()

    def warn_of(self, error: Exception, what: str = "failed") -> None:
        self._once = self._once or notices.Once()
        message = f"{type(self).__name__} {what} ({notices.describe(error)}). The run is not affected."
        self._once.warn(what + type(error).__name__, message)

    def _is_customised(self, original: type[LoggerHook]) -> bool:
        """Whether a subclass or a patch has changed how a row of `original` is made."""
        return any(
            name in vars(self) or getattr(type(self), name) is not getattr(original, name)
            for name in dir(original)
            if name == "log" or (name.startswith("get_") and not hasattr(Hook, name))
        )

    def _cadence(self) -> dict[str, Any]:
        return {"interval": self.interval, "by_epoch": self.by_epoch, "ignore_last": self.ignore_last}
