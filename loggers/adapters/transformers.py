"""Hugging Face: `Trainer(callbacks=[HooklineCallback(...)])`."""

from __future__ import annotations

import math
import signal
import sys
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Self

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from loggers.adapters.lazy_run import LazyRun, tagged
from loggers.backends.base import Backend
from loggers.errors import HooklineError
from loggers.events import Status
from loggers.run import Run, StrPath, exits

__all__ = ["HooklineCallback"]

_STATE_KEY = "hookline"


class HooklineCallback(TrainerCallback):
    """Records metrics, arguments, LR, momentum, checkpoints and the status. Steps are `global_step`.

    `work_dir` defaults to `output_dir`. Other arguments are those of `Run`.

    The trainer tells no callback of an exception, so a run that fails is closed when the process ends. If the
    process lives on, train inside `with callback:`, which closes the run at the end of the block.
    """

    def __init__(
        self, work_dir: StrPath | None = None, backends: Iterable[str | Backend] = (), **options: Any
    ) -> None:
        self._lazy_run = LazyRun(work_dir, backends, options)
        self._is_training = False
        self._is_in_block = False
        self._is_watching = False
        self._was_terminated = False
        self._saved_at = 0.0

    @property
    def run(self) -> Run:
        """For images, text and files. Afterwards, its `path` leads to the record."""
        return self._lazy_run.run

    def __enter__(self) -> Self:
        self._is_in_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._is_in_block = False
        self._close(exits.status_of(error), error)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close()
        self._was_terminated = False
        if getattr(args, "enable_jit_checkpoint", False):
            self._notice_sigterm()
        exits.guard(self._close)  # ahead of the run's own, which would take a caught exception for success
        # The trainer saves this table in each checkpoint, and loads it on resume.
        table: Any = state.stateful_callbacks
        saved, config = table.get(_STATE_KEY, {}), _config(args, kwargs.get("model"))
        self._lazy_run.open_for_training(_output_dir(args), saved, state.global_step, config)
        self._is_training, self._saved_at = True, time.time()
        table[_STATE_KEY] = self.run.state_dict()
        optimizer = kwargs.get("optimizer")
        while (wrapped := getattr(optimizer, "optimizer", None)) is not None:
            optimizer = wrapped
        self._is_watching = hasattr(optimizer, "register_step_pre_hook")
        if self._is_watching:
            self.run.watch(optimizer)
        self.run.log_plan(state.max_steps, warmup_steps=args.get_warmup_steps(state.max_steps) or None)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not control.should_log:  # otherwise the step's LR goes with its loss
            self.run.log({}, state.global_step, epoch=_epoch(state))

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._log(args, state, kwargs["logs"], kwargs.get("model"))

    def on_predict(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        metrics: Any,
        **kwargs: Any,
    ) -> None:
        self._log(args, state, metrics, kwargs.get("model"))

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        folder = _checkpoint_folder(args, state, state.global_step)
        is_best = Path(state.best_model_checkpoint or "").name == folder.name
        self.run.log_checkpoint(folder, state.global_step, epoch=_epoch(state), best=is_best)
        self._saved_at = time.time()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._is_training = False
        if self._was_terminated and state.global_step < state.max_steps:
            self._log_unannounced_checkpoint(args, state)
            self._close("interrupted")
        elif not self._is_in_block:
            self._close()

    def _notice_sigterm(self) -> None:
        """With `enable_jit_checkpoint` the trainer answers SIGTERM itself, and then ends as if it were done."""
        if callable(trainers := signal.getsignal(signal.SIGTERM)):

            def notice(number: int, frame: FrameType | None) -> None:
                self._was_terminated = True
                trainers(number, frame)

            signal.signal(signal.SIGTERM, notice)  # the trainer puts the original back at its end

    def _log_unannounced_checkpoint(self, args: TrainingArguments, state: TrainerState) -> None:
        """That answer saves without calling `on_save`, at most one step before it stops."""
        for step in (state.global_step - 1, state.global_step):
            folder = _checkpoint_folder(args, state, step)
            if (file := folder / "trainer_state.json").exists() and file.stat().st_mtime > self._saved_at:
                self.run.log_checkpoint(folder, step)

    def _log(self, args: TrainingArguments, state: TrainerState, logs: Mapping[str, Any], model: Any) -> None:
        # `train_loss` is the mean of the whole run, and comes at the step of the last `loss`.
        values = {"mean_loss" if k == "train_loss" else k: v for k, v in logs.items() if k != "epoch"}
        if self._is_watching:
            values.pop("learning_rate", None)
        if not self._lazy_run.is_open:
            self._lazy_run.open_for_evaluation(_output_dir(args), _config(args, model))
        self.run.log(tagged(values, "train"), state.global_step, epoch=_epoch(state))
        if not (self._is_training or self._is_in_block):
            self._close()

    def _close(self, status: Status = "finished", error: BaseException | None = None) -> None:
        if self._is_training and status == "finished":
            # An exception was caught. At a prompt or in a notebook, it is still there to be seen.
            error = getattr(sys, "last_value", None) or HooklineError("training stopped before its end")
            status = exits.status_of(error)
        self._is_training = False
        exits.release(self._close)
        self._lazy_run.close(status, error)


def _output_dir(args: TrainingArguments) -> str:
    return args.output_dir or "."


def _checkpoint_folder(args: TrainingArguments, state: TrainerState, step: int) -> Path:
    return Path(_output_dir(args), state.trial_name or "", f"{PREFIX_CHECKPOINT_DIR}-{step}")


def _epoch(state: TrainerState) -> int | None:
    return math.ceil(state.epoch) if state.epoch else None


def _config(args: TrainingArguments, model: Any) -> dict[str, Any]:
    config: dict[str, Any] = args.to_dict()
    if hasattr(getattr(model, "config", None), "to_dict"):
        config["model"] = model.config.to_dict()
    return config
