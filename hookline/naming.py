"""The one run that a command's argument names, for commands that must not guess."""

from __future__ import annotations

import os

from loggers.errors import RunNotFoundError, suggest
from loggers.journal.folder import RunFolder, find_runs
from loggers.record.choose import find_all, find_one
from loggers.record.found import Finder, FoundRun
from loggers.record.places import Place
from loggers.store import is_reference, is_store
from loggers.store.store import store_url


def named_run(argument: str, store: str | None) -> tuple[FoundRun, list[RunFolder]]:
    """The run, and those of its folders that the argument covers. With none, it means the copy in a store."""
    if is_reference(argument):
        has_url = "?" in argument or store is None
        return find_one(argument if has_url else f"{argument}?store={store}"), []
    if os.path.isdir(argument) and store is None:
        is_run_folder = [folder.path for folder in find_runs(argument)] == [Place(argument).folder]
        runs, below = [find_one(argument)] if is_run_folder else find_all(argument), argument
    else:
        here = Finder([Place(".").listing()]).runs() if store is None else []
        runs, below = [run for run in here if argument in (run.id, run.line.name)], "."
        if not runs and (store is not None or is_store(store_url())):
            return find_one(f"store://{argument}:last?store={store_url(store)}"), []
        if not runs:
            hint = suggest(argument, {label for run in here[-200:] for label in (run.id, run.line.name)})
            raise RunNotFoundError(f"{argument} is no folder, and no run here has that id or name. {hint}")
    if len(runs) > 1:
        known = ", ".join(f"{run.id} ({run.line.name})" for run in runs[:-11:-1])
        raise RunNotFoundError(f"{argument} could mean {len(runs)} runs. Give the id of one: {known}")
    root = os.path.abspath(below)
    return runs[0], [folder for folder in runs[0].folders if folder.path.is_relative_to(root)]
