"""Reducing a checkpoint to what `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import dataclasses
import os
import warnings
from argparse import Namespace
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

_SAFE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})


def _plain(value: Any, other: Callable[[Any], Any], on_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if type(value) in _SAFE:
        return value
    if isinstance(value, torch.Tensor):
        return on_tensor(value)
    if isinstance(value, np.generic):
        return _plain(value.item(), other, on_tensor)
    if isinstance(value, Mapping):
        items = {_plain(key, other, on_tensor): _plain(item, other, on_tensor) for key, item in value.items()}
        if type(value) not in (OrderedDict, Counter):
            return items
        kept = type(value)(items)  # type: ignore[call-arg]
        vars(kept).update(vars(value))  # A state dict carries its layers' versions in an attribute.
        return kept
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(_plain(item, other, on_tensor) for item in value)
    replacement = other(value)
    return value if replacement is value else _plain(replacement, other, on_tensor)


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, range | frozenset):
        return list(value)
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Namespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    return "".join(str(value)) if isinstance(value, str | os.PathLike) else repr(value)


def _keep(value: Any) -> Any:
    # State is never turned into text: that would load without complaint and resume wrongly.
    warnings.warn(
        f"The checkpoint's state holds a {type(value).__qualname__}, so it will need weights_only=False to "
        "load. Return only tensors and plain values from state_dict and get_extra_state.",
        stacklevel=2,
    )
    return value


def plain_checkpoint(
    checkpoint: Mapping[str, Any], on_tensor: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
) -> dict[str, Any]:
    """A copy of the containers, with each tensor passed through `on_tensor`. Odd objects in `meta` become text."""
    return {
        key: _plain(part, _describe if key == "meta" else _keep, on_tensor)
        for key, part in checkpoint.items()
    }
