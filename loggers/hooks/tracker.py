"""What the hooks of all trackers share: the choice of delivery, and the bookkeeping of the inline kind."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from loggers._util.ranks import global_rank
from loggers.backends.base import Backend, CheckpointPolicy
from loggers.backends.registry import check_installed
from loggers.errors import ArgumentError, suggest
from loggers.events import Artifact, Scalars, Status
from loggers.hooks.base import TIMING, LoggerHook
from loggers.journal import staging
from loggers.journal.folder import RunFolder
from loggers.run import Run
from loggers.run.arguments import delivery_mode, delivery_timeout

_SLOW_FAILURE_SECONDS = 1.0


class TrackerHook(LoggerHook):
    """A subclass gives `make_backend` for the courier, and the `*_inline` methods for the SDK's global API.

    Args:
        checkpoints: which checkpoints to upload.
        delivery: "process" or "inline"; by default `HOOKLINE_DELIVERY`, or "process".
        timeout: seconds to wait at the end for a delivery that does not advance.
        system_metrics: have the courier sample CPU, memory and GPU use.
    """

    takes_text: ClassVar[bool] = False
    commits_steps: ClassVar[bool] = False
    """The SDK takes one row per step, so each row waits until its step is over."""

    def __init__(
        self,
        interval: int = 10,
        ignore_last: bool = True,
        reset_flag: bool = False,
        by_epoch: bool = True,
        *,
        checkpoints: CheckpointPolicy = None,
        delivery: str | None = None,
        timeout: float | None = None,
        system_metrics: bool = False,
        **unknown: Any,
    ) -> None:
        for name in unknown:
            initialisers = (cls.__init__ for cls in (type(self), TrackerHook))
            known = {each for init in initialisers for each in inspect.signature(init).parameters}
            hint = suggest(name, known - {"self", "unknown"})
            raise ArgumentError(f"{type(self).__name__} has no argument {name!r}. {hint}")
        super().__init__(interval, ignore_last, reset_flag, by_epoch)
        delivery_mode(delivery), delivery_timeout(timeout)
        self.checkpoints = checkpoints
        self.delivery = delivery
        self.timeout = timeout
        self.system_metrics = system_metrics
        self._backend: Backend | None = None
        self._is_open = False
        self._rest_until = 0.0
        self._pending: dict[int, dict[str, Any]] = {}
        self._sent: tuple[int, set[str]] = (-1, set())
        self._final_checkpoint: tuple[str, int, list[str]] | None = None

    def make_backend(self, **common: Any) -> Backend:
        """`common` holds the options that every backend has."""
        raise NotImplementedError

    def open_inline(self, runner: Any, memory: dict[str, Any]) -> None:
        """`memory` is saved in checkpoints: keep there what finds the tracker's run again."""
        raise NotImplementedError

    def write_inline(self, tags: dict[str, Any], step: int) -> None:
        raise NotImplementedError

    def upload_inline(self, path: str, step: int, tags: list[str]) -> None: ...

    def close_inline(self, runner: Any, status: Status) -> None: ...

    def add_artifacts(self, runner: Any, run: Run, status: Status) -> None:
        """Under the courier, the last chance to send something through `artifact`."""

    def check_arguments(self) -> None:
        """Call at the end of `__init__`: a missing SDK or a bad option is refused before training."""
        check_installed(self.make_backend(**self._common()))

    @property
    def is_inline(self) -> bool:
        ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
        return delivery_mode(self.delivery) == "inline" or self._is_customised(ours)

    def before_run(self, runner: Any) -> None:
        if self.is_inline and global_rank() == 0:
            self._open(runner)

    def teardown(self, runner: Any, status: Status) -> None:
        # Left open by a failure before the first step, the tracker's run would swallow the next one.
        if self._is_open and runner.recorder.run is None:
            self._is_open = False
            self._try(lambda: self.close_inline(runner, status))

    def backend_for(self, runner: Any) -> Backend | None:
        self._backend = None if self._is_open or self.is_inline else self.make_backend(**self._common())
        return self._backend

    def run_opened(self, runner: Any, run: Run) -> None:
        if self._backend is None:
            self._open(runner)

    def report(self, runner: Any, row: Scalars, texts: Mapping[str, str]) -> None:
        if global_rank() == 0 and self._open(runner):
            super().report(runner, row, texts)

    def log(self, runner: Any) -> None:
        step, is_training = self.get_iter(runner), self.get_mode(runner) == "train"
        tags = self.get_loggable_tags(runner, allow_text=self.takes_text)
        # A stop can still end a window at the step that training has reached.
        reached = step - bool(self._row and self._row.between_steps)
        for other in sorted(self._pending.keys() - {reached, reached + 1}):
            self._send(other)
        earlier = self._pending.get(step, {})
        self._pending[step] = earlier | tags if is_training else tags | earlier
        # A validation row waits, in case a training row brings another LR to its step.
        if is_training and not self.commits_steps:
            self._send(step)

    def checkpoint_recorded(self, runner: Any, path: str, step: int, tags: list[str]) -> None:
        if self._backend is None and self.checkpoints in tags:
            self._final_checkpoint = (path, step, tags)
        elif self._backend is None and self.checkpoints == "all" and self._is_open:
            self._try(lambda: self.upload_inline(path, step, tags))

    def run_closing(self, runner: Any, run: Run, status: Status) -> None:
        if self._backend is not None:
            self.add_artifacts(runner, run, status)
            return
        self._rest_until = 0.0
        if self._open(runner):
            for step in sorted(self._pending):
                self._send(step)
            if final := self._final_checkpoint:
                self._try(lambda: self.upload_inline(*final))
            self._is_open, self._final_checkpoint = False, None
            self.close_inline(runner, status)

    @contextlib.contextmanager
    def artifact(
        self, run: Run, name: str, kind: str, metadata: dict[str, Any] | None = None
    ) -> Iterator[Path]:
        """Yields a path to write to. What is there afterwards goes to this hook's destination alone."""
        if run.path is None or self._backend is None:
            raise RuntimeError("artifacts go through the courier, on rank 0")
        file = staging.reserve(RunFolder(run.path), staging.STAGED, name)
        yield run.path / file
        to = self._backend.name
        run.record(Artifact(name=name, step=run.step, file=file, kind=kind, to=to, metadata=metadata or {}))

    def _common(self) -> dict[str, Any]:
        return self._cadence() | {"checkpoints": self.checkpoints, "exclude": TIMING}

    def _open(self, runner: Any) -> bool:
        if not self._is_open:
            twins = [hook for hook in runner.hooks if type(hook) is type(self)]
            key = f"{type(self).__name__}.{twins.index(self) if self in twins else 0}"
            self._sent = (-1, set())
            memory = runner.recorder.memory.setdefault(key, {})
            self._is_open = self._try(lambda: self.open_inline(runner, memory))
        return self._is_open

    def _send(self, step: int) -> None:
        tags = self._pending.pop(step)
        sent = self._sent[1] if self._sent[0] == step else set()
        self._sent = (step, sent | tags.keys())
        if fresh := {tag: value for tag, value in tags.items() if tag not in sent}:
            self._try(lambda: self.write_inline(fresh, step))

    def _try(self, call: Callable[[], None]) -> bool:
        """An SDK that fails slowly is left alone for a while, so that it cannot stall every step."""
        started = time.monotonic()
        if started < self._rest_until:
            return False
        try:
            call()
        except Exception as error:
            self.warn_of(error, "failed inline; `hookline sync --to` can replay the journal")
            if (seconds := time.monotonic() - started) > _SLOW_FAILURE_SECONDS:
                self._rest_until = time.monotonic() + 20 * seconds
            return False
        return True
