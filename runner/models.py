"""Reaching a user's model through DistributedDataParallel and torch.compile."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from loggers._util.models import layers_of
from loggers._util.models import unwrap as unwrap
from runner.sharding import as_forward, is_fsdp


def find_ddp(model: nn.Module) -> DistributedDataParallel | None:
    return next((layer for layer in layers_of(model) if isinstance(layer, DistributedDataParallel)), None)


def call_step(model: nn.Module, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `train_step` or `val_step`. DDP and FSDP2 act only on what runs inside a `forward`."""
    module = model if hasattr(type(model), name) else unwrap(model)
    if is_fsdp(module):
        return as_forward(module, partial(getattr(module, name), batch, *args, **kwargs))
    if module is model or (ddp := find_ddp(model)) is None:
        return getattr(module, name)(batch, *args, **kwargs)
    attributes = vars(ddp.module)
    own_forward = attributes.get("forward")

    def restore() -> None:
        if own_forward is None:
            attributes.pop("forward", None)
        else:
            attributes["forward"] = own_forward

    def step(moved_batch: Any) -> Any:
        restore()  # The step calls the real `forward`.
        return getattr(ddp.module, name)(moved_batch, *args, **kwargs)

    attributes["forward"] = step
    try:
        return ddp(batch)
    finally:
        restore()


def device_of(model: nn.Module) -> torch.device:
    tensor = next(chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if tensor is None else tensor.device


def forward_batch(model: nn.Module, batch: Any) -> Any:
    """Run `forward` on the parts of a batch that it takes, leaving out labels that it has no place for."""
    module = unwrap(model)
    parameters = inspect.signature(module.forward).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    device = device_of(module)

    def move(value: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    args, kwargs = [], {}
    if isinstance(batch, Mapping):
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        kwargs = {key: move(value) for key, value in batch.items() if takes_any or key in parameters}
        if not kwargs:
            args = [batch]
    elif isinstance(batch, tuple | list):
        positional = [
            p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        required = sum(p.default is p.empty and p.name != "return_loss" for p in positional)
        args = [move(value) for value in batch[: max(required, 1)]]
    else:
        args = [move(batch)]
    if "return_loss" in parameters:
        kwargs["return_loss"] = False
    return module(*args, **kwargs)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, then each layer's own mode again: a frozen BN layer stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training
