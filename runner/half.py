"""mmcv's half-precision helpers, for scripts that use them outside the optimizer hooks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.arguments import number, one_of, whole_number
from runner.models import device_of, unwrap


@dataclass
class _AutocastForward:
    model: nn.Module
    __wrapped__: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device_of(self.model).type, torch.float16):
            return self.__wrapped__(*args, **kwargs)


def wrap_fp16_model(model: nn.Module) -> None:
    """Make `forward` run under float16 autocast. The weights stay as they are."""
    module = unwrap(model)
    if not isinstance(module.forward, _AutocastForward):
        module.forward = _AutocastForward(module, module.forward)


class LossScaler:
    """A loss scale to apply by hand. New code should use `torch.amp.GradScaler`."""

    def __init__(
        self,
        init_scale: float = 2**32,
        mode: str = "dynamic",
        scale_factor: float = 2.0,
        scale_window: int = 1000,
    ) -> None:
        self.cur_scale = number("init_scale", init_scale, 0, strict=True)
        self.mode = one_of("mode", mode, ("dynamic", "static"))
        self.scale_factor = number("scale_factor", scale_factor, 1)
        self.scale_window = whole_number("scale_window", scale_window)
        self.cur_iter, self.last_overflow_iter = 0, -1

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[torch.Tensor]) -> bool:
        return self.mode == "dynamic" and any(
            one.grad is not None and not one.grad.isfinite().all() for one in params
        )

    def update_scale(self, overflow: bool) -> None:
        """Shrink the scale after an overflow, and grow it after `scale_window` steps without one."""
        if self.mode == "static":
            return
        clean_steps = 0 if overflow else self.cur_iter - self.last_overflow_iter
        if clean_steps == 0:
            self.last_overflow_iter, self.cur_scale = (
                self.cur_iter,
                max(1.0, self.cur_scale / self.scale_factor),
            )
        elif clean_steps % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update({name: state_dict[name] for name in vars(self)})
