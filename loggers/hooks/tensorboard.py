"""mmcv's `TensorboardLoggerHook`."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from loggers.backends.tensorboard import TensorboardBackend, claim_directory
from loggers.backends.tensorboard_inline import InlineTensorboardBackend
from loggers.events import Status
from loggers.hooks.base import original
from loggers.hooks.runner_view import RunnerView
from loggers.hooks.tracker import TrackerHook
from loggers.journal.writer import new_run_id


@original
class TensorboardLoggerHook(TrackerHook):
    """Writes to `log_dir`, by default `<work dir>/tf_logs`. Under inline delivery, `writer` is torch's."""

    takes_text = True
    writer: Any
    _inline_backend = InlineTensorboardBackend

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        by_epoch: bool = True,
        **delivery: Any,
    ) -> None:
        super().__init__(interval, ignore_last, reset_flag, by_epoch, **delivery)
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self.check_arguments()

    def __getattr__(self, name: str) -> Any:
        hint = ": it exists once a run has begun with delivery='inline'" if name == "writer" else ""
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{hint}")

    def make_backend(self, **common: Any) -> TensorboardBackend:
        return TensorboardBackend(log_dir=self.log_dir, **common)

    def open_inline(self, runner: RunnerView, memory: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        root = Path(self.log_dir or os.path.join(runner.work_dir or ".", "tf_logs"))
        directory = claim_directory(root, memory.setdefault("owner", new_run_id()))
        if any(directory.glob(f"*tfevents.{int(time.time())}.*")):
            time.sleep(1 - time.time() % 1)  # files are read in order of name, which holds only the second
        # TensorBoard's Python server ignores the first purge that it meets, so a new run begins with one.
        self.writer = SummaryWriter(str(directory), purge_step=None if runner.iter else 0)

    def _sdk(self) -> Any:
        return self.writer

    def close_inline(self, runner: RunnerView, status: Status) -> None:
        self.writer.close()
