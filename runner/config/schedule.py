"""The schedule that a training config describes."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from loggers.errors import ArgumentError
from runner.arguments import check, mapping
from runner.config.loading import ConfigReader
from runner.registry import OPTIMIZERS
from runner.schedules.preview import SchedulePreview, preview_schedule

ASSUMED_ITERS_PER_EPOCH = 1000

_SECTIONS = ("lr_config", "momentum_config", "optimizer", "runner")
_LENGTHS = {"max_epochs": "total_epochs", "max_iters": "total_iters"}
_WORDS = {"none": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def preview_config(
    path: str | os.PathLike[str], *, iters_per_epoch: int | None = None, points: int | None = 10_000
) -> SchedulePreview:
    """`preview_schedule` for a config file, which is executed if it is Python.

    It reads `lr_config`, `momentum_config`, `optimizer`, the run's length, and `iters_per_epoch`.
    """
    reader = ConfigReader()
    whole = reader.read(Path(path))
    wanted = (*_SECTIONS, *_LENGTHS, *_LENGTHS.values(), "iters_per_epoch")
    config = {key: _typed(whole[key]) for key in wanted if key in whole}
    try:
        check(
            "lr_config" in config or "momentum_config" in config,
            "it has no lr_config."
            + (" mmengine's param_scheduler is not read." if "param_scheduler" in whole else ""),
        )
        length = _length(config)
        iters_per_epoch = config.get("iters_per_epoch") if iters_per_epoch is None else iters_per_epoch
        is_assumed = iters_per_epoch is None and "max_epochs" in length
        lr, momentum = _base_values(mapping("optimizer", config.get("optimizer")))
        preview = preview_schedule(
            config.get("lr_config"),
            config.get("momentum_config"),
            lr=lr,
            momentum=momentum,
            iters_per_epoch=ASSUMED_ITERS_PER_EPOCH if is_assumed else iters_per_epoch,
            points=points,
            **length,
        )
    except (ArgumentError, OverflowError) as error:
        sections = [config[name] for name in _SECTIONS if isinstance(config.get(name), Mapping)]
        keys = {key for section in sections for key in section} | config.keys()
        named = [word for word in re.findall(r"\w+", str(error)) if word in keys]
        raise reader.error_at(
            [*sorted(named, key=_SECTIONS.__contains__), "lr_config"], str(error)
        ) from error
    if is_assumed:
        note = (
            f"An epoch is taken to be {ASSUMED_ITERS_PER_EPOCH} iterations. "
            "For the true shape, give --iters-per-epoch, or iters_per_epoch in the config."
        )
        return replace(preview, warnings=[note, *preview.warnings])
    return preview


def _typed(value: Any) -> Any:
    """Quoted numbers, and Python's `None` in YAML, as they were meant."""
    if isinstance(value, Mapping):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.strip()
    if _NUMBER.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _length(config: Mapping[str, Any]) -> dict[str, Any]:
    runner = mapping("runner", config.get("runner") or {})
    kind = str(runner.get("type", "")).lower()
    names = (
        ["max_epochs"] if "epochbased" in kind else ["max_iters"] if "iterbased" in kind else list(_LENGTHS)
    )
    for found in (
        {name: runner.get(name) for name in names},
        {name: config.get(_LENGTHS[name]) for name in names},
        {name: config.get(name) for name in names},
    ):
        if given := {name: value for name, value in found.items() if value is not None}:
            return given
    raise ArgumentError(f"it does not say how long the run is. Set {' or '.join(names)} in runner.")


def _base_values(optimizer: Mapping[str, Any]) -> tuple[Any, Any]:
    """(LR, momentum), with the defaults of torch's optimizer for those left out."""
    if optimizer and all(isinstance(value, Mapping) for value in optimizer.values()):
        pairs = {name: _base_values(value) for name, value in optimizer.items()}
        return {name: pair[0] for name, pair in pairs.items()}, {
            name: pair[1] for name, pair in pairs.items()
        }
    known = {name.lower(): OPTIMIZERS.get(name) for name in OPTIMIZERS}
    values = dict(optimizer)
    if (kind := known.get(str(optimizer.get("type")).lower())) is not None:
        parameters = inspect.signature(kind).parameters.values()
        values = {one.name: one.default for one in parameters if one.default is not one.empty} | values
    check("lr" in values, "the optimizer has no lr.")
    betas = values.get("betas", [None])
    check(isinstance(betas, list | tuple) and betas, f"betas must be a pair of numbers, not {betas!r}.")
    return values["lr"], values.get("momentum", betas[0])
