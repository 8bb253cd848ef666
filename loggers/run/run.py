"""`Run`: the one class behind plain loops, the logger hooks and the adapters."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self, get_args

from loggers._util import notices
from loggers._util.jsonable import clean, to_name, to_plain
from loggers._util.ranks import global_rank
from loggers._util.secrets import redact, redact_text
from loggers.backends.base import Backend
from loggers.errors import ArgumentError
from loggers.events import (
    Artifact,
    Checkpoint,
    Config,
    End,
    Event,
    Histogram,
    Image,
    Plan,
    Scalars,
    Status,
    Text,
)
from loggers.journal import staging
from loggers.journal.lineage import branch_id
from loggers.run import arguments, exits
from loggers.run.attempts import Beginning, open_journal, plan_beginning
from loggers.run.continuation import Continuation
from loggers.run.drops import Drops
from loggers.run.origins import ForkArgument, ResumeArgument, state_of
from loggers.run.provenance import Collector, is_wanted
from loggers.run.rows import RowMaker, is_all_evaluation
from loggers.run.session import Session
from loggers.run.step_hooks import is_optimizer
from loggers.run.values import Transfer, start_transfer, to_number
from loggers.run.watcher import Watcher

StrPath = str | os.PathLike[str]


class Run:
    """A training run's log. Bad arguments raise here; after that, no logging call raises.

    Args:
        work_dir: the run gets a folder under `<work_dir>/runs`.
        backends: names, or configured `Backend` objects.
        config: hyperparameters: a mapping, a dataclass or an argparse namespace.
        name: shown in trackers; the work dir's name by default.
        resume: a saved `state_dict()`, a run's id, or True for the work dir's newest run if there is one.
        fork: start a new run from a checkpoint: its saved `state_dict()`, its path, or a `store://` reference.
        provenance: record the command, commit, versions and job; True unless `HOOKLINE_PROVENANCE` is 0.
        timeout: seconds that `close` waits for a delivery that does not advance; 30 or `HOOKLINE_TIMEOUT`.
        system_metrics: True, or the seconds between samples of CPU, memory and GPU use.
        delivery: "process", or "inline" to write to every backend from this process, without retries.

    On ranks other than 0, nothing is written and `id` and `path` are None.
    """

    def __init__(
        self,
        work_dir: StrPath,
        backends: Iterable[str | Backend] = ("text",),
        *,
        config: Any = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        resume: ResumeArgument = None,
        fork: ForkArgument = None,
        provenance: bool | None = None,
        timeout: float | None = None,
        system_metrics: bool | float = False,
        delivery: str | None = None,
    ) -> None:
        named, mode = arguments.name_backends(backends), arguments.delivery_mode(delivery)
        couriered = {key: each for key, each in named.items() if arguments.needs_courier(each, mode)}
        seconds = arguments.delivery_timeout(timeout)
        values = _config_values(config)
        interval, labels = arguments.system_interval(system_metrics), arguments.run_tags(tags)
        self.id: str | None = None
        self.path: Path | None = None
        self.closed = False
        self._session: Session | None = None
        self.drops = Drops(self.record)
        """For integrations: warns of, and counts, what they could not log."""
        self._rows = RowMaker()
        self._watcher = Watcher(self.drops)
        self._newest: dict[str, Scalars] = {}
        self._continuation: Continuation | None = None
        self._provenance: Collector | None = None
        if global_rank() != 0:
            return
        beginning = self._plan_beginning(Path(os.path.abspath(work_dir)), name, resume, fork)
        recorded = {key: each for key, each in named.items() if not each.in_process}
        writer = open_journal(beginning, labels, recorded)
        in_process = {key: each for key, each in named.items() if key not in couriered}
        self._session = session = Session(writer, in_process, couriered, seconds, interval)
        self.id, self.path = writer.start.run, writer.folder.path
        exits.guard(self.close)
        if origin := writer.start.origin:
            session.step = origin.step
            if origin.run == self.id:
                self._continuation = Continuation(
                    writer.folder, writer.start, origin, beginning.knows_its_step
                )
        if values:
            session.record(Config(values=values))
        if is_wanted(provenance):
            self._provenance = Collector(session.record)

    def _plan_beginning(
        self, work_dir: Path, name: str | None, resume: ResumeArgument, fork: ForkArgument
    ) -> Beginning:
        return plan_beginning(work_dir, name, resume, fork)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(exits.status_of(error), error)

    @property
    def step(self) -> int:
        """The newest training step, which is also the default step of text, images and files."""
        return self._session.step if self._session else 0

    @step.setter
    def step(self, step: int) -> None:
        if self._session:
            self._session.step = step

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Save this in your checkpoint, and pass it as `resume` or `fork`. Give `step` if nothing was logged at it."""
        if self._session is None:
            return {}
        if step is None:
            logged = [row.step for row in list(self._newest.values()) if row.mode != "system"]
            step = max([self.step + self._watcher.steps_ahead, *logged])
        return state_of(self._session.start, int(step))

    def watch(self, optimizer: Any, name: str | None = None) -> None:
        """Record the LR and momentum of each `optimizer.step()` with the next training row. Takes a dict too."""
        optimizers = optimizer.items() if isinstance(optimizer, Mapping) else [(name, optimizer)]
        for key, each in optimizers:
            if not is_optimizer(each):
                raise ArgumentError(f"watch takes a torch optimizer, not a {type(each).__name__}")
            if self._is_open("the optimizer"):
                self._watcher.watch(each, key)

    def log(
        self,
        values: Mapping[str, Any],
        step: int | None = None,
        *,
        mode: str = "train",
        epoch: int | None = None,
        samples: float = 1.0,
    ) -> None:
        """Log numbers, one-element tensors and strings. Without `step`, training rows count on from the last."""
        if self._session is None or self.closed or type(values) is not dict:
            if not isinstance(values, Mapping):
                self._rows.once.warn("values", f"log takes a mapping of names to values, not {values!r}")
                return
            if not self._is_open(list(values)):
                return
        if type(step) is not int or not 0 <= step < 1 << 53:
            is_training = mode == "train" and not is_all_evaluation(values)
            step = self._step(step, list(values), advance=is_training)
        if epoch is not None:
            epoch = self._rows.whole_number(epoch, "epoch", list(values), None)
        mode = "train" if mode == "train" else to_name(mode)
        row = Scalars(mode=mode, step=step, epoch=epoch, samples=self._rows.weight(samples))
        if mode == "train" and self._watcher.pending:
            *earlier, (_, row.schedule) = self._watcher.take(self.step, step)
            self._log_schedules(earlier, epoch)
        if self._rows.is_ordinary(values):
            row.values = dict(values)
            self.record(row, start_transfer(row) if row.schedule else None)
            return
        for event in self._rows.split(values, row, by_name=True):
            if isinstance(event, Text):
                self.record(event)
            elif event.values or event.schedule:
                self.record(event, start_transfer(event))

    def record(self, event: Event, transfer: Transfer | None = None) -> None:
        """Journal an event that is ready made, as the logger hooks do."""
        if (session := self._session) is None:
            return
        if self._continuation and (resume := self._continuation.resume_before(event)):
            self._continuation = None
            session.record(resume)
            if resume.branches:
                self.id = branch_id(session.start.run, session.start.uid)
        if type(event) is Scalars:
            self._newest[event.mode] = event
            if event.mode == "train":
                session.step = event.step
        session.record(event, transfer)

    def log_config(self, config: Any) -> None:
        """Add to the config, key by key."""
        with self._attempt("the config") as is_open:
            if is_open and (values := _config_values(config)):
                self.record(Config(values=values))

    def log_plan(
        self, total_steps: int, *, steps_per_epoch: int | None = None, warmup_steps: int | None = None
    ) -> None:
        """State the run's length, for the ETA and the dashboard's progress."""
        with self._attempt("the plan") as is_open:
            if is_open:
                lengths = [
                    None if n is None else int(n) for n in (total_steps, steps_per_epoch, warmup_steps)
                ]
                self.record(Plan(total_steps=lengths[0], steps_per_epoch=lengths[1], warmup_steps=lengths[2]))

    def log_text(self, name: str, text: str, step: int | None = None, *, mode: str = "train") -> None:
        with self._attempt(repr(name)) as is_open:
            if is_open:
                self.record(Text(**self._key(name, step, mode), text=redact_text(clean(str(text)))))

    def log_image(self, name: str, image: Any, step: int | None = None, *, mode: str = "train") -> None:
        """Log a path, a PIL image, or an HW, HWC or CHW array or tensor: integers in 0..255, floats in 0..1."""
        with self._attempt(repr(name)) as is_open:
            if is_open and self._session:
                from loggers.run.media import write_png

                file = staging.reserve(self._session.folder, staging.MEDIA, "image.png")
                width, height = write_png(image, self._session.folder.path / file)
                self.record(Image(**self._key(name, step, mode), file=file, width=width, height=height))

    def log_histogram(
        self, name: str, values: Any, step: int | None = None, *, mode: str = "train", bins: int = 64
    ) -> None:
        with self._attempt(repr(name)) as is_open:
            if is_open:
                from loggers.run.media import histogram_fields

                self.record(Histogram(**self._key(name, step, mode), **histogram_fields(values, bins)))

    def log_file(self, path: StrPath, step: int | None = None, *, name: str | None = None) -> None:
        """Keep a copy of a file or folder with the run, and send it to each backend that holds files."""
        with self._attempt(f"the file {path}") as is_open:
            if is_open and self._session:
                source = Path(os.path.abspath(path))
                name = clean(name or source.name)
                file = staging.stage(self._session.folder, source, staging.MEDIA, name=name)
                self.record(Artifact(name=name, step=self._step(step, path), file=file))

    def log_checkpoint(
        self,
        path: StrPath,
        step: int | None = None,
        *,
        epoch: int | None = None,
        best: bool = False,
        last: bool = True,
        link: bool = False,
    ) -> None:
        """Announce a saved file or folder. Its bytes are kept until they are delivered.

        If a backend takes checkpoints they are copied, unless the file system can clone them. Pass `link=True`
        for a hard link, which costs nothing, if you only ever replace this file by renaming another over it.
        """
        with self._attempt(f"the checkpoint {path}") as is_open:
            if not (is_open and (session := self._session)):
                return
            source, work_dir = Path(os.path.abspath(path)), session.folder.work_dir
            file, size = session.keep_checkpoint(source, link=link)
            session.flush()  # so that the newest rows have left their device
            step = self._step(step, path)
            rows = [row for row in list(self._newest.values()) if row.step == step and row.mode != "system"]
            checkpoint = Checkpoint(
                name=clean(source.name),
                step=step,
                epoch=None if epoch is None else int(epoch),
                file=file,
                path=clean(str(source.relative_to(work_dir) if source.is_relative_to(work_dir) else source)),
                size=size,
                tags=[tag for tag, given in (("last", last), ("best", best)) if given],
                metrics={tag: float(to_number(v)) for row in rows for tag, v in row.by_tag().items()},
            )
            self.record(checkpoint)
            session.flush()

    def close(self, status: Status = "finished", error: BaseException | None = None) -> None:
        """End the run and wait while delivery advances. Closing again does nothing."""
        if status == "running" or status not in get_args(Status):
            raise ArgumentError(f"status must be finished, failed, interrupted or killed, not {status!r}")
        if self.closed:
            return
        self.closed = True
        exits.release(self.close)
        self._watcher.stop()
        if self._session is not None:
            self._log_schedules(self._watcher.take_rest(self.step), None)
            self.drops.flush()
            if self._provenance:
                self._provenance.wait()
            self._session.close(End(status=status, error=clean(notices.describe(error)) if error else ""))

    def _log_schedules(self, schedules: Iterable[tuple[int, dict[str, Any]]], epoch: int | None) -> None:
        for step, schedule in schedules:
            row = Scalars(mode="train", step=step, epoch=epoch, schedule=schedule)
            self.record(row, start_transfer(row))

    def _step(self, step: Any, names: object, *, advance: bool = False) -> int:
        fallback = self.step + advance
        checked = None if step is None else self._rows.whole_number(step, "step", names, fallback)
        return fallback if checked is None else checked

    def _key(self, name: str, step: int | None, mode: str) -> dict[str, Any]:
        newest = self._newest.get("train")
        epoch = newest.epoch if newest else None
        return {
            "name": to_name(name),
            "mode": to_name(mode),
            "step": self._step(step, name),
            "epoch": epoch,
        }

    def _is_open(self, what: object) -> bool:
        if self.closed and self._session is not None:
            self._rows.once.warn(f"closed {what}", f"{what} was not logged: the run is closed")
        return self._session is not None and not self.closed

    @contextlib.contextmanager
    def _attempt(self, what: str) -> Iterator[bool]:
        try:
            yield self._is_open(what)
        except Exception as error:
            self.drops.failed(what, error, what)


def _config_values(config: Any) -> dict[str, Any]:
    values = {} if config is None else redact(to_plain(config))
    if not isinstance(values, dict):
        raise ArgumentError(
            f"config must be a mapping, a dataclass or a namespace, not {type(config).__name__}"
        )
    return values
