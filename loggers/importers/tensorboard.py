"""TensorBoard event files. Those of one folder are one run, unless a later one starts all over again."""

from __future__ import annotations

import hashlib
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams import plugin_data_pb2
from tensorboard.util import tensor_util

from loggers.backends.tensorboard import BETWEEN_STEPS
from loggers.backends.tfevents import read_records
from loggers.errors import FormatError
from loggers.events import Image, Scalars, Status, Text
from loggers.importers.draft import MAX_STEP, Draft, check_size, telling_name
from loggers.importers.rows import mode_name

MAX_FILE_BYTES = 1 << 30
_MODE = r"(?P<mode>train(?:ing)?|val(?:id(?:ation)?)?|eval|test|system)"
_MODE_FIRST = re.compile(rf"{_MODE}[/_](?P<name>.+)", re.IGNORECASE | re.DOTALL)
_MODE_LAST = re.compile(rf"(?P<name>.+)/{_MODE}", re.IGNORECASE | re.DOTALL)
_SCHEDULE = re.compile(r"(?:train/)?(lr|learning_rate|momentum)(/.+)?", re.IGNORECASE)
_LIGHTNING = re.compile(r"lr-(.+?)(-momentum|-weight_decay)?")
Place = tuple[str | None, str]
"""A mode and a name. A schedule has no mode."""


@dataclass(frozen=True)
class _Picture:
    png: bytes
    width: int
    height: int


@dataclass
class _Log:
    path: Path
    started: float = 0.0
    points: dict[str, dict[int, tuple[float, Any]]] = field(default_factory=lambda: defaultdict(dict))
    """By tag and step: the time, and a number, a text or a picture."""
    purged_from: int | None = None
    late_step: int | None = None
    """Where the newest validation of the step before is shown."""
    config: dict[str, Any] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    torn: str = ""

    def purge(self, step: int, tags: Iterable[str]) -> None:
        for tag in tags:
            self.points[tag] = {at: point for at, point in self.points[tag].items() if at < step}


def read_tensorboard(paths: Sequence[Path]) -> list[Draft]:
    runs: list[_Log] = []
    for log in sorted(map(_read_file, paths), key=lambda log: log.started):
        if runs and not _starts_again(runs[-1], log):
            _continue(runs[-1], log)
        else:
            runs.append(log)
    return [_draft(run) for run in runs]


def _read_file(path: Path) -> _Log:
    log = _Log(path)
    plugins: dict[str, str] = {}  # only a tag's first value names its plugin
    for number, record in read_records(path, check_size(path, MAX_FILE_BYTES)):
        if record is None and number == 1:
            raise FormatError(f"{path}, record 1: it is no TensorBoard event file, or is cut short")
        if record is None:
            log.torn = f"record {number} of {path.name} is cut short, and was left out"
            break
        try:
            _add_event(log, event_pb2.Event.FromString(record), plugins)
        except Exception as error:  # protobuf and tensorboard raise errors of many kinds
            raise FormatError(f"{path}, record {number}: it is no valid event ({error})") from error
    return log


def _add_event(log: _Log, event: Any, plugins: dict[str, str]) -> None:
    log.started = log.started or event.wall_time
    if event.HasField("session_log") and event.session_log.status == event_pb2.SessionLog.START:
        log.purge(event.step, list(log.points))
        log.purged_from = min(event.step, MAX_STEP if log.purged_from is None else log.purged_from)
    if event.HasField("graph_def"):
        log.left_out["graph"] += 1
    if is_late := any(value.metadata.summary_description == BETWEEN_STEPS for value in event.summary.value):
        log.late_step = event.step
    step = event.step - (is_late or _is_rate_of_validation(log, event))
    for value in event.summary.value:
        plugin = plugins.setdefault(value.tag, value.metadata.plugin_data.plugin_name)
        if plugin == "hparams":
            log.config |= _hyperparameters(value.metadata.plugin_data.content)
        elif plugin == "custom_scalars":
            continue  # a layout, not data
        elif (content := _content(value, plugin)) is None:
            log.left_out[plugin or value.WhichOneof("value") or "empty"] += 1
        elif not 0 <= step < MAX_STEP:
            raise ValueError(f"{value.tag!r} has the step {step}")
        else:
            tag = value.tag.removesuffix("/text_summary") if isinstance(content, str) else value.tag
            log.points[tag][step] = event.wall_time, content


def _is_rate_of_validation(log: _Log, event: Any) -> bool:
    """Our backend follows a late validation with a record of the LR that the step before had used."""
    return event.step == log.late_step and all(
        _SCHEDULE.fullmatch(value.tag)
        and log.points.get(value.tag, {}).get(event.step - 1, (0, value.simple_value))[1]
        == value.simple_value
        for value in event.summary.value
    )


def _content(value: Any, plugin: str) -> float | str | _Picture | None:
    kind = value.WhichOneof("value")
    if kind == "simple_value":
        return float(value.simple_value)
    if kind == "image" and value.image.encoded_image_string.startswith(b"\x89PNG"):
        return _Picture(value.image.encoded_image_string, value.image.width, value.image.height)
    if kind == "tensor" and plugin == "text":
        return textwrap.dedent("\n".join(text.decode(errors="replace") for text in value.tensor.string_val))
    if kind == "tensor" and plugin in ("scalars", "") and not value.tensor.string_val:
        is_scalar = all(dimension.size == 1 for dimension in value.tensor.tensor_shape.dim)
        return float(tensor_util.make_ndarray(value.tensor).item()) if is_scalar else None
    return None


def _hyperparameters(content: bytes) -> dict[str, Any]:
    given = plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info.hparams
    kinds = {name: given[name].WhichOneof("kind") for name in sorted(given)}
    plain = ("number_value", "string_value", "bool_value")
    return {name: getattr(given[name], kind) for name, kind in kinds.items() if kind in plain}


def _starts_again(run: _Log, later: _Log) -> bool:
    shared = [tag for tag, points in later.points.items() if points and len(run.points.get(tag, ())) > 1]
    return bool(shared) and all(min(later.points[tag]) <= min(run.points[tag]) for tag in shared)


def _continue(run: _Log, later: _Log) -> None:
    if later.purged_from is not None:
        run.purge(later.purged_from, list(run.points))
    for tag, points in later.points.items():
        if points:  # a resume that did not purge abandons the tail just the same
            run.purge(min(points), [tag])
            run.points[tag] |= points
    run.config |= later.config
    run.left_out += later.left_out
    run.torn = later.torn or run.torn


def _places(tags: Sequence[str]) -> dict[str, Place]:
    """Our names for other tools' tags. Where two would merge, the foreign one goes under `other/`."""
    optimizers = {match[1].partition("/")[0] for tag in tags if (match := _LIGHTNING.fullmatch(tag))}
    wishes = {tag: _wish(tag, several_optimizers=len(optimizers) > 1) for tag in tags}
    places: dict[str, Place] = {}
    taken: set[Place] = set()
    for tag in sorted(tags, key=lambda tag: tag != "/".join(filter(None, wishes[tag]))):
        place = wishes[tag] if wishes[tag] not in taken else ("other", tag)
        places[tag] = place
        taken.add(place)
    return places


def _wish(tag: str, several_optimizers: bool) -> Place:
    if match := _SCHEDULE.fullmatch(tag):
        return None, ("momentum" if match[1].lower() == "momentum" else "learning_rate") + (match[2] or "")
    if (match := _LIGHTNING.fullmatch(tag)) and match[2] != "-weight_decay":
        group = match[1] if several_optimizers else match[1].partition("/")[2]
        return None, ("momentum" if match[2] else "learning_rate") + (f"/{group}" if group else "")
    if match := _MODE_FIRST.fullmatch(tag) or _MODE_LAST.fullmatch(tag):
        return mode_name(match["mode"]), match["name"]
    return "train", tag


def _draft(log: _Log) -> Draft:
    draft = Draft(log.path, telling_name(log.path.parent), log.started, has_clock=True, config=log.config)
    for _, status in sorted(log.points.pop("hookline/status", {}).values(), key=lambda point: point[0]):
        draft.status = status if status in get_args(Status) and status != "running" else draft.status
    rows: dict[tuple[int, str], Scalars] = {}
    others: list[Text | Image] = []
    for tag, (mode, name) in _places(sorted(log.points)).items():
        for step, (time, content) in log.points[tag].items():
            at: dict[str, Any] = {"time": time, "mode": mode or "train", "step": step}
            if isinstance(content, float):
                row = rows.get((step, at["mode"])) or rows.setdefault((step, at["mode"]), Scalars(**at))
                (row.values if mode else row.schedule)[name] = content
                row.time = min(row.time, time)
            elif isinstance(content, str):
                others.append(Text(**at, name=name, text=content))
            else:
                file = f"media/{hashlib.sha256(content.png).hexdigest()[:24]}/image.png"
                draft.files[file] = content.png
                others.append(Image(**at, name=name, file=file, width=content.width, height=content.height))
    ordered: list[Scalars | Text | Image] = [*rows.values(), *others]
    draft.events += sorted(ordered, key=lambda event: (event.step, event.mode != "train"))
    draft.started = min([log.started, *(event.time for event in ordered)])
    if log.torn:
        draft.notes.append(log.torn)
    if log.left_out:
        counts = ", ".join(f"{kind}: {count}" for kind, count in sorted(log.left_out.items()))
        draft.notes.append(
            f"only scalars, text, PNG images and hyperparameters are imported. Left out: {counts}"
        )
    return draft
