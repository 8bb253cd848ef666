"""A checkpoint among an MLflow run's artifacts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from loggers.backends.mlflow import MlflowBackend
from loggers.errors import require
from loggers.pull.remote import RemoteCheckpoint, alias_of, defaults_in_environment, not_among
from loggers.store import layout
from loggers.store.download import CheckpointNotFoundError, Which, relative_path

_TAG = "hookline.checkpoint."
_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # the default waits four minutes for a dead server
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


class _Entry(msgspec.Struct):
    path: str
    step: int
    size: int
    sha256: layout.Sha256


def find_in_mlflow(backend: MlflowBackend, state: Mapping[str, Any], which: Which) -> RemoteCheckpoint:
    require("mlflow", "pulling from MLflow")
    if not (run_id := state.get("run_id")):
        raise CheckpointNotFoundError("the run has not reached MLflow yet. Send it with `hookline sync`.")
    from mlflow import MlflowClient

    with defaults_in_environment(_SETTINGS):
        client = MlflowClient(backend.tracking_uri)
        tags = client.get_run(run_id).data.tags
        held = {name.removeprefix(_TAG): value for name, value in tags.items() if name.startswith(_TAG)}
        if alias_of(which) not in held:
            raise not_among(held, which, f"MLflow's run {run_id}")
        entry = layout.decode(held[alias_of(which)].encode(), _Entry, f"MLflow's tag {_TAG}{alias_of(which)}")
        path = relative_path(entry.path)
        is_folder = bool(client.list_artifacts(run_id, entry.path))

    def fetch(draft: Path) -> None:
        with defaults_in_environment(_SETTINGS):
            (scratch := draft.with_name("mlflow")).mkdir()
            os.replace(client.download_artifacts(run_id, entry.path, str(scratch)), draft)

    return RemoteCheckpoint(path.name, entry.step, entry.size, entry.sha256, is_folder, fetch)
