"""Checks a run's arguments and opens its next attempt. All bad input is refused here, before training."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from loggers._util import notices
from loggers._util.jsonable import clean, to_plain
from loggers._util.secrets import redact
from loggers.backends.base import Backend
from loggers.backends.registry import backend_class, check_installed, configure, kind_of, options_of
from loggers.courier.supervisor import DEFAULT_TIMEOUT
from loggers.delivery.destinations import remember
from loggers.errors import ArgumentError, RunNotFoundError, require
from loggers.journal.folder import RUNS, is_safe_name
from loggers.journal.reader import newest_run, read_starts
from loggers.journal.writer import JournalWriter, RunInUseError, new_run_id, run_folder

ResumeArgument = bool | str | Mapping[str, Any] | None


def delivery_mode(given: str | None) -> str:
    mode = given or os.environ.get("HOOKLINE_DELIVERY") or "process"
    if mode not in ("process", "inline"):
        raise ArgumentError(f"delivery (or HOOKLINE_DELIVERY) must be 'process' or 'inline', not {mode!r}")
    return mode


def delivery_timeout(given: float | None) -> float:
    text = os.environ.get("HOOKLINE_TIMEOUT") or DEFAULT_TIMEOUT if given is None else given
    try:
        seconds = float(text)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds >= 0:
        raise ArgumentError(f"timeout (or HOOKLINE_TIMEOUT) must be a number of seconds, not {text!r}")
    return min(seconds, 1e9)


def system_interval(given: bool | float | None) -> float | None:
    """The seconds between samples, or None for no samples."""
    if not given:
        return None
    if not (isinstance(given, int | float) and 0 < given < math.inf):
        raise ArgumentError(f"system_metrics must be True or the seconds between samples, not {given!r}")
    require("psutil", "system_metrics")
    return 10.0 if given is True else float(given)


def run_tags(given: Mapping[str, Any] | None) -> dict[str, str]:
    tags = redact(to_plain(given or {}))
    if not isinstance(tags, dict):
        raise ArgumentError(f"tags must be a mapping, such as {{'kind': 'baseline'}}, not {tags!r}")
    return {key: str(value) for key, value in tags.items()}


def name_backends(backends: Iterable[str | Backend] | str | Backend) -> dict[str, Backend]:
    """Each backend under its destination's name. A second of one kind becomes `<kind>-2`."""
    named: dict[str, Backend] = {}
    for given in [backends] if isinstance(backends, str) or not isinstance(backends, Iterable) else backends:
        if not isinstance(given, str | Backend):
            raise ArgumentError(f"backends must be names or Backend objects, not {given!r}")
        backend = configure(backend_class(given), {}) if isinstance(given, str) else given
        check_installed(backend)
        name = base = backend.name or kind_of(backend)
        if not is_safe_name(name) or (backend.name and name in named):
            raise ArgumentError(
                f"the backend name {name!r} must be unique, and letters, digits, - _ or . only"
            )
        count = 1
        while name in named:
            name = f"{base}-{(count := count + 1)}"
        named[name] = backend.resolve()
    return named


def needs_courier(backend: Backend, delivery: str) -> bool:
    if backend.in_process or delivery == "inline":
        return False
    cls = type(backend)
    if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
        raise ArgumentError(
            f"the courier cannot import {cls.__qualname__}. Define it at the top level of a module of its own, "
            "or set `in_process = True` on it."
        )
    configure(cls, options_of(backend))  # as the courier will
    return True


def open_attempt(
    work_dir: Path,
    name: str | None,
    tags: Mapping[str, str],
    couriered: Mapping[str, Backend],
    resume: ResumeArgument,
) -> tuple[JournalWriter, bool]:
    """The writer, and whether it continues an earlier attempt."""
    run_id, attempt = _run_to_resume(work_dir, resume)
    if run_id and name is None:
        folder = run_folder(work_dir, run_id)
        if folder.path.is_dir() and folder.attempts():
            name = read_starts(folder)[-1].name
        elif isinstance(resume, Mapping):
            name = resume.get("name")

    def open_writer(run_id: str, after_attempt: int) -> JournalWriter:
        return JournalWriter(
            run_folder(work_dir, run_id),
            run_id,
            clean(str(name or work_dir.name)),
            tags=tags,
            destinations=[remember(*each) for each in couriered.items()],
            after_attempt=after_attempt,
        )

    try:
        if run_id:
            try:
                return open_writer(run_id, attempt), True
            except RunInUseError as error:
                notices.warn(f"{error}, so this one is recorded as a new run")
        return open_writer(new_run_id(), 0), False
    except OSError as error:
        raise ArgumentError(
            f"work_dir {work_dir} cannot be written ({error.strerror}). Choose another, or free space in it."
        ) from error


def _run_to_resume(work_dir: Path, resume: ResumeArgument) -> tuple[str | None, int]:
    if not resume:
        return None, 0
    if resume is True:
        try:
            return newest_run(work_dir / RUNS).path.name, 0
        except RunNotFoundError:
            return None, 0
    if isinstance(resume, str):
        if not (is_safe_name(resume) and run_folder(work_dir, resume).path.is_dir()):
            raise RunNotFoundError(f"resume: {work_dir} has no run with the id {resume!r}")
        return resume, 0
    if not (isinstance(resume, Mapping) and is_safe_name(str(resume.get("run", "")))):
        raise ArgumentError(f"resume must be True, a run's id or its state_dict(), not {resume!r}")
    return resume["run"], int(resume.get("attempt", 0))
