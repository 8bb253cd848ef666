"""Saving checkpoints at intervals, and keeping the newest few."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loggers.errors import ArgumentError
from loggers.events import Status
from runner.arguments import argument_names, check, reject_unknown, whole_number
from runner.checkpoint.files import LATEST, PathLike, check_local
from runner.checkpoint.saver import SaveRequest
from runner.hooks.misc import sync_buffers
from runner.hooks.optimizer import OptimizerHook
from runner.hooks.periodic import SavingHook, remove_checkpoint
from runner.registry import HOOKS


@HOOKS.register_module()
class CheckpointHook(SavingHook):
    """With `async_save`, training waits only while the tensors are copied; a thread writes the file."""

    # Just ahead of LOW: after whatever completes the step, and before evaluation.
    step_end_priority = 69

    def __init__(
        self,
        interval: int = -1,
        by_epoch: bool | None = None,
        save_optimizer: bool = True,
        out_dir: PathLike | None = None,
        max_keep_ckpts: int = -1,
        save_last: bool = True,
        sync_buffer: bool = False,
        file_client_args: Mapping[str, Any] | None = None,
        *,
        async_save: bool = False,
        filename_tmpl: str | None = None,
        meta: Mapping[str, Any] | None = None,
        create_symlink: bool = True,
        **unknown: Any,
    ) -> None:
        super().__init__(by_epoch, out_dir)
        reject_unknown(type(self).__name__, unknown, argument_names(type(self)))
        check_local(file_client_args)
        self.interval = whole_number("interval", interval, -1)
        self.max_keep_ckpts = whole_number(
            "max_keep_ckpts", -1 if max_keep_ckpts is None else max_keep_ckpts, -1
        )
        self.save_optimizer, self.save_last, self.sync_buffer = save_optimizer, save_last, sync_buffer
        self.async_save = async_save
        self.filename_tmpl = filename_tmpl
        if filename_tmpl is not None:
            try:
                filename_tmpl.format(1)
            except (AttributeError, LookupError, ValueError) as error:
                raise ArgumentError(
                    f"filename_tmpl must be like 'epoch_{{}}.pth', not {filename_tmpl!r}."
                ) from error
        self.args: dict[str, Any] = {"meta": meta, "create_symlink": create_symlink}
        """The arguments of `runner.save_checkpoint`, which mmcv's subclasses pass on themselves."""
        if filename_tmpl is not None:
            self.args["filename_tmpl"] = filename_tmpl
        self._folder = Path()
        self._kept: list[str] = []
        """Oldest first. A name leaves the list only once its file is gone."""
        self._kept_in = ""
        self._saved_at: int | None = None

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        self._folder, self._saved_at = self.open_folder(runner), None
        order = [hook for hook, _ in runner.dispatcher.calls("after_train_iter")]
        check(
            self.by_epoch or not any(isinstance(hook, OptimizerHook) for hook in order[order.index(self) :]),
            "The optimizer hook would run after the checkpoint is saved. Give it a priority above LOW.",
        )

    def after_train_iter(self, runner: Any) -> None:
        runner.saver.poll()
        super().after_train_iter(runner)
        if self.async_save and self._saved_at is None:  # After a step, the optimizer's state exists too.
            runner.saver.warm_up(self.save_optimizer)

    def tick(self, runner: Any, count: int) -> None:
        is_last = count == (runner.max_epochs if self.by_epoch else runner.max_iters)
        if (self.interval > 0 and count % self.interval == 0) or (self.save_last and is_last):
            self._save_checkpoint(runner)

    def before_stop(self, runner: Any, status: Status) -> None:
        if (self.save_last or status == "interrupted") and self._saved_at != runner.iter:
            self._save_checkpoint(runner)

    def _filename(self, runner: Any) -> str:
        if self.by_epoch and runner.between_epochs:
            return (self.filename_tmpl or "epoch_{}.pth").format(runner.epochs_done)
        template = None if self.by_epoch else self.filename_tmpl
        return (template or "iter_{}.pth").format(runner.iters_done)

    def _save_checkpoint(self, runner: Any) -> None:
        if self.sync_buffer:
            sync_buffers(runner.model)
        runner.saver.wait()
        name = self._filename(runner)
        self._kept = [old for old in self._kept if old != name and (self._folder / old).exists()] + [name]
        self._saved_at = runner.iters_done
        surplus = self._kept[: -self.max_keep_ckpts] if self.max_keep_ckpts > 0 else []

        def prune() -> None:
            for old in surplus:
                if old != LATEST:
                    remove_checkpoint(runner, self._folder / old)

        runner.logger.info("Saving %s", self._folder / name)
        request = SaveRequest(self._folder / name, background=self.async_save, when_safe=prune)
        options = {key: value for key, value in self.args.items() if key != "filename_tmpl"}
        runner.saver.request(request, save_optimizer=self.save_optimizer, **options)

    def state_dict(self) -> dict[str, Any]:
        return {"folder": str(self._folder), "kept": list(self._kept)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._kept_in:  # Loaded once: `after_resume` may have disowned the files since.
            self._kept, self._kept_in = list(state["kept"]), state["folder"]

    def after_resume(self, runner: Any) -> None:
        inside = [
            name for name in self._kept if not Path(name).is_absolute() and ".." not in Path(name).parts
        ]
        self._kept = inside if self.owns(runner, self._kept_in) else []

    def teardown(self, runner: Any, status: Status) -> None:
        self._kept_in = ""
