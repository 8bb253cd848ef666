"""ClearML. The SDK sends in the background and confirms nothing, so only a closed task counts as delivered.

A server keeps one value per tag and step. Offline, an unfinished session is discarded and written again.
"""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from typing import Any, ClassVar

from loggers.backends.base import Backend, Context
from loggers.errors import RejectedError
from loggers.events import Config, Event, Scalars, Status, Text
from loggers.plain import flatten

# The SDK would describe the courier's console, arguments and repository as if they were the trainer's.
_DETACHED = {
    "auto_connect_arg_parser": False,
    "auto_connect_frameworks": {"detect_repository": False},
    "auto_connect_streams": False,
    "auto_resource_monitoring": False,
    "reuse_last_task_id": False,
}


def continuing(task_id: str | None, is_offline: bool) -> dict[str, Any]:
    """Arguments of `Task.init`. The 0 is an offset for steps; True would shift them all."""
    return {"reuse_last_task_id": task_id, "continue_last_task": 0} if task_id and not is_offline else {}


def end_task(task: Any, status: Status) -> None:
    task.set_parameter("hookline/status", status)
    task.close()
    if status == "failed":
        task.mark_failed(status_reason=status, force=True)
    elif status != "finished":
        task.mark_stopped(status_message=status, force=True)


class ClearMLBackend(Backend, kw_only=True):
    init_kwargs: dict[str, Any] = {}
    """For `clearml.Task.init`."""

    requires: ClassVar = ("clearml",)
    holds: ClassVar = (Text,)
    durable_on_close: ClassVar = True

    def open(self, context: Context) -> None:
        from clearml import Task

        self._state = state = context.state
        if abandoned := vars(self).pop("_task", None):
            abandoned.close()
        if unfinished := state.pop("unfinished", None):
            shutil.rmtree(unfinished, ignore_errors=True)
        arguments = {"project_name": "hookline", "task_name": context.name} | _DETACHED | self.init_kwargs
        self._task = task = Task.init(**arguments | continuing(state.get("id"), Task.is_offline()))
        if Task.is_offline():
            state["unfinished"] = str(task.get_offline_mode_folder())
        else:
            state["id"] = task.id
        task.set_parameter("hookline/run", context.run_id)

    def write(self, events: Sequence[Event]) -> None:
        rows = [event for event in events if isinstance(event, Scalars)]
        if not all(math.isfinite(value) for row in rows for value in row.by_tag().values()):
            raise RejectedError("ClearML would show NaN and infinity as 0")
        logger = self._task.get_logger()
        for event in events:
            match event:
                case Scalars():
                    for tag, value in event.by_tag().items():
                        logger.report_scalar(tag, tag, value, event.step)
                case Text():
                    logger.report_text(f"{event.tag} at step {event.step}: {event.text}", print_console=False)
                case Config():
                    self._task.update_parameters(
                        {f"General/{k}": v for k, v in flatten(event.values).items()}
                    )

    def close(self, status: Status) -> None:
        end_task(vars(self).pop("_task"), status)
        self._state.pop("unfinished", None)
