"""What the adapters share: a `Run` that is opened late and can be opened again, and the naming of metrics."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Mapping
from typing import Any

from loggers.backends.base import Backend
from loggers.errors import ArgumentError, HooklineError, suggest
from loggers.events import Status
from loggers.run import Run, StrPath, arguments

_MODE_OF_PREFIX = {"train": "train", "val": "val", "eval": "val", "test": "test"}
_PREFIXED = re.compile(rf"({'|'.join(_MODE_OF_PREFIX)})[_/](.+)", re.DOTALL)


def tagged(metrics: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """`val_loss` becomes `val/loss`, and `loss` becomes `<mode>/loss`. Two names never share a tag."""
    tags = {f"{mode}/{name}": value for name, value in metrics.items() if not _PREFIXED.fullmatch(name)}
    for name, value in metrics.items():
        if match := _PREFIXED.fullmatch(name):
            tag = f"{_MODE_OF_PREFIX[match[1]]}/{match[2]}"
            tags[f"{_MODE_OF_PREFIX[match[1]]}/{name}" if tag in tags else tag] = value
    return tags


class LazyRun:
    """Takes `Run`'s arguments, except `resume`, and checks them at once."""

    def __init__(
        self, work_dir: StrPath | None, backends: Iterable[str | Backend], options: Mapping[str, Any]
    ) -> None:
        known = inspect.signature(Run).parameters.keys() - {"work_dir", "backends", "resume"}
        if "resume" in options:
            raise ArgumentError("there is no `resume` here: the run goes on when the trainer resumes")
        for option in options.keys() - known:
            raise ArgumentError(f"HooklineCallback has no option {option!r}. {suggest(option, known)}")
        self._work_dir = work_dir
        self._backends = [backends] if isinstance(backends, str | Backend) else list(backends)
        arguments.name_backends(self._backends)
        self._options = dict(options)
        self._run: Run | None = None
        self._left_at: dict[str, Any] = {}
        self._least_status: Status = "finished"

    def __getstate__(self) -> dict[str, Any]:
        """Launchers that spawn their workers pickle the trainer. A run stays with its process."""
        return vars(self) | {"_run": None}

    @property
    def run(self) -> Run:
        if self._run is None:
            raise HooklineError("there is no run yet: it opens when training or evaluation starts")
        return self._run

    @property
    def is_open(self) -> bool:
        return self._run is not None and not self._run.closed

    def state_dict(self) -> dict[str, Any]:
        return self.run.state_dict() if self.is_open else dict(self._left_at)

    def open_for_training(
        self, default_dir: StrPath, saved: Mapping[str, Any], step: int, config: Mapping[str, Any]
    ) -> None:
        """Go on with the run that a checkpoint has `saved`, or with our own if it stopped at `step`."""
        self.close()
        own = self._left_at if self._left_at.get("step") == step else {}
        resume = {**(saved or own), "step": step} if saved or own else None
        self._open(default_dir, resume, config)
        self._least_status = "finished"
        self.run.step = step

    def open_for_evaluation(self, default_dir: StrPath, config: Mapping[str, Any]) -> None:
        """Add to our run, if there is one. That supersedes nothing, and does not turn a failure into success."""
        if not self.is_open:
            self._open(default_dir, self._left_at or None, config)

    def close(self, status: Status = "finished", error: BaseException | None = None) -> None:
        if self.is_open:
            if status != "finished":
                self._least_status = status
            self._left_at = self.run.state_dict()
            self.run.close(self._least_status, error)

    def _open(
        self, default_dir: StrPath, resume: Mapping[str, Any] | None, config: Mapping[str, Any]
    ) -> None:
        options = dict(self._options)
        users_config = options.pop("config", None)
        self._run = Run(
            self._work_dir or default_dir, self._backends, resume=resume, config=config, **options
        )
        self._run.log_config(users_config)
