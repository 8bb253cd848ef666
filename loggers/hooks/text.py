"""mmcv's `TextLoggerHook`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loggers.backends.base import Backend
from loggers.backends.text import TextBackend
from loggers.delivery.batches import make_context
from loggers.delivery.cursor import Cursor
from loggers.errors import ArgumentError
from loggers.events import Config, Event, Plan, Status, Text
from loggers.hooks.base import LoggerHook
from loggers.hooks.config import runner_config
from loggers.journal.folder import RunFolder
from loggers.journal.reader import read_starts
from loggers.run import Run

LOG_SUFFIXES = (".log.json", ".log", ".py")


def files_ending_in(work_dir: str | None, suffixes: str | Sequence[str]) -> list[Path]:
    endings = (suffixes,) if isinstance(suffixes, str) else tuple(suffixes)
    files = Path(work_dir).iterdir() if work_dir else ()
    return sorted(path for path in files if path.name.endswith(endings) and path.is_file())


def _check_out_dir(out_dir: str | os.PathLike[str]) -> None:
    """Nothing is copied before the run's end, which is late to learn of a mistyped scheme or a missing package."""
    import fsspec

    try:
        for link in os.fspath(out_dir).split("::"):
            fsspec.get_filesystem_class(fsspec.core.split_protocol(link)[0] or "file")
    except (TypeError, ValueError, ImportError) as error:
        raise ArgumentError(f"TextLoggerHook: out_dir must be a folder or an fsspec URL: {error}") from error


class TextLoggerHook(LoggerHook):
    """Console lines through `runner.logger`, and `<work dir>/<timestamp>.log.json`. Always written at once.

    With `out_dir` (a folder or an fsspec URL), the work dir's files that end in `out_suffix` are copied to
    `<out_dir>/<work dir's name>` at the end. `keep_local=False` then removes our `.log.json`, and nothing else.
    """

    def __init__(
        self,
        by_epoch: bool = True,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        interval_exp_name: int = 1000,
        out_dir: str | os.PathLike[str] | None = None,
        out_suffix: str | Sequence[str] = LOG_SUFFIXES,
        keep_local: bool = True,
        file_client_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(interval, ignore_last, reset_flag, by_epoch)
        if out_dir is None and file_client_args is not None:
            raise ArgumentError("TextLoggerHook: file_client_args needs out_dir")
        if out_dir is not None:
            _check_out_dir(out_dir)
        self.interval_exp_name = interval_exp_name
        self.out_dir = out_dir
        self.out_suffix = out_suffix
        self.keep_local = keep_local
        self._backend = TextBackend()
        self._writes_itself = False

    @property
    def json_log_path(self) -> str | None:
        return str(self._backend.path) if self._backend.path else self._backend.file

    def before_run(self, runner: Any) -> None:
        name = (runner.meta or {}).get("exp_name")
        self._backend = TextBackend(
            file=runner.work_dir and os.path.join(runner.work_dir, f"{runner.timestamp}.log.json"),
            banner=f"Exp name: {name}" if name else "",
            banner_interval=self.interval_exp_name,
            interval=self.interval,
            by_epoch=self.by_epoch and runner.by_epoch,
            ignore_last=self.ignore_last,
        )
        self._backend.print_line = runner.logger.info

    def backend_for(self, runner: Any) -> Backend | None:
        TextLoggerHook.before_run(self, runner)  # a subclass may have left it out, and a resume may follow it
        return None if self._is_customised(TextLoggerHook) else self._backend

    def run_opened(self, runner: Any, run: Run) -> None:
        if self._is_customised(TextLoggerHook) and run.path:
            folder = RunFolder(run.path)
            self._backend.open(
                make_context(folder, read_starts(folder)[-1:], Cursor(), runner.logger.warning)
            )
            self._backend.write([Config(values=runner_config(runner)), Plan(total_steps=runner.max_iters)])
            self._writes_itself = True

    def log(self, runner: Any) -> None:
        """Reached only through a subclass; the output may have been changed by it."""
        if not (self._writes_itself and (row := self._row)):
            return
        output = runner.log_buffer.output
        events: list[Event] = [
            replace(row, values={k: float(v) for k, v in output.items() if self.is_scalar(v)})
        ]
        events += [
            Text(name=name, mode=row.mode, step=row.step, epoch=row.epoch, text=text)
            for name, text in output.items()
            if isinstance(text, str)
        ]
        self._backend.write(events)

    def run_closing(self, runner: Any, run: Run, status: Status) -> None:
        if self._writes_itself:
            self._writes_itself = False
            self._backend.close(status)

    def run_closed(self, runner: Any) -> None:
        if self.out_dir is None or not runner.work_dir:
            return
        import fsspec

        filesystem, root = fsspec.url_to_fs(os.fspath(self.out_dir))
        target = f"{root}/{Path(runner.work_dir).name}"
        if os.path.realpath(target) == os.path.realpath(runner.work_dir):
            return
        filesystem.makedirs(target, exist_ok=True)
        files = files_ending_in(runner.work_dir, self.out_suffix)
        for path in files:
            filesystem.put_file(str(path), f"{target}/{path.name}")
        if not self.keep_local and self._backend.path in files:
            self._backend.path.unlink()
