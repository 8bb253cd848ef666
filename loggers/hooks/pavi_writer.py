"""Pavi's `SummaryWriter` calls, answered by the snapshot store."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from loggers._util import notices
from loggers._util.jsonable import to_name
from loggers._util.ranks import global_rank
from loggers.backends.base import Context
from loggers.backends.store import StoreBackend
from loggers.errors import ArgumentError
from loggers.events import Artifact, Checkpoint, Event, Scalars, Status, Text
from loggers.journal import staging
from loggers.journal.folder import RunFolder
from loggers.run import Run
from loggers.run.rows import RowMaker
from loggers.run.values import start_transfer


class _ThroughJournal:
    """The courier takes it from there."""

    def __init__(self, run: Run, folder: RunFolder, destination: str | None) -> None:
        self.run, self._folder, self._destination = run, folder, destination

    def send_row(self, event: Scalars | Text) -> None:
        step = self.run.step
        if isinstance(event, Scalars):
            event.samples = 0.0  # it goes out as given, and leaves the runner's intervals alone
            self.run.record(event, start_transfer(event))
        else:
            self.run.record(event)
        self.run.step = step

    def send_file(self, artifact: Artifact, link: bool) -> None:
        file = staging.stage(self._folder, Path(artifact.file), link=link)
        self.run.record(replace(artifact, file=file, to=self._destination))

    def finish(self, status: Status) -> None:
        """The run's own end says it."""


class _Directly:
    """For inline delivery."""

    def __init__(self, run: Run, folder: RunFolder, backend: StoreBackend) -> None:
        self.run, self._backend = run, backend
        self._seq = itertools.count(1)
        self._lock = threading.Lock()  # checkpoints can come from the thread that saves them
        state = run.state_dict()
        context = Context(
            state["run"], state["name"], time.time(), state["attempt"], folder.path, folder.work_dir
        )
        backend.open(context)

    def send(self, event: Event) -> None:
        with self._lock:
            self._backend.write([replace(event, seq=next(self._seq), time=time.time())])

    def send_row(self, event: Scalars | Text) -> None:
        if isinstance(event, Scalars) and (transfer := start_transfer(event)):
            transfer.finish()
        self.send(event)

    def send_file(self, artifact: Artifact, link: bool) -> None:
        self.send(artifact)

    def finish(self, status: Status) -> None:
        self._backend.close(status)


class StoreWriter:
    """`PaviLoggerHook.writer`. Calls that come before the run is open wait for it; other ranks' are dropped."""

    def __init__(self) -> None:
        self._route: _ThroughJournal | _Directly | None = None
        self._early: deque[Callable[[], None]] = deque(maxlen=None if global_rank() == 0 else 0)
        self._rows = RowMaker()
        self.epoch: int | None = None
        """That of the row which the hook is logging."""

    def add_scalars(self, tag: str, values: Mapping[str, Any], iteration: int) -> None:
        """`tag` is the mode, such as "train"."""
        if self._route is None:
            self._early.append(functools.partial(self.add_scalars, tag, dict(values), iteration))
            return
        step = self._rows.whole_number(iteration, "step", list(values), self._route.run.step) or 0
        row = Scalars(mode=to_name(tag), step=step, epoch=self.epoch)
        for event in self._rows.split(values, row, by_name=True):
            if isinstance(event, Text) or event.values or event.schedule:
                self._route.send_row(event)

    def add_snapshot_file(self, tag: str, snapshot_file_path: str | os.PathLike[str], iteration: int) -> None:
        """Store a checkpoint that `hookline pull --step` finds at `iteration`."""
        path = os.path.abspath(snapshot_file_path)
        if not os.path.exists(path):
            raise ArgumentError(f"add_snapshot_file: {path} does not exist")
        name, metadata = os.path.basename(path), {"tag": str(tag)}
        self._send(Artifact(name=name, step=int(iteration), file=path, kind="checkpoint", metadata=metadata))

    def add_graph(
        self,
        model: Any,
        input: Any,
        tag: str = "graph",
        opset_version: int = 11,
        *,
        forward_kwargs: Mapping[str, Any] | None = None,
        step: int | None = None,
    ) -> None:
        """Store the model as ONNX, with the result of checking it against torch."""
        from loggers.store.onnx_graph import export_graph

        if self._route is None:
            options: dict[str, Any] = {"forward_kwargs": forward_kwargs, "step": step}
            self._early.append(functools.partial(self.add_graph, model, input, tag, opset_version, **options))
            return
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "graph.onnx")
            check = export_graph(
                model, input, path, opset_version=opset_version, forward_kwargs=forward_kwargs
            )
            if not check.passed:
                notices.warn(f"the ONNX graph {tag!r} was stored, but failed its check: {check.problem}")
            metadata = {"opset_version": opset_version, "check": dataclasses.asdict(check)}
            step = self._route.run.step if step is None else step
            graph = Artifact(name=f"{tag}.onnx", step=step, file=str(path), kind="graph", metadata=metadata)
            self._send(graph, link=True)

    def close(self) -> None:
        """Does nothing: the stored run ends when training does, with its true status."""

    def _send(self, artifact: Artifact, link: bool = False) -> None:
        if self._route is None:
            self._early.append(functools.partial(self._send, artifact, link))
        else:
            self._route.send_file(artifact, link)

    # The rest is the hook's.

    def attach(self, run: Run, backend: StoreBackend, inline_head: list[Event] | None) -> None:
        """`inline_head` selects inline delivery, and holds what the store gets before the first row."""
        if run.path is None:
            return
        if inline_head is None:
            self._route = _ThroughJournal(run, RunFolder(run.path), backend.name)
        else:
            self._route = route = _Directly(run, RunFolder(run.path), backend.resolve())
            for event in inline_head:
                route.send(event)
        while self._early:
            self._early.popleft()()

    def add_checkpoint(self, checkpoint: Checkpoint) -> None:
        """As an artifact, since only those can be sent to one destination whatever its policy."""
        facts = {"epoch": checkpoint.epoch, "tags": checkpoint.tags, "metrics": checkpoint.metrics}
        name, step, file = checkpoint.name, checkpoint.step, checkpoint.file
        self._send(Artifact(name=name, step=step, file=file, kind="checkpoint", metadata=facts), link=True)

    def finish(self, status: Status) -> None:
        if self._route is not None:
            self._route.finish(status)
