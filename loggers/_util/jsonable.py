"""Any config as plain JSON data."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import math
import os
from collections.abc import Mapping, Sequence, Set
from typing import Any

_MAX_DEPTH = 32
_MAX_ITEMS = 10_000


def clean(text: str) -> str:
    """Without the lone surrogates that undecodable file names bring and UTF-8 cannot hold."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def to_name(value: object) -> str:
    """An exact `str`. An enum member that is a string gives its value."""
    return clean(str.__str__(value) if isinstance(value, str) else str(value))


def spell_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, dict):
        return {key: spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(item) for item in value]
    return value


def to_plain(value: Any, _parents: tuple[int, ...] = ()) -> Any:
    """Containers become dicts and lists; what JSON cannot hold becomes its text."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if abs(value) < 2**63 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else spell_non_finite(value)
    if isinstance(value, str | bytes | os.PathLike):
        return clean(str.__str__(os.fsdecode(value)))
    if id(value) in _parents or len(_parents) >= _MAX_DEPTH:
        return "<nested too deeply>"
    parents, value = (*_parents, id(value)), _unwrap(value)
    if isinstance(value, Mapping):
        return {clean(str(key)): _plain_item(value, key, parents) for key in value}
    if isinstance(value, int | float | str):
        return to_plain(value)
    if isinstance(value, Sequence | Set) and len(value) <= _MAX_ITEMS:
        items = [to_plain(item, parents) for item in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    return clean(str(value))


def _plain_item(mapping: Mapping[Any, Any], key: Any, parents: tuple[int, ...]) -> Any:
    try:
        return to_plain(mapping[key], parents)
    except Exception as error:  # a lazy config, such as OmegaConf's `???`, fails only when it is read
        return f"<unreadable: {type(error).__name__}>"


def _unwrap(value: Any) -> Any:
    if isinstance(value, type):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace) or type(value).__name__ == "SimpleNamespace":
        return vars(value)
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= _MAX_ITEMS:
        return value.tolist()
    for method in ("model_dump", "to_dict"):
        if not isinstance(value, Mapping) and callable(getattr(value, method, None)):
            return getattr(value, method)()
    return value


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys joined by dots. Where `a.b` meets `a: {b}`, the later one gains a `_`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, Mapping) and value
        for name, item in (flatten(value, f"{prefix}{key}.") if is_nested else {prefix + key: value}).items():
            while name in flat:
                name += "_"
            flat[name] = item
    return flat
