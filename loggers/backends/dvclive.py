"""DVCLive. It appends to one file per tag, so remembering their sizes is enough to undo half a batch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from loggers._util.jsonable import merge_configs
from loggers.backends.base import Backend, Context
from loggers.errors import BlockedError, RejectedError
from loggers.events import Config, Event, Image, Resume, Scalars, Status


def start_live(arguments: dict[str, Any]) -> Any:
    try:
        return importlib.import_module("dvclive").Live(**arguments)
    except TypeError as error:
        raise BlockedError(f"{error}; fix the arguments for dvclive.Live") from error


def checked_name(tag: str) -> str:
    """DVCLive makes a path of a tag, and a column of its last part."""
    parts = tag.split("/")
    if parts[-1] == "step" or any(p in ("", ".", "..") or "\0" in p or len(p.encode()) > 250 for p in parts):
        raise RejectedError(f"DVCLive cannot name a file and a column after {tag!r}; rename it")
    return tag


class DvcliveBackend(Backend, kw_only=True):
    dir: str = "dvclive"
    """Holds one run: as in DVCLive itself, a new run clears it."""
    live_kwargs: dict[str, Any] = {}
    """For `dvclive.Live`."""

    requires: ClassVar = ("dvclive",)
    holds: ClassVar = (Image,)

    def resolve(self) -> Self:
        return replace(self, dir=os.path.abspath(self.dir))

    def open(self, context: Context) -> None:
        self._state = context.state
        self._live = self._start()
        self._metrics = Path(self._live.plots_dir, "metrics")
        self._state.setdefault("sizes", self._sizes())

    def _start(self) -> Any:
        resume = "sizes" in self._state or self.live_kwargs.get("resume", False)
        return start_live(self.live_kwargs | {"dir": self.dir, "resume": resume})

    def write(self, events: Sequence[Event]) -> None:
        self._undo_unconfirmed()
        for event in events:
            match event:
                case Scalars():
                    self._write_row(event)
                case Image():
                    self._live.log_image(f"{checked_name(event.tag)}/{event.step}.png", event.file)
                case Config():
                    self._state["config"] = merge_configs(self._state.get("config", {}), event.values)
                    self._live.log_params(self._state["config"])
                case Resume():
                    self._drop_after(event.step)
        self._live.make_summary()
        self._state["sizes"] = self._sizes()

    def close(self, status: Status) -> None:
        self._undo_unconfirmed()
        self._live.end()

    def _write_row(self, row: Scalars) -> None:
        self._live.step = row.step
        for tag, value in row.by_tag().items():
            # The summary is a tree, where a name cannot be both a value and a branch.
            path = self._metrics / checked_name(tag)
            if path.is_dir() or any(
                Path(f"{above}.tsv").exists() for above in path.parents[: tag.count("/")]
            ):
                raise RejectedError(f"DVCLive cannot hold {tag!r} beside a name that it extends or shortens")
            if self._state.get("kept", {}).get(f"{tag}.tsv") != row.step:
                self._live.log_metric(tag, value)
            if row.between_steps and tag not in row.schedule:
                self._state.setdefault("shown_later", {})[f"{tag}.tsv"] = 1

    def _sizes(self) -> dict[str, int]:
        files = (file for file in self._metrics.rglob("*.tsv") if file.is_file())
        return {str(file.relative_to(self._metrics)): file.stat().st_size for file in files}

    def _undo_unconfirmed(self) -> None:
        for name, size in self._sizes().items():
            if name not in self._state["sizes"]:
                (self._metrics / name).unlink()
            elif size > self._state["sizes"][name]:
                os.truncate(self._metrics / name, self._state["sizes"][name])

    def _drop_after(self, step: int) -> None:
        """A validation of `step` itself is shown one step later. It stays, and is not written a second time."""
        kept = self._state["kept"] = {}
        for name in self._sizes():
            last = step + self._state.get("shown_later", {}).get(name, 0)
            with (self._metrics / name).open("r+b") as file:
                size = len(file.readline())
                for line in file:
                    if not line.endswith(b"\n") or (at := int(line.split(b"\t")[-2])) > last:
                        break
                    size, kept[name] = size + len(line), at
                file.truncate(size)


class InlineDvcliveBackend(DvcliveBackend):
    """Writes to the `Live` that `DvcliveLoggerHook` holds, and will end."""

    def _start(self) -> Any:
        return self.sdk_from_hook()

    def _undo_unconfirmed(self) -> None:
        """No batch is repeated inline, and what else is in the files is the user's."""

    def close(self, status: Status) -> None: ...
