"""MLflow, through `MlflowClient`. Its SQL stores keep a repeated point once, as long as its timestamp is the same."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from loggers._util.digest import size_of
from loggers._util.jsonable import merge_configs, to_plain
from loggers._util.notices import describe
from loggers._util.secrets import redact
from loggers.backends.base import Backend, CheckpointPolicy, Context, upload_seconds
from loggers.backends.mlflow_names import (
    MAX_PARAM,
    MAX_TAG,
    announced_name,
    legal_file_name,
    legal_name,
    legal_texts,
)
from loggers.errors import BlockedError, RejectedError, UploadError
from loggers.events import Artifact, Checkpoint, Config, Event, Gap, Image, Resume, Scalars, Status, Text

STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "killed": "KILLED"}
_ID_TAG = "hookline.run"
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# Without it, MLflow's pages open the experiment in their view for LLM traces.
_TRAINING_EXPERIMENT = {"mlflow.experimentKind": "custom_model_development"}
_ARTIFACT_PATIENCE_SECONDS = 20.0
_SQLITE = "sqlite:///"


def checkpoint_tags(name: str, step: int, sha256: str, size: int, tags: Sequence[str]) -> dict[str, str]:
    """MLflow lists no checksums, so run tags say where each checkpoint is and what it must hash to."""
    entry = json.dumps({"path": f"checkpoints/{step}/{name}", "step": step, "sha256": sha256, "size": size})
    return {f"hookline.checkpoint.{tag}": entry for tag in (*tags, f"step-{step}")}


class MlflowBackend(Backend, kw_only=True):
    tracking_uri: str | None = None
    """By default what `mlflow.set_tracking_uri` or `MLFLOW_TRACKING_URI` says, or `mlflow.db` here."""
    exp_name: str | None = None
    experiment_id: str | None = None
    run_id: str | None = None
    """A run to join and never end. By default the one that is active in the training process, if any."""
    tags: dict[str, Any] = {}
    params: dict[str, Any] = {}
    checkpoints: CheckpointPolicy = "last"

    requires: ClassVar = ("mlflow",)
    holds: ClassVar = (Text, Image, Artifact, Checkpoint)
    portable: ClassVar = frozenset({"exp_name", "tags", "params"})
    environment: ClassVar = {"tracking_uri": "MLFLOW_TRACKING_URI"}

    def resolve(self) -> Self:
        mlflow = sys.modules.get("mlflow")  # importing it here would cost the trainer seconds
        uri = mlflow.get_tracking_uri() if mlflow else os.environ.get("MLFLOW_TRACKING_URI")
        active = mlflow.active_run() if mlflow and self.tracking_uri in (None, uri) else None
        uri = self.tracking_uri or uri or f"{_SQLITE}mlflow.db"
        if uri.startswith(_SQLITE):
            uri = _SQLITE + os.path.abspath(uri.removeprefix(_SQLITE))
        exp_name = self.exp_name or (None if self.experiment_id else os.environ.get("MLFLOW_EXPERIMENT_NAME"))
        return replace(
            self,
            tracking_uri=uri,
            exp_name=exp_name,
            experiment_id=self.experiment_id
            or (None if exp_name else os.environ.get("MLFLOW_EXPERIMENT_ID")),
            run_id=self.run_id or (active.info.run_id if active else None),
            tags=redact(to_plain(self.tags)),
            params=redact(to_plain(self.params)),
        )

    def prepare(self) -> None:
        if (self.tracking_uri or "").startswith(_SQLITE):
            from mlflow import MlflowClient

            MlflowClient(self.tracking_uri)  # makes a new database's tables, which takes seconds

    def open(self, context: Context) -> None:
        # By default one call to a dead server retries for four minutes. Retrying is the courier's job.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        self._timeout = int(os.environ.setdefault(_TIMEOUT, "20"))
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        self._context, self._state = context, context.state
        self._uploads_fail_since = 0.0
        self._client = MlflowClient(self.tracking_uri)
        with _translated(BlockedError):
            info = self._find_or_create_run().info
            self._id = self._state["run_id"] = info.run_id
            self._experiment = info.experiment_id
            if info.lifecycle_stage == "deleted":
                raise BlockedError(f"run {self._id} was deleted in MLflow; restore it there")
            if info.status != "RUNNING" and not self.run_id:
                self._client.update_run(self._id, "RUNNING")
            self._describe_run()

    def _describe_run(self) -> None:
        self._set_tags({**self._context.tags, **self.tags, _ID_TAG: self._context.run_id})
        self._set_params(self.params)

    def write(self, events: Sequence[Event]) -> None:
        try:
            with _translated(RejectedError):
                self._log_metrics(
                    [(row, self._metrics_of(row)) for row in events if isinstance(row, Scalars)]
                )
                for event in events:
                    if not isinstance(event, Scalars):
                        self._write_other(event)
        except RejectedError as error:
            # A deleted run refuses everything with the code of a bad value.
            if self._client.get_run(self._id).info.lifecycle_stage == "deleted":
                raise BlockedError(f"run {self._id} was deleted in MLflow; restore it there") from error
            raise
        self._state["time"] = events[-1].time

    def close(self, status: Status) -> None:
        with _translated(BlockedError):
            self._set_tags({"hookline.status": status})
            self._end_run(status)
        try:
            self._upload_config()
        except Exception as error:
            self._context.notify(f"config.json could not be uploaded ({describe(error)})")

    def _end_run(self, status: Status) -> None:
        if not self.run_id:
            ended = int(self._state.get("time", self._context.started) * 1000)
            self._client.set_terminated(self._id, STATUS[status], ended)
        if self._state.get("creations", 0) > 1:
            # A request that timed out may still have created a run, after we had looked for one.
            for twin in self._runs_with_our_id(self._experiment):
                if twin.info.run_id != self._id and not twin.data.metrics:
                    self._client.delete_run(twin.info.run_id)

    def _find_or_create_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        context = self._context
        if self.run_id:
            return self._client.get_run(self.run_id)
        if known := self._state.get("run_id"):
            try:
                run = self._client.get_run(known)
                if run.data.tags.get(_ID_TAG) == context.run_id:
                    return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
            context.notify(f"this server has no run {known}, so the rest goes to a new one")
        experiment = self._find_or_create_experiment()
        if found := self._runs_with_our_id(experiment):
            return found[0]
        self._state["creations"] = self._state.get("creations", 0) + 1
        context.save_state()
        started = int(context.started * 1000)
        return self._client.create_run(experiment, started, {_ID_TAG: context.run_id}, context.name)

    def _find_or_create_experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if not self.exp_name:
            return self.experiment_id or "0"
        if experiment := self._client.get_experiment_by_name(self.exp_name):
            return str(experiment.experiment_id)
        location = None
        if (uri := self.tracking_uri or "").startswith(_SQLITE):  # beside the database, wherever we run
            location = str(Path(uri.removeprefix(_SQLITE)).parent / "mlruns")
        try:
            return str(self._client.create_experiment(self.exp_name, location, _TRAINING_EXPERIMENT))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            return self._find_or_create_experiment()

    def _runs_with_our_id(self, experiment: str) -> list[Any]:
        # A run id holds only letters, digits and `_.-`, so it cannot change the query.
        return list(self._client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{self._context.run_id}'"))

    def _metrics_of(self, row: Scalars) -> dict[str, float]:
        tags = row.by_tag()
        is_validation = row.mode == "val" and row.values
        if is_validation and row.epoch is not None and self._state.get("epoch_step") != row.step:
            tags["epoch"], self._state["epoch_step"] = row.epoch, row.step
        return {announced_name(tag, self._context.notify): value for tag, value in tags.items()}

    def _log_metrics(self, rows: list[tuple[Scalars, dict[str, float]]]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(row.time * 1000), row.step)
            for row, values in rows
            for name, value in values.items()
        ]
        if metrics:
            self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def _write_other(self, event: Event) -> None:
        match event:
            case Config():
                self._write_config(event.values)
            case Resume():
                self._set_tags({f"hookline.resumed.{self._context.attempt}": f"after step {event.step}"})
            case Gap():
                self._set_tags({f"hookline.gap.{event.seq}": event.describe()})
            case Text() | Image() | Artifact() | Checkpoint():
                with self._uploading(can_give_up=not isinstance(event, Checkpoint)):
                    self._write_artifact(event)

    @contextlib.contextmanager
    def _uploading(self, *, can_give_up: bool) -> Iterator[None]:
        """An artifact store that is broken, beside a server that works, must not hold up the metrics for ever."""
        try:
            yield
        except Exception as error:
            self._client.get_run(self._id)
            reason = f"the artifact store does not work ({describe(error)})"
            if _is_permanent(error):
                raise RejectedError(reason) from error
            if not can_give_up:
                raise UploadError(reason) from error
            self._uploads_fail_since = self._uploads_fail_since or time.monotonic()
            if time.monotonic() - self._uploads_fail_since > _ARTIFACT_PATIENCE_SECONDS:
                raise RejectedError(reason) from error
            raise
        self._uploads_fail_since = 0.0

    def _write_artifact(self, event: Text | Image | Artifact | Checkpoint) -> None:
        match event:
            case Text():
                self._client.log_text(self._id, event.text, f"text/{legal_name(event.tag)}/{event.step}.txt")
            case Image():
                self._upload(Path(event.file), f"images/{legal_name(event.tag)}/{event.step}")
            case Artifact():
                self._upload(Path(event.file), None if event.kind == "model" else f"files/{event.step}")
            case Checkpoint():
                name = self._upload(Path(event.file), f"checkpoints/{event.step}")
                self._set_tags(checkpoint_tags(name, event.step, event.sha256, event.size, event.tags))

    def _write_config(self, values: dict[str, Any]) -> None:
        self._set_params(values)
        self._state["config"] = merge_configs(self._state.get("config", {}), values)
        self._state["config_is_owed"] = True
        # A broken artifact store must not hold up the metrics. `close` tries again, and reports.
        with contextlib.suppress(Exception):
            self._upload_config()

    def _upload_config(self) -> None:
        if self._state.get("config_is_owed"):
            self._client.log_dict(self._id, self._state["config"], "config.json")
            self._state["config_is_owed"] = False

    def _upload(self, path: Path, folder: str | None) -> str:
        """Returns the name that it has in MLflow."""
        if (name := legal_file_name(path.name)) != path.name:
            self._context.notify(f"MLflow cannot keep the file name {path.name!r}, so it is {name!r} there")
            with tempfile.TemporaryDirectory() as scratch:
                (renamed := Path(scratch, name)).symlink_to(path)
                return self._upload(renamed, folder)
        with self._time_to_upload(path):
            if path.is_dir():
                self._client.log_artifacts(
                    self._id, str(path), f"{folder}/{path.name}" if folder else path.name
                )
            else:
                self._client.log_artifact(self._id, str(path), folder)
        return name

    @contextlib.contextmanager
    def _time_to_upload(self, path: Path) -> Iterator[None]:
        # The server answers only once the file is in its own store. The client has no argument for this.
        os.environ[_TIMEOUT] = str(self._timeout + round(upload_seconds(size_of(path))))
        try:
            yield
        finally:
            os.environ[_TIMEOUT] = str(self._timeout)

    def _set_tags(self, values: Mapping[str, Any]) -> None:
        self._log_texts(tags=legal_texts(values, MAX_TAG, self._context.notify), params={})

    def _set_params(self, values: Mapping[str, Any]) -> None:
        if not (params := legal_texts(values, MAX_PARAM, self._context.notify)):
            return
        held = self._client.get_run(self._id).data.params
        if fresh := {name: text for name, text in params.items() if name not in held}:
            self._log_texts(tags={}, params=fresh)
        if changed := {name: text for name, text in params.items() if held.get(name, text) != text}:
            self._context.notify(
                f"params cannot change, so tags hookline.changed.* hold the new {list(changed)}"
            )
            self._set_tags({f"hookline.changed.{name}": text for name, text in changed.items()})

    def _log_texts(self, tags: dict[str, str], params: dict[str, str]) -> None:
        from mlflow.entities import Param, RunTag

        self._client.log_batch(
            self._id,
            tags=[RunTag(*pair) for pair in tags.items()],
            params=[Param(*pair) for pair in params.items()],
            synchronous=True,
        )


def _http_status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_permanent(error: Exception) -> bool:
    """Whether an upload that failed with this error would fail the same way again."""
    return (
        isinstance(error, PermissionError | NotADirectoryError | ImportError)
        or type(error).__name__ == "NoCredentialsError"
        or _http_status(error) in (400, 403, 413)
        or getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE"
    )


@contextlib.contextmanager
def _translated(when_invalid: type[Exception]) -> Iterator[None]:
    """Tell MLflow's permanent errors from those that may pass."""
    try:
        yield
    except Exception as error:
        code = getattr(error, "error_code", None)
        if code == "INVALID_PARAMETER_VALUE" or _http_status(error) == 413 or "error code 413 " in str(error):
            raise when_invalid(str(error)) from error
        if code in (
            "RESOURCE_DOES_NOT_EXIST",
            "PERMISSION_DENIED",
            "UNAUTHENTICATED",
            "CUSTOMER_UNAUTHORIZED",
        ):
            raise BlockedError(str(error)) from error
        raise
