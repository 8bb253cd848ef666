"""`Run`: the one class behind plain loops, the logger hooks and the adapters."""

from __future__ import annotations

import operator
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self, get_args

from loggers._util import notices
from loggers._util.jsonable import clean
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
from loggers.journal.packing import WIDEST_PLAIN_ROW
from loggers.run import arguments, exits
from loggers.run.attempts import Beginning, open_journal, plan_beginning
from loggers.run.calls import Gate, first_names, logging_call
from loggers.run.config import PlainConfig, report_masked
from loggers.run.continuation import Continuation
from loggers.run.origins import ForkArgument, ResumeArgument, state_of
from loggers.run.overwrites import Overwrites, Track
from loggers.run.provenance import Collector, is_wanted
from loggers.run.rows import RowMaker, check_name, is_all_evaluation
from loggers.run.session import Session
from loggers.run.signals import SignalsArgument
from loggers.run.step_hooks import is_optimizer
from loggers.run.stopping import Stop, StopVote
from loggers.run.values import Transfer, fill_from_vector, start_transfer, to_number
from loggers.run.watcher import Watcher

StrPath = str | os.PathLike[str]
_MAX_ROWS_OF_A_STEP = 10_000
_ONE = 1.0


class _UsualRow(NamedTuple):
    """The last training row's names, if all its values were floats. The next is likely to be the same."""

    given: tuple[Any, ...]
    renamed: tuple[str, ...] | None
    is_narrow: bool
    track: Track
    session: Session


class Run(Gate):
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
        stop_signals: signals that only set `should_stop`. True means SIGTERM, SIGUSR1 and SIGUSR2.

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
        stop_signals: SignalsArgument = None,
    ) -> None:
        named, mode = arguments.name_backends(backends), arguments.delivery_mode(delivery)
        couriered = {key: each for key, each in named.items() if arguments.needs_courier(each, mode)}
        seconds = arguments.delivery_timeout(timeout)
        plain_config, folder = PlainConfig(config), Path(os.path.abspath(work_dir))
        masked_tags: list[str] = []
        interval, labels = arguments.system_interval(system_metrics), arguments.run_tags(tags, masked_tags)
        self._set_up(StopVote(stop_signals))

        def open_attempt(run: Run) -> None:
            beginning = run._plan_beginning(folder, name, resume, fork)
            recorded = {key: each for key, each in named.items() if not each.in_process}
            writer = open_journal(beginning, labels, recorded)
            in_process = {key: each for key, each in named.items() if key not in couriered}
            run._session = session = Session(writer, in_process, couriered, seconds, interval)
            run._id, run._path = writer.start.run, writer.folder.path
            run._is_writing, run.drops.journal = True, session.record
            if origin := writer.start.origin:
                session.step = origin.step
                if origin.run == run._id:
                    run._id = origin.branch or origin.run
                    run._continuation = Continuation(
                        writer.folder, writer.start, origin, beginning.knows_its_step
                    )
            run._record_config(plain_config)
            report_masked("tags", masked_tags, run.drops)
            if is_wanted(provenance):
                run._provenance = Collector(session.record)

        exits.close_abandoned()
        if self._open_if_writer(open_attempt):
            exits.guard(self.close, weakly=True)
        self._vote.start()

    def _set_up(self, vote: StopVote) -> None:
        super().__init__()
        self._vote = vote
        self._id: str | None = None
        self._path: Path | None = None
        self._session: Session | None = None
        self._rows = RowMaker(self.drops)
        self._watcher = Watcher(self.drops)
        self._overwrites = Overwrites(self.drops)
        self._usual: _UsualRow | None = None
        self._newest: dict[str, Scalars] = {}
        self._same_step: deque[Scalars] = deque(maxlen=_MAX_ROWS_OF_A_STEP)
        """Rows that a later one at their own step has followed."""
        self._continuation: Continuation | None = None
        self._provenance: Collector | None = None

    def _plan_beginning(
        self, work_dir: Path, name: str | None, resume: ResumeArgument, fork: ForkArgument
    ) -> Beginning:
        return plan_beginning(work_dir, name, resume, fork)

    def __del__(self, abandon: Callable[[exits.Closer], None] = exits.abandon) -> None:
        if not getattr(self, "closed", True):
            abandon(self.close)

    def __reduce__(self) -> tuple[Any, ...]:
        """A run stays with its process. Its pickled copy, as in a loader's worker, warns when it is logged to."""
        return _copy_of_run, (self._id, self._path, self._is_writing or self._is_copy)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _become_copy(self) -> None:
        super()._become_copy()
        self._usual = None

    def _catch_up(self, early: list[Callable[[], None]]) -> None:
        later = list(self._watcher.pending)  # optimizer steps that came after these calls
        self._watcher.pending.clear()
        super()._catch_up(early)
        self._watcher.pending.extend(later)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close(exits.status_of(error), error)

    @property
    def id(self) -> str | None:
        self._decide_for_a_question()
        return self._id

    @id.setter
    def id(self, run_id: str | None) -> None:
        self._id = run_id

    @property
    def path(self) -> Path | None:
        self._decide_for_a_question()
        return self._path

    @property
    def step(self) -> int:
        """The newest training step, which is also the default step of text, images and files."""
        self._decide_for_a_question()
        return self._session.step if self._session else 0

    @step.setter
    def step(self, step: int) -> None:
        self._decide(must=True)
        if self._session:
            self._session.step = step

    @property
    def should_stop(self) -> bool:
        """Whether one of `stop_signals` has come: save and leave the loop, and the run closes as interrupted.

        In a process group the ranks agree on the answer, so each must ask at the same steps.
        """
        if self.closed or not self._vote.signals.numbers:
            return bool(self._vote.agreed)
        return self._vote.poll(now=True)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """Save this in your checkpoint, and pass it as `resume` or `fork`. Give `step` if nothing was logged at it."""
        self._decide_for_a_question()
        if self._session is None:
            return {}
        if step is None:
            logged = [row.step for row in list(self._newest.values()) if row.mode != "system"]
            step = max([self.step + self._watcher.steps_ahead, *logged])
        return state_of(self._session.start, self.id or "", int(step))

    def watch(self, optimizer: Any, name: str | None = None) -> None:
        """Record the LR and momentum of each `optimizer.step()` with the next training row. Takes a dict too."""
        optimizers = optimizer.items() if isinstance(optimizer, Mapping) else [(name, optimizer)]
        for key, each in optimizers:
            if not is_optimizer(each):
                raise ArgumentError(f"watch takes a torch optimizer, not a {type(each).__name__}")
            if self._is_writing or self._opener:  # a task that may yet write must not miss its first step
                self._watcher.watch(each, key)
                self._rows.watched_tags |= {"learning_rate", "momentum"}
            elif self._session:
                self.drops.once.warn("watch", "the optimizer is not watched: the run is closed")

    def log(
        self,
        values: Mapping[str, Any],
        step: int | None = None,
        *,
        mode: str = "train",
        epoch: int | None = None,
        samples: float = _ONE,
    ) -> None:
        """Log numbers, one-element tensors and strings. Without `step`, training rows count on from the last."""
        # The usual row takes a short way, since after a real step every line here runs from cold caches.
        if (usual := self._usual) is not None and type(values) is dict:
            try:
                given, renamed, is_narrow, track, session = usual
                at = session.step + 1 if step is None else step
                if (
                    type(at) is int
                    and track.step < at < 1 << 53
                    and (epoch is None or (type(epoch) is int and 0 <= epoch < 1 << 53))
                    and mode == "train"
                    and tuple(values) == given
                    and (_are_finite_floats if is_narrow else _are_floats)(values.values())
                ):
                    row = Scalars(
                        time=time.time(),
                        mode="train",
                        step=at,
                        epoch=epoch,
                        values=dict(zip(renamed, values.values(), strict=True)) if renamed else values.copy(),
                    )
                    if samples is not _ONE:
                        row.samples = self._rows.weight(samples)
                    if at - track.step == track.stride:
                        track.step, track.newest = at, row
                    else:
                        track.add(row)
                    self._overwrites.furthest["train"] = at
                    if self._watcher.pending:
                        self._add_schedule(row)
                        is_narrow = is_narrow and _are_finite_floats(row.schedule.values())
                    self._newest["train"], session.step, self._usual = row, at, usual
                    if is_narrow:
                        session.record_plain(row)
                    else:
                        session.record(row, start_transfer(row, self.drops, schedule_only=True))
                    return
            except Exception:
                pass  # the long way meets the same error, and reports it
        is_before_training = type(step) is int and step == 0 and not self._watcher.pending
        (self._log_setting if is_before_training else self._log)(values, step, mode, epoch, samples)

    def _sort_and_record(self, values: Any, step: Any, mode: Any, epoch: Any, samples: Any) -> None:
        if not isinstance(values, Mapping):
            self.drops.note("(log)", f"log takes a mapping of names to values, not {notices.show(values)}")
            return
        row = self._new_row(values, step, mode, epoch, samples)
        events = self._rows.split(values, row, by_name=True)
        for event in events:
            if isinstance(event, Text):
                self.record(event)
            elif event.values or event.schedule:
                track = self._overwrites.check(event)
                self.record(event, transfer := start_transfer(event, self.drops))
                if len(events) == 1 and transfer is None and len(row.values) == len(values):
                    self._expect_again(tuple(values), row, track)

    _log = logging_call(first_names, can_wait=False)(_sort_and_record)
    _log_setting = logging_call(first_names)(_sort_and_record)
    """A row at step 0 comes before training, and may come before the process group."""

    def _expect_again(self, given: tuple[Any, ...], row: Scalars, track: Track) -> None:
        is_watched = self._continuation is not None or type(self).record is not Run.record
        is_newest = row.mode == "train" and row.step == self._overwrites.furthest["train"]
        if self._session and is_newest and not is_watched and {*map(type, given)} == {str}:
            renamed = None if given == track.names else track.names
            if renamed is None or given == tuple(f"train/{name}" for name in renamed):
                self._usual = _UsualRow(given, renamed, len(given) <= WIDEST_PLAIN_ROW, track, self._session)

    @logging_call(first_names, can_wait=False)
    def log_vector(
        self,
        names: Sequence[str],
        values: Any,
        step: int | None = None,
        *,
        mode: str = "train",
        epoch: int | None = None,
        samples: float = 1.0,
    ) -> None:
        """Log a 1-d tensor or array as one row, with a name for each element. It leaves its device in one copy."""
        names = self._rows.vector_names(names)
        row = self._new_row((), step, mode, epoch, samples, with_schedule=False)
        transfer = fill_from_vector(row, names, values, self.drops)
        self._overwrites.check(row)
        if row.mode == "train" and self._watcher.pending:
            self._add_schedule(row)
            transfer = start_transfer(row, self.drops, schedule_only=True, into=transfer)
        self.record(row, transfer)

    def _new_row(
        self,
        names: Collection[Any],
        step: Any,
        mode: Any,
        epoch: Any,
        samples: Any,
        *,
        with_schedule: bool = True,
    ) -> Scalars:
        mode = mode if type(mode) is str and mode == "train" else check_name(mode)
        if type(step) is not int or not 0 <= step < 1 << 53:
            is_training = mode == "train" and not is_all_evaluation(names)
            step = self._step(step, list(islice(names, 7)), advance=is_training)
        if epoch is not None:
            epoch = self._rows.whole_number(epoch, "epoch", list(islice(names, 7)), None)
        row = Scalars(mode=mode, step=step, epoch=epoch, samples=self._rows.weight(samples))
        if with_schedule and mode == "train" and self._watcher.pending:
            self._add_schedule(row)
        return row

    def _add_schedule(self, row: Scalars) -> None:
        *earlier, (_, row.schedule) = self._watcher.take(self.step, row.step)
        self._rows.watched_tags.update(row.schedule)
        if earlier:
            self._log_schedules(earlier, row.epoch)

    def record(self, event: Event, transfer: Transfer | None = None) -> None:
        """Journal an event that is ready made, as the logger hooks do."""
        if self._opener is not None:
            self._decide(must=True)
        if (session := self._session) is None:
            return
        if self._continuation and (resume := self._continuation.resume_before(event)):
            self._continuation = None
            session.record(resume)
            if resume.branches:
                self._id = branch_id(session.start.run, session.start.uid)
        if type(event) is Scalars:
            if (before := self._newest.get(event.mode)) is not None and before.step == event.step:
                if self._same_step and self._same_step[-1].step != event.step:
                    self._same_step.clear()
                self._same_step.append(before)
            self._newest[event.mode] = event
            if event.mode == "train":
                session.step, self._usual = event.step, None
        session.record(event, transfer)

    @logging_call(lambda _: "the config")
    def log_config(self, config: Any) -> None:
        """Add to the config, at any depth."""
        self._record_config(PlainConfig(config))

    def _record_config(self, config: PlainConfig) -> None:
        if config.values:
            self.record(Config(values=config.values))
        config.report(self.drops)

    @logging_call(lambda _: "the plan")
    def log_plan(
        self, total_steps: int, *, steps_per_epoch: int | None = None, warmup_steps: int | None = None
    ) -> None:
        """State the run's length, for the ETA and the dashboard's progress."""
        lengths = [None if n is None else int(n) for n in (total_steps, steps_per_epoch, warmup_steps)]
        if not all(0 <= (length or 0) < 1 << 53 for length in lengths):
            raise ValueError(f"{notices.show(lengths)} are not numbers of steps")
        self.record(Plan(total_steps=lengths[0], steps_per_epoch=lengths[1], warmup_steps=lengths[2]))

    @logging_call(notices.show)
    def log_text(self, name: str, text: str, step: int | None = None, *, mode: str = "train") -> None:
        self.record(self._rows.text(str(text), **self._key(name, step, mode)))

    @logging_call(notices.show)
    def log_image(self, name: str, image: Any, step: int | None = None, *, mode: str = "train") -> None:
        """Log a path, a PIL image, or an HW, HWC or CHW array or tensor: integers in 0..255, floats in 0..1."""
        from loggers.run.media import write_png

        key, folder = self._key(name, step, mode), self._open_session.folder
        file = staging.reserve(folder, staging.MEDIA, "image.png")
        width, height = write_png(image, folder.path / file, self._reporter("image", key))
        self.record(Image(**key, file=file, width=width, height=height))

    @logging_call(notices.show)
    def log_histogram(
        self, name: str, values: Any, step: int | None = None, *, mode: str = "train", bins: int = 64
    ) -> None:
        from loggers.run.media import histogram_fields

        key = self._key(name, step, mode)
        self.record(Histogram(**key, **histogram_fields(values, bins, self._reporter("histogram", key))))

    @logging_call(lambda path: f"the file {os.fspath(path)}")
    def log_file(self, path: StrPath, step: int | None = None, *, name: str | None = None) -> None:
        """Keep a copy of a file or folder with the run, and send it to each backend that holds files."""
        source = _source_at(path)
        name = check_name(name or source.name)
        file = staging.stage(self._open_session.folder, source, staging.MEDIA, name=name)
        self.record(Artifact(name=name, step=self._step(step, path), file=file))

    @logging_call(lambda path: f"the checkpoint {os.fspath(path)}", can_wait=False)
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
        session = self._open_session
        source, work_dir = _source_at(path), session.folder.work_dir
        file, size = session.keep_checkpoint(source, link=link)
        session.flush()  # so that the newest rows have left their device
        step = self._step(step, path)
        recent = [*list(self._same_step), *list(self._newest.values())]
        rows = [row for row in recent if row.step == step and row.mode != "system"]
        checkpoint = Checkpoint(
            name=clean(source.name),
            step=step,
            epoch=None if epoch is None else self._rows.whole_number(epoch, "epoch", path, None),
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
        if status == "finished" and self._vote.agreed:
            status = "interrupted"
        elif status == "finished" and self._vote.wish is Stop.SIGNALLED:
            notices.warn(f"{self._vote.cause} came, but the loop did not read run.should_stop after it")
        try:
            self._end(status, error)
        finally:
            self._vote.signals.uninstall()  # only now, so that a second signal does not cut delivery short
            exits.release(self.close)  # again, since that may have put back the handler of `guard`

    def _end(self, status: Status, error: BaseException | None) -> None:
        self._decide(must=True)
        was_writing, self.closed = self._is_writing, True
        self._is_writing, self._usual = False, None
        exits.release(self.close)
        self._watcher.stop()
        if self._session is not None and was_writing:
            self._log_schedules(self._watcher.take_rest(self.step), None)
            self.drops.flush()
            if self._provenance:
                self._provenance.wait()
            self._session.close(End(status=status, error=clean(notices.describe(error)) if error else ""))
            self.drops.journal = None

    def _log_schedules(self, schedules: Iterable[tuple[int, dict[str, Any]]], epoch: int | None) -> None:
        for step, schedule in schedules:
            row = Scalars(mode="train", step=step, epoch=epoch, schedule=schedule)
            self.record(row, start_transfer(row, self.drops))

    def _step(self, step: Any, names: object, *, advance: bool = False) -> int:
        fallback = self.step + advance
        checked = None if step is None else self._rows.whole_number(step, "step", names, fallback)
        return fallback if checked is None else checked

    def _key(self, name: str, step: int | None, mode: str) -> dict[str, Any]:
        newest = self._newest.get("train")
        epoch = newest.epoch if newest else None
        return {
            "name": check_name(name),
            "mode": check_name(mode),
            "step": self._step(step, name),
            "epoch": epoch,
        }

    def _reporter(self, kind: str, key: Mapping[str, Any]) -> Callable[[str, int], None]:
        tag = f"{key['mode']}/{key['name']}"
        return lambda problem, count: self.drops.note(tag, f"the {kind} {tag!r} {problem}", count=count)

    @property
    def _open_session(self) -> Session:
        assert self._session is not None, "only a call that has passed the gate asks for it"
        return self._session


def _are_finite_floats(values: Iterable[Any]) -> bool:
    for value in values:  # noqa: SIM110  (a generator would cost more than the whole loop)
        if type(value) is not float or value - value:
            return False
    return True


def _are_floats(values: Collection[Any]) -> bool:
    return operator.countOf(map(type, values), float) == len(values)


def _source_at(path: StrPath) -> Path:
    if not os.fspath(path):
        raise ValueError("the path is empty")
    return Path(os.path.abspath(path))


def _copy_of_run(run_id: str | None, path: Path | None, warns: bool) -> Run:
    run = Run.__new__(Run)
    run._set_up(StopVote(None))
    run._id, run._path, run._is_copy = run_id, path, warns
    return run
