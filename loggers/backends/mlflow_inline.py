"""MLflow through its module-level calls, into the run that `MlflowLoggerHook` has started and will end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from loggers.backends.base import Context
from loggers.backends.mlflow import MlflowBackend
from loggers.events import Scalars, Status


class InlineMlflowBackend(MlflowBackend):
    def open(self, context: Context) -> None:
        self._mlflow, self._id, is_ours = self.sdk_from_hook()
        self._context, self._state, self._uploads_fail_since = context, context.state, 0.0
        self._client = self._mlflow.MlflowClient()
        self._state["run_id"] = str(self._id)
        if is_ours:
            self._set_tags({"mlflow.runName": context.name})
        self._describe_run()

    def _log_metrics(self, rows: list[tuple[Scalars, dict[str, float]]]) -> None:
        # The active run differs from thread to thread, and the user may have started a nested one.
        active = self._mlflow.active_run()
        target = {} if active and active.info.run_id == self._id else {"run_id": self._id}
        for row, values in rows:
            self._mlflow.log_metrics(values, step=row.step, **target)

    def _log_texts(self, tags: dict[str, str], params: dict[str, str]) -> None:
        entities = self._mlflow.entities
        self._client.log_batch(
            self._id,
            tags=[entities.RunTag(*pair) for pair in tags.items()],
            params=[entities.Param(*pair) for pair in params.items()],
            synchronous=True,
        )

    @contextlib.contextmanager
    def _time_to_upload(self, path: Path) -> Iterator[None]:
        yield  # the trainer's environment is the user's

    def _end_run(self, status: Status) -> None: ...
