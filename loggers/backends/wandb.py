"""Weights & Biases.

The SDK confirms nothing before `finish()`, and drops a row whose step it has seen. So its step is our event
number, with `iteration` and `epoch` as the axes: a replay is then dropped by the server's own count, and no
validation row is. Offline, an unfinished run folder is discarded and written again.
"""

from __future__ import annotations

import json
import os
import shutil
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from loggers._util.jsonable import merge_configs, to_plain
from loggers._util.notices import describe
from loggers._util.secrets import redact
from loggers.backends.base import Backend, CheckpointPolicy, Context
from loggers.errors import ArgumentError, BlockedError, RejectedError
from loggers.events import (
    Artifact,
    Checkpoint,
    Config,
    Event,
    Gap,
    Histogram,
    Image,
    Keyed,
    Resume,
    Scalars,
    Status,
    Text,
)

EXIT_CODE = {"finished": 0, "failed": 1, "interrupted": 255, "killed": 137}
SUMMARIES = ("min", "max", "mean", "first", "last", "none", "copy")
_PROBE_SECONDS = 5.0
_UPLOAD_TRIES = 3
_MAX_IMAGE_NAME_BYTES = 200
# The SDK would describe the courier's console, command line and resources as if they were the trainer's.
_SETTINGS = {
    "console": "off",
    "silent": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "init_timeout": 20,
}


def init_or_go_offline(wandb: Any, arguments: Mapping[str, Any], notify: Callable[[str], None]) -> Any:
    try:
        return wandb.init(**arguments)
    except Exception as error:
        if type(error).__name__ != "UsageError" or "api key" not in str(error).lower().replace("_", " "):
            raise
    notify("there is no API key, so the run is kept offline. Upload it later with `wandb sync`")
    return wandb.init(**{**arguments, "mode": "offline"})


def log_checkpoint(wandb: Any, run: Any, checkpoint: Checkpoint) -> Any:
    metadata = {"step": checkpoint.step, "epoch": checkpoint.epoch, "sha256": checkpoint.sha256}
    artifact = wandb.Artifact(
        f"checkpoint-{run.id}", type="model", metadata=metadata | {"size": checkpoint.size}
    )
    _add(artifact, Path(checkpoint.file))
    return run.log_artifact(artifact, aliases=[*checkpoint.tags, f"step-{checkpoint.step}"])


def without_references(value: Any) -> Any:
    """Quotes references to artifacts in a config. The SDK would look them up, with our key, at any host they name."""
    if isinstance(value, dict) and value.get("_type") != "artifactVersion":
        return {key: without_references(item) for key, item in value.items()}
    is_reference = isinstance(value, dict) or (
        isinstance(value, str) and value.startswith("wandb-artifact://")
    )
    return json.dumps(value) if is_reference else value


def _can_name_a_file(tag: str) -> bool:
    return "\0" not in tag and len(tag.encode()) <= _MAX_IMAGE_NAME_BYTES


def _add(artifact: Any, path: Path) -> None:
    (artifact.add_dir if path.is_dir() else artifact.add_file)(str(path), name=path.name, skip_cache=True)


class WandbBackend(Backend, kw_only=True):
    project: str | None = None
    entity: str | None = None
    init_kwargs: dict[str, Any] = {}
    """For `wandb.init`."""
    define_metric_cfg: dict[str, str] = {}
    """The summary of a tag, such as `{"val/acc": "max"}`."""
    checkpoints: CheckpointPolicy = "last"

    requires: ClassVar = ("wandb",)
    holds: ClassVar = (Text, Image, Histogram, Artifact, Checkpoint)
    portable: ClassVar = frozenset({"project", "define_metric_cfg"})
    environment: ClassVar = {"entity": "WANDB_ENTITY"}
    durable_on_close: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for tag, summary in self.define_metric_cfg.items():
            if not set(str(summary).split(",")) <= set(SUMMARIES):
                raise ArgumentError(f"define_metric_cfg[{tag!r}] must be one of {SUMMARIES}, not {summary!r}")

    def resolve(self) -> Self:
        arguments = dict(self.init_kwargs)
        if directory := arguments.get("dir") or os.environ.get("WANDB_DIR"):
            arguments["dir"] = os.path.abspath(directory)
        for name in arguments.keys() & {"config", "notes", "tags"}:
            arguments[name] = redact(to_plain(arguments[name]))
        project = arguments.pop("project", None) or self.project or os.environ.get("WANDB_PROJECT")
        entity = arguments.pop("entity", None) or self.entity or os.environ.get("WANDB_ENTITY")
        return replace(self, project=project, entity=entity, init_kwargs=arguments)

    def prepare(self) -> None:
        # If the trainer uses the SDK too, this names its helper process, which dies with the trainer.
        os.environ.pop("WANDB_SERVICE", None)

    def open(self, context: Context) -> None:
        import wandb

        self._wandb: Any = wandb
        self._context, self._state = context, context.state
        self._probed_at, self._upload_failures = time.monotonic(), 0
        if abandoned := vars(self).pop("_run", None):
            abandoned.finish(exit_code=1)
        arguments = self._arguments()
        self._folder = Path(arguments["dir"]) / "wandb"
        self._discard_unfinished(arguments["id"])
        notify = self._refuse_offline if self._state.get("online") else context.notify
        self._run = run = init_or_go_offline(wandb, arguments, notify)
        if run.offline and self._state.get("online"):
            self._refuse_offline("W&B is offline")
        if "first_step" not in self._state:  # a run that others began goes on after their last row
            self._state["first_step"] = int(run.summary.get("_step", -1)) + 1 if run.resumed else 0
        self._remember_run()
        run.define_metric("iteration", hidden=True)
        run.define_metric("*", step_metric="iteration")
        for tag, summary in self.define_metric_cfg.items():
            run.define_metric(tag, step_metric="iteration", summary=summary)

    def write(self, events: Sequence[Event]) -> None:
        if any(isinstance(event, Image) and not _can_name_a_file(event.tag) for event in events):
            raise RejectedError("W&B cannot name a file after it; give it a shorter, plainer name")
        self._probe()
        for event in events:
            if isinstance(event, Checkpoint | Artifact):
                self._upload(event)
                continue
            try:
                self._write(event)
            except Exception as error:  # the SDK's helper process has died; only a new one can go on
                raise BlockedError(describe(error)) from error

    def close(self, status: Status) -> None:
        run = vars(self).pop("_run")
        run.summary["hookline/status"] = status
        run.finish(exit_code=EXIT_CODE[status])
        self._state["finished"] = self._offline_folders(self._state["id"])

    def _remember_run(self) -> None:
        run = self._run
        entity, project = (str(name) if name else None for name in (run.entity, run.project))
        self._state.update(id=str(run.id), entity=entity, project=project)
        self._state["online"] = not (run.offline or run.disabled)

    def _arguments(self) -> dict[str, Any]:
        context = self._context
        arguments: dict[str, Any] = {
            "id": os.environ.get("WANDB_RUN_ID") or context.run_id,
            "name": os.environ.get("WANDB_NAME") or context.name,
            "dir": str(context.work_dir),
            "tags": [f"{key}:{value}"[:64] for key, value in context.tags.items()] or None,
            "project": self.project or self._state.get("project"),
            "entity": self.entity or self._state.get("entity"),
        }
        settings = _SETTINGS | dict(self.init_kwargs.get("settings") or {})
        return (
            arguments | self.init_kwargs | {"settings": settings, "resume": "allow", "reinit": "create_new"}
        )

    def _refuse_offline(self, reason: str) -> None:
        raise BlockedError(
            "this run began online and must go on online: run `wandb login`, and unset WANDB_MODE"
        )

    def _offline_folders(self, run_id: str) -> list[str]:
        return sorted(
            path.parent.name
            for path in self._folder.glob("offline-run-*/*.wandb")
            if path.stem == f"run-{run_id}"
        )

    def _discard_unfinished(self, run_id: str) -> None:
        folders = self._offline_folders(run_id)
        if "finished" not in self._state:  # folders from before our first try are never discarded
            self._state["finished"] = folders
            self._context.save_state()
        for name in set(folders).difference(self._state["finished"]):
            shutil.rmtree(self._folder / name)

    def _probe(self) -> None:
        """The SDK hides an outage behind a queue. Noticing it keeps the backlog in the journal, and warns."""
        if not self._state["online"] or time.monotonic() - self._probed_at < _PROBE_SECONDS:
            return
        try:
            urllib.request.urlopen(f"{self._run.settings.base_url}/healthz", timeout=10).close()
        except urllib.error.HTTPError as error:
            if error.code == 429 or error.code >= 500:
                raise
        except urllib.error.URLError as error:
            if not isinstance(error.reason, ssl.SSLError):  # the SDK has certificate settings of its own
                raise
        self._probed_at = time.monotonic()

    def _write(self, event: Event) -> None:
        row: dict[str, Any]
        match event:
            case Scalars():
                row = event.by_tag()
            case Text():
                row = {event.tag: event.text}
            case Image():
                row = {event.tag: self._wandb.Image(event.file)}
            case Histogram() if len(event.counts) <= self._wandb.Histogram.MAX_LENGTH:
                row = {event.tag: self._wandb.Histogram(np_histogram=(event.counts, event.edges))}
            case Histogram():
                return self._context.notify(f"{event.tag!r} has more bins than W&B takes")
            case Resume():
                row = {"hookline/resumed_after": event.step}
            case Gap():
                self._run.summary[f"hookline/gap_{event.seq}"] = event.describe()
                return None
            case Config():
                config = self._state["config"] = merge_configs(self._state.get("config", {}), event.values)
                changed = {key: config[key] for key in event.values}  # the SDK replaces a section whole
                self._run.config.update(without_references(changed), allow_val_change=True)
                return None
            case _:
                return None
        return self._log(row, event)

    def _log(self, row: dict[str, Any], event: Scalars | Keyed | Resume) -> None:
        row |= {
            "iteration": event.step,
            "_timestamp": event.time,
            "_runtime": event.time - self._context.started,
        }
        if (epoch := getattr(event, "epoch", None)) is not None:
            row["epoch"] = epoch
        self._run.log(row, step=self._state["first_step"] + event.seq, commit=True)

    def _wait_for(self, artifact: Any) -> None:
        if self._state["online"]:
            artifact.wait()

    def _upload(self, event: Checkpoint | Artifact) -> None:
        try:
            if isinstance(event, Checkpoint):
                logged = log_checkpoint(self._wandb, self._run, event)
            else:
                name = f"{event.kind}-{self._run.id}"
                artifact = self._wandb.Artifact(name, type=event.kind, metadata={"step": event.step})
                _add(artifact, Path(event.file))
                logged = self._run.log_artifact(artifact, aliases=[f"step-{event.step}"])
            self._wait_for(logged)
        except OSError:
            raise
        except Exception as error:
            self._probed_at = 0.0
            self._probe()
            self._upload_failures += 1
            if self._upload_failures % _UPLOAD_TRIES == 0:  # the server is up, and keeps saying no
                raise RejectedError(describe(error)) from error
            raise
