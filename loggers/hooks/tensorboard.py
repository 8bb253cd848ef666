"""mmcv's `TensorboardLoggerHook`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loggers.backends.tensorboard import (
    LAYOUT,
    TensorboardBackend,
    as_plain_text,
    claim_directory,
    hparams_of,
)
from loggers.events import Scalars, Status
from loggers.hooks.config import runner_config
from loggers.hooks.tracker import TrackerHook
from loggers.journal.writer import new_run_id


class TensorboardLoggerHook(TrackerHook):
    """Writes to `log_dir`, by default `<work dir>/tf_logs`. Under inline delivery, `writer` is torch's."""

    takes_text = True
    writer: Any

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

    def open_inline(self, runner: Any, memory: dict[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        root = Path(self.log_dir or os.path.join(runner.work_dir or ".", "tf_logs"))
        directory = claim_directory(root, memory.setdefault("owner", new_run_id()))
        self.writer = SummaryWriter(str(directory), purge_step=runner.iter and runner.iter + 1)
        # The purge also takes a validation that preceded the checkpoint, since that is shown one step later.
        self._memory = memory
        self._pending = {step: tags for step, tags in memory.get("waiting", ()) if step > runner.iter}
        self.writer.add_custom_scalars(LAYOUT)
        if config := runner_config(runner):
            self.writer.add_hparams(hparams_of(config), {}, run_name=".")

    def report(self, runner: Any, row: Scalars, texts: Mapping[str, str]) -> None:
        super().report(runner, row, texts)
        if self._is_open:
            self._memory["waiting"] = [
                (int(step), {tag: value for tag, value in tags.items() if type(value) in (float, str)})
                for step, tags in self._pending.items()
            ]

    def write_inline(self, tags: dict[str, Any], step: int) -> None:
        for tag, value in tags.items():
            if isinstance(value, str):
                self.writer.add_text(tag, as_plain_text(value), step)
            else:
                self.writer.add_scalar(tag, value, step)

    def close_inline(self, runner: Any, status: Status) -> None:
        self.writer.close()
