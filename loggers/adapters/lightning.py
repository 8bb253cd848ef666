"""Lightning: `Trainer(callbacks=[HooklineCallback(...)])`."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from loggers._util import notices
from loggers.adapters.lazy_run import LazyRun, tagged
from loggers.backends.base import Backend
from loggers.run import Run, StrPath, exits

__all__ = ["HooklineCallback"]


class HooklineCallback(Callback):
    """Records `self.log`, hyperparameters, LR, momentum, checkpoints and the status. Steps are `global_step`.

    `work_dir` defaults to the trainer's `default_root_dir`. Other arguments are those of `Run`.
    """

    def __init__(
        self, work_dir: StrPath | None = None, backends: Iterable[str | Backend] = (), **options: Any
    ) -> None:
        self._lazy_run = LazyRun(work_dir, backends, options)
        self._once = notices.Once()
        self._reset()

    def _reset(self) -> None:
        self._saved: Mapping[str, Any] = {}
        self._loaded_step: int | None = None
        self._step = 0
        self._has_stepped = False
        self._is_in_evaluation_batches = False
        self._step_values: dict[str, Any] = {}
        self._error: BaseException | None = None

    @property
    def run(self) -> Run:
        """For images, text and files. Afterwards, its `path` leads to the record."""
        return self._lazy_run.run

    def state_dict(self) -> dict[str, Any]:
        return self._lazy_run.state_dict()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._saved = checkpoint["callbacks"].get(self.state_key, {})
        self._loaded_step = checkpoint.get("global_step")

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)
        self._step = trainer.global_step
        for number, optimizer in enumerate(trainer.optimizers, 1):
            if any(
                "lr" in group for group in optimizer.param_groups
            ):  # Lightning's stand-in for None has not
                self.run.watch(optimizer, f"optimizer_{number}" if len(trainer.optimizers) > 1 else None)
        if pl_module.automatic_optimization and 0 < (total := trainer.estimated_stepping_batches) < math.inf:
            self.run.log_plan(int(total))

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._log_step(trainer)  # what the module logged in its own `on_train_batch_end`, which follows ours
        self._has_stepped = False

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        self._log_step(trainer, even_if_empty=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log_step(trainer)
        self._has_stepped = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open(trainer)

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_in_evaluation_batches = True

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_in_evaluation_batches = False

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_epoch_end = on_validation_epoch_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._error = exception  # closing comes later, after other callbacks have saved their checkpoints

    def _open(self, trainer: Trainer) -> None:
        if self._lazy_run.is_open:
            return
        config = _hyperparameters(trainer)
        if trainer.state.fn == "fit":
            self._lazy_run.open_for_training(
                trainer.default_root_dir, self._saved, trainer.global_step, config
            )
        else:
            self._lazy_run.open_for_evaluation(trainer.default_root_dir, config)
        trainer.loggers = [*trainer.loggers, _Listener(self, trainer)]

    def _log_step(self, trainer: Trainer, *, even_if_empty: bool = False) -> None:
        """Loggers get one step in `log_every_n_steps`, and wait for the device. Reading the results does neither."""
        if not (self._has_stepped and trainer.is_global_zero) or trainer._results is None:
            return
        values, known = trainer._results.metrics(on_step=True)["log"], self._step_values
        # Lightning repeats a value until it is logged again. We keep the old tensor, so a new one lies elsewhere.
        fresh = {k: v for k, v in values.items() if k not in known or v.data_ptr() != known[k].data_ptr()}
        known.update(fresh)
        if fresh or even_if_empty:
            self.run.log(tagged(fresh, "train"), self._step, epoch=trainer.current_epoch + 1)

    def _log_others(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        if trainer.sanity_checking or self._is_in_evaluation_batches:
            return
        mode = "test" if trainer.testing else "val" if trainer.validating else "train"
        values = {k: v for k, v in metrics.items() if k != "epoch"}
        if mode == "train":
            self._log_step(trainer)
            values = {k: v for k, v in values.items() if k not in self._step_values}
        if not values:
            return
        if trainer.state.fn == "fit":
            self.run.log(
                tagged(values, mode), trainer.global_step, mode=mode, epoch=trainer.current_epoch + 1
            )
        else:
            step = trainer.global_step if self._loaded_step is None else self._loaded_step
            self.run.log(tagged(values, mode), step, mode=mode)

    def _log_checkpoint(self, trainer: Trainer, saver: ModelCheckpoint) -> None:
        if isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            self._once.warn("async", "checkpoints saved by AsyncCheckpointIO are not recorded")
            return
        path = saver._last_checkpoint_saved
        judges = [each for each in trainer.checkpoint_callbacks if getattr(each, "monitor", None)]
        is_best = bool(judges) and judges[0] == saver and path == saver.best_model_path
        is_last = saver.save_last is not True or path == saver.last_model_path
        if is_best or is_last:  # otherwise last.ckpt follows, with the same weights
            epoch = trainer.current_epoch + 1
            self.run.log_checkpoint(path, trainer.global_step, epoch=epoch, best=is_best, last=is_last)

    def _close(self) -> None:
        error = self._error
        self._lazy_run.close(
            "interrupted" if isinstance(error, SIGTERMException) else exits.status_of(error), error
        )
        self._reset()


class _Listener(Logger):
    """Among the trainer's loggers while the run is open, for what Lightning tells loggers and not callbacks."""

    def __init__(self, callback: HooklineCallback, trainer: Trainer) -> None:
        self._callback = callback
        self._trainer = trainer
        self._version = trainer.logger.version if trainer.logger else None  # the progress bar shows it

    @property
    def name(self) -> str:
        return "hookline"

    @property
    def version(self) -> int | str | None:
        return self._version

    @property
    def save_dir(self) -> str:
        return self._trainer.default_root_dir

    @property
    def experiment(self) -> Any:
        """With `logger=False` we are `self.logger`, and code that checks for one goes on to use this."""
        self._callback._once.warn(
            "experiment",
            "`logger.experiment` records nothing here. Use `callback.run.log_image` and its kin instead.",
        )
        return DummyLogger().experiment

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._callback._log_others(self._trainer, metrics)

    def log_hyperparams(self, params: dict[str, Any] | Namespace, *args: Any, **kwargs: Any) -> None:
        self._callback.run.log_config(params)

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        self._callback._log_checkpoint(self._trainer, checkpoint_callback)

    def finalize(self, status: str) -> None:
        self._trainer.loggers = [each for each in self._trainer.loggers if each is not self]
        self._callback._close()


def _hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """What `save_hyperparameters` kept, unless it was told `logger=False`."""
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    shown = [owner.hparams for owner in owners if owner is not None and owner._log_hyperparams]
    return {key: value for hparams in shown for key, value in hparams.items() if not str(key).startswith("_")}
