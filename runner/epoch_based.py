"""Training for a number of epochs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from runner.arguments import check, whole_number
from runner.base import BaseRunner
from runner.checkpoint.files import PathLike
from runner.data import IterLoader, length_of
from runner.registry import RUNNERS
from runner.schedules.timeline import Timeline


@RUNNERS.register_module()
class EpochBasedRunner(BaseRunner):
    by_epoch = True

    def run(
        self,
        data_loaders: Sequence[Any],
        workflow: Sequence[tuple[str, int]],
        max_epochs: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Repeat `workflow`, such as `[("train", 2), ("val", 1)]`, until `max_epochs` are trained."""
        if max_epochs is not None:
            self._max_epochs = whole_number("max_epochs", max_epochs, 0)
        self._run(data_loaders, workflow, **kwargs)

    def run_iter(self, data_batch: Any, train_mode: bool, **kwargs: Any) -> None:
        self._step(data_batch, train_mode, self.optimizer, **kwargs)

    def train(self, data_loader: Any, **kwargs: Any) -> None:
        """One epoch, or what a checkpoint left of it."""
        stream = self._enter("train", data_loader)
        self.call_hook("before_train_epoch")
        if self.resumed is not None and stream.position:
            self.resumed.reenter_epoch(stream)
            if self._poll_stop():
                return
        for batch in stream.rest_of_pass(self.data_loader):  # A hook may have replaced the loader.
            self._inner_iter, self.data_batch = stream.position - 1, batch
            self.call_hook("before_train_iter")
            self.run_iter(batch, train_mode=True, **kwargs)
            self.call_hook("after_train_iter")
            self._iter += 1
            if self._stop.poll():
                return
        self.data_batch = None
        self.call_hook("after_train_epoch")
        self._epoch += 1

    @torch.no_grad()
    def val(self, data_loader: Any, **kwargs: Any) -> None:
        stream = self._enter("val", data_loader)
        self.call_hook("before_val_epoch")
        for batch in stream.rest_of_pass(self.data_loader):
            self._inner_iter, self.data_batch = stream.position - 1, batch
            self.call_hook("before_val_iter")
            self.run_iter(batch, train_mode=False, **kwargs)
            self.call_hook("after_val_iter")
        self.data_batch = None
        self.call_hook("after_val_epoch")

    def save_checkpoint(
        self,
        out_dir: PathLike,
        filename_tmpl: str = "epoch_{}.pth",
        save_optimizer: bool = True,
        meta: Mapping[str, Any] | None = None,
        create_symlink: bool = True,
    ) -> None:
        name = filename_tmpl.format(self.epochs_done + (not self.between_epochs))
        self.saver.save(out_dir, name, save_optimizer, meta, create_symlink)

    def _enter(self, mode: str, data_loader: Any) -> IterLoader:
        self.model.train(mode == "train")
        self.mode, self.data_loader = mode, data_loader
        phase = self.workflow.current
        return phase.stream if phase is not None and phase.loader is data_loader else IterLoader(data_loader)

    def _poll_stop(self) -> bool:
        self._stop.urgent = True
        return self._stop.poll()

    def _measure(self) -> Timeline:
        training = self.workflow.training
        if not training:
            return Timeline()
        check(
            self._max_epochs is not None,
            "EpochBasedRunner needs max_epochs: give it to the runner or to run().",
        )
        timeline = Timeline.of_epochs(
            self._max_epochs or 0, [(p.count, length_of(p.loader)) for p in training]
        )
        if timeline.total_steps is not None:
            # Earlier epochs may have had another length, if the batch size changed on resume.
            done = timeline.steps_before(self._epoch) + sum(phase.stream.position for phase in training)
            shift = self._iter - done
            timeline = replace(timeline, total_steps=timeline.total_steps + shift, shift=shift)
        self._max_iters = timeline.total_steps
        return timeline

    def _loop(self, **kwargs: Any) -> None:
        if self.resumed is not None:
            self.resumed.finish_stage("after_train_epoch")
        while not self._poll_stop():
            self.workflow.finish_unit()
            phase = self.workflow.begin_unit(trained=self._epoch >= (self._max_epochs or 0))
            if phase is None:
                return
            getattr(self, phase.mode)(phase.loader, **kwargs)


Runner = EpochBasedRunner
