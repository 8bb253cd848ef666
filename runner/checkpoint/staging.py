"""Copying a checkpoint's tensors aside, so that training can go on while they are written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from runner.checkpoint.plain import plain_checkpoint


class Staging:
    """Host memory that is kept between saves: faulting in fresh pages costs more than the copy does."""

    def __init__(self) -> None:
        self._spare: dict[object, list[torch.Tensor]] = {}

    @torch.no_grad()
    def snapshot(self, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
        """A copy on the CPU, valid until the next call. Tied weights stay tied."""
        spare, self._spare = self._spare, {}
        copies: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        devices = set()

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.detach().to("cpu", copy=True)
            kind = (tensor.shape, tensor.stride(), tensor.dtype)
            key = (tensor.device, tensor.data_ptr(), kind)
            if key not in copies:
                if spare.get(kind):
                    target = spare[kind].pop()
                else:
                    target = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
                self._spare.setdefault(kind, []).append(target)
                copies[key] = (tensor, target.copy_(tensor, non_blocking=tensor.is_cuda))
                devices.add(tensor.device)
            return copies[key][1]

        snapshot = plain_checkpoint(checkpoint, copy)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return snapshot
