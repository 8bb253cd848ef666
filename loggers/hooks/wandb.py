"""mmcv's `WandbLoggerHook`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from loggers._util import notices
from loggers._util.digest import digest_path, size_of
from loggers._util.secrets import redact_text
from loggers.backends.base import CheckpointPolicy
from loggers.backends.wandb import (
    EXIT_CODE,
    WandbBackend,
    init_or_go_offline,
    log_checkpoint,
    without_references,
)
from loggers.events import Checkpoint, Status
from loggers.hooks.config import runner_config
from loggers.hooks.text import LOG_SUFFIXES, files_ending_in
from loggers.hooks.tracker import TrackerHook
from loggers.run import Run


class WandbLoggerHook(TrackerHook):
    """Metrics, the config, the last checkpoint and, with `log_artifact`, the work dir's log files.

    `log_artifact=False` turns checkpoints off too, unless `checkpoints` is given. `commit` and `with_step` apply
    to inline delivery, which a W&B run that is already open selects.
    """

    commits_steps = True

    def __init__(
        self,
        init_kwargs: Mapping[str, Any] | None = None,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        commit: bool = True,
        by_epoch: bool = True,
        with_step: bool = True,
        log_artifact: bool = True,
        out_suffix: str | Sequence[str] = LOG_SUFFIXES,
        define_metric_cfg: Mapping[str, str] | None = None,
        *,
        checkpoints: CheckpointPolicy | Literal["default"] = "default",
        **delivery: Any,
    ) -> None:
        if checkpoints == "default":
            checkpoints = "last" if log_artifact else None
        super().__init__(interval, ignore_last, reset_flag, by_epoch, checkpoints=checkpoints, **delivery)
        self.init_kwargs = init_kwargs
        self.commit = commit
        self.with_step = with_step
        self.log_artifact = log_artifact
        self.out_suffix = out_suffix
        self.define_metric_cfg = define_metric_cfg
        self.check_arguments()

    @functools.cached_property
    def wandb(self) -> Any:
        return importlib.import_module("wandb")

    @property
    def is_inline(self) -> bool:
        return super().is_inline or getattr(sys.modules.get("wandb"), "run", None) is not None

    def make_backend(self, **common: Any) -> WandbBackend:
        arguments, summaries = dict(self.init_kwargs or {}), dict(self.define_metric_cfg or {})
        return WandbBackend(init_kwargs=arguments, define_metric_cfg=summaries, **common)

    def add_artifacts(self, runner: Any, run: Run, status: Status) -> None:
        if logs := self._logs(runner):
            with self.artifact(run, "logs", kind="logs") as folder:
                folder.mkdir()
                for name, text in logs.items():
                    (folder / name).write_text(text, encoding="utf-8")

    def open_inline(self, runner: Any, memory: dict[str, Any]) -> None:
        users_run = self.wandb.run
        arguments = dict(self.init_kwargs or {})
        if "id" in memory and users_run is None:
            arguments |= {"id": memory["id"], "resume": "allow"}
        # With a run open, `init` returns that run.
        self._run = init_or_go_offline(self.wandb, arguments, lambda text: notices.warn(f"wandb: {text}"))
        self._owns_run = self._run is not users_run
        memory["id"] = str(self._run.id)
        self._run.config.update(without_references(runner_config(runner)), allow_val_change=True)
        for tag, summary in (self.define_metric_cfg or {}).items():
            self._run.define_metric(tag, summary=summary)

    def write_inline(self, tags: dict[str, Any], step: int) -> None:
        # W&B drops a row behind its own count, which a resume or the user's own calls may have moved on.
        if self.with_step and step >= int(self._run.step):
            self.wandb.log(tags, step=step, commit=self.commit)
        else:
            self.wandb.log(tags | {"global_step": step}, commit=self.commit)

    def upload_inline(self, path: str, step: int, tags: list[str]) -> None:
        file = Path(path)
        checkpoint = Checkpoint(
            name=file.name,
            step=step,
            file=path,
            path=path,
            size=size_of(file),
            tags=tags,
            sha256=digest_path(file),
        )
        log_checkpoint(self.wandb, self._run, checkpoint)

    def close_inline(self, runner: Any, status: Status) -> None:
        self._try(lambda: self._upload_logs_inline(runner))
        if self._owns_run and status == "finished":
            self.wandb.join()
        elif self._owns_run:
            self.wandb.finish(exit_code=EXIT_CODE[status])

    def _upload_logs_inline(self, runner: Any) -> None:
        if logs := self._logs(runner):
            artifact = self.wandb.Artifact(f"logs-{self._run.id}", type="logs")
            for name, text in logs.items():
                with artifact.new_file(f"logs/{name}", encoding="utf-8") as file:
                    file.write(text)
            self._run.log_artifact(artifact)

    def _logs(self, runner: Any) -> dict[str, str]:
        files = files_ending_in(runner.work_dir, self.out_suffix) if self.log_artifact else []
        return {path.name: redact_text(path.read_text("utf-8", errors="replace")) for path in files}
