"""`attach`: adds to a run from the side, while it trains or afterwards."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from loggers._util import notices
from loggers._util.secrets import redact_text
from loggers.backends.base import Backend
from loggers.backends.registry import check_installed
from loggers.backends.store import StoreBackend
from loggers.delivery.backlog import backlog
from loggers.delivery.destinations import recorded_destinations, restore_backend
from loggers.errors import ArgumentError, HooklineError, RunNotFoundError
from loggers.events import Checkpoint, Destination, Event, Origin, Scalars, Status
from loggers.journal.attempts import LocalAttempt, newest_attempt, read_family
from loggers.journal.folder import RunFolder
from loggers.journal.lineage import History, Line
from loggers.journal.origins import attempts_at
from loggers.journal.writer import new_uid, run_folder
from loggers.run.attempts import Beginning
from loggers.run.origins import end_of, origin_in
from loggers.run.run import Run, StrPath
from loggers.run.values import Transfer
from loggers.store import Store, is_reference, is_store
from loggers.store.references import parse_reference
from loggers.store.store import store_url


def attach(
    run: StrPath | Mapping[str, Any],
    backends: Iterable[str | Backend] | None = None,
    *,
    trust: bool = False,
    timeout: float | None = None,
) -> Attachment:
    """Add values, text, images and files to a run, at any step. Its status, step and checkpoints stay as they are.

    Args:
        run: its folder, a `state_dict()` of it, or `store://RUN`.
        backends: in place of the run's own.
        trust: contact the hosts that someone else's run names.
    """
    history, line, origin, store = _find(run)
    local = [
        each
        for each in attempts_at([line.tip.folder, *origin.places], origin.run)
        if each.uid == line.tip.uid
    ]
    scratch = None if local else tempfile.mkdtemp(prefix="hookline-attached-")
    folder = local[0].run_folder if local else run_folder(scratch or "", origin.run)
    if backends is None:
        recorded = (
            [each for each, _ in recorded_destinations(folder).values()] if local else line.tip.destinations
        )
        backends = _restored(recorded, store, trust)
    after = max(each.number for each in history.attempts.values())
    beginning = Beginning(folder.side(new_uid()), origin.run, line.name, origin, after)
    return Attachment(beginning, line.id, backends, timeout, scratch)


class Attachment(Run):
    """A `Run` that never trains. It has a journal of its own, so any number may write at once."""

    def __init__(
        self,
        beginning: Beginning,
        run_id: str,
        backends: Iterable[str | Backend],
        timeout: float | None,
        scratch: str | None,
    ) -> None:
        self._beginning, self._scratch = beginning, scratch
        super().__init__(beginning.folder.work_dir, backends, timeout=timeout, provenance=False, alerts=False)
        self._decide(must=True)
        self._continuation = None
        self.id = self.id and run_id

    def _plan_beginning(self, *_: object) -> Beginning:
        return self._beginning

    def record(self, event: Event, transfer: Transfer | None = None) -> None:
        if isinstance(event, Checkpoint):
            raise ArgumentError("an attachment leaves the run's checkpoints alone; use log_file")
        if isinstance(event, Scalars):
            event.samples = 0.0  # each row goes out as it is, whatever a backend's interval
        super().record(event, transfer)

    def close(self, status: Status = "finished", error: BaseException | None = None) -> None:
        super().close(status, error)
        scratch, self._scratch = self._scratch, None
        if scratch and not (self.path and any(backlog(RunFolder(self.path)).values())):
            shutil.rmtree(scratch)


def _find(run: StrPath | Mapping[str, Any]) -> tuple[History[Any], Line[Any], Origin, Store | None]:
    history: History[Any]
    if isinstance(run, Mapping):
        origin, store = origin_in(run, "attach's argument"), None
        history = History(attempts_at(origin.places, origin.run))
        urls = filter(is_store, [*origin.places, store_url()])
        while not history.attempts and (url := next(urls, None)):
            store = Store(url)
            history = History(store.attempts(origin.run))
        if (attempt := history.at(origin)) is None:
            raise RunNotFoundError(
                f"run {origin.run} is not in {', '.join(origin.places) or 'a work dir here'}, nor in the default "
                f"store. Attach to store://{origin.run}?store=URL instead."
            )
        return history, history.line_of(attempt), replace(origin, uid=attempt.uid), store
    if not isinstance(run, str | os.PathLike):
        raise ArgumentError(
            f"attach takes a run's folder, a state_dict() or a store:// reference, not {run!r}"
        )
    if is_reference(run):
        name, _, url = parse_reference(str(run))
        run_id = (store := Store(url)).run(name).id
        history = History(store.attempts(run_id))
        line = next(each for each in history.lines if each.id == run_id)
        return history, line, end_of(history, line, [redact_text(store.url)]), store
    newest: LocalAttempt = newest_attempt(run)
    family = read_family(newest.run_folder)
    origins = (each.origin for each in family if each.origin and each.origin.run == newest.run)
    history = History(
        [*attempts_at([place for each in origins for place in each.places], newest.run), *family]
    )
    return history, history.line_of(newest), end_of(history, history.line_of(newest)), None


def _restored(recorded: Iterable[Destination], store: Store | None, trust: bool) -> list[Backend]:
    backends: list[Backend] = [] if store is None else [StoreBackend(store=store.url, checkpoints=None)]
    for destination in recorded:
        if destination.backend == "webhook" or (store is not None and destination.backend == "store"):
            continue
        try:
            check_installed(backend := restore_backend(destination, trust=trust))
            backends.append(replace(backend, name=destination.name))
        except HooklineError as error:
            notices.warn(
                f"attached values will not reach {destination.name}. Pass backends= or trust=True ({error})"
            )
    return backends
