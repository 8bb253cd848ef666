"""The backward pass and the optimizer's step, with clipping, accumulation and mixed precision."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.batchnorm import _BatchNorm

from loggers.errors import ArgumentError
from loggers.hooks.hook import Hook
from runner.arguments import argument_names, check, mapping, number, one_of, reject_unknown, whole_number
from runner.models import device_of, unwrap
from runner.param_groups import all_groups, named_optimizers
from runner.registry import HOOKS
from runner.sharding import all_finite, is_dtensor, laid_out_like, whole


@HOOKS.register_module()
class OptimizerHook(Hook):
    """`grad_clip` holds the arguments of torch's `clip_grad_norm_`. Every optimizer of a dict is stepped.

    `skip_nonfinite` drops an update whose gradients are not finite, at the cost of a wait for the GPU.
    """

    def __init__(
        self,
        grad_clip: Mapping[str, Any] | None = None,
        detect_anomalous_params: bool = False,
        skip_nonfinite: bool = False,
        **unknown: Any,
    ) -> None:
        reject_unknown(type(self).__name__, unknown, argument_names(type(self)))
        self.grad_clip = None if grad_clip is None else mapping("grad_clip", grad_clip)
        if self.grad_clip is not None:
            reject_unknown(
                "grad_clip", self.grad_clip, ("max_norm", "norm_type", "error_if_nonfinite", "foreach")
            )
            check("max_norm" in self.grad_clip, "grad_clip needs max_norm, as in dict(max_norm=35).")
        self.detect_anomalous_params = detect_anomalous_params
        self.skip_nonfinite = skip_nonfinite

    def before_run(self, runner: Any) -> None:
        check(runner.optimizer is not None, f"{type(self).__name__} needs the runner to have an optimizer.")

    def after_train_iter(self, runner: Any) -> None:
        self.zero_grad(runner)
        self.backward(runner, self._loss(runner))
        self.update(runner)

    def zero_grad(self, runner: Any) -> None:
        for optimizer in named_optimizers(runner.optimizer).values():
            optimizer.zero_grad()

    def backward(self, runner: Any, loss: Tensor) -> None:
        torch.autograd.backward(loss)

    def update(self, runner: Any) -> None:
        self._clip(runner)
        if self.skip_nonfinite and not _grads_are_finite(runner.optimizer):
            runner.logger.warning(
                "Iteration %d made no update: its gradients are not finite.", runner.iter + 1
            )
            return
        for optimizer in named_optimizers(runner.optimizer).values():
            optimizer.step()

    def clip_grads(self, params: Iterable[Tensor]) -> Tensor | None:
        """Clip, and return the norm from before."""
        with_grad = [param for param in params if param.requires_grad and param.grad is not None]
        return nn.utils.clip_grad_norm_(with_grad, **self.grad_clip) if with_grad and self.grad_clip else None

    def detect_anomalous_parameters(self, loss: Tensor, runner: Any) -> None:
        """Name the parameters that have no part in `loss`."""
        seen: set[Any] = set()
        waiting: list[Any] = [loss.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in seen:
                seen.add(node)
                waiting.extend(parent for parent, _ in node.next_functions)
        used = {id(node.variable) for node in seen if hasattr(node, "variable")}
        for name, param in unwrap(runner.model).named_parameters():
            if param.requires_grad and id(param) not in used:
                runner.logger.error("%s with shape %s is not in the computational graph", name, param.size())

    def _loss(self, runner: Any) -> Tensor:
        loss = runner.outputs.get("loss")
        if not (isinstance(loss, Tensor) and loss.requires_grad):
            raise ArgumentError(
                f"{type(self).__name__} needs train_step to return a 'loss' that is a tensor with a graph. "
                "If train_step makes its own update, register no optimizer hook."
            )
        if self.detect_anomalous_params:
            self.detect_anomalous_parameters(loss, runner)
        return loss if loss.numel() == 1 else loss.mean()

    def _clip(self, runner: Any) -> None:
        if self.grad_clip is not None and (norm := self.clip_grads(runner.model.parameters())) is not None:
            runner.log_buffer.update({"grad_norm": whole(norm)}, runner.outputs.get("num_samples", 1))


def _parameters(optimizer: Any) -> list[Tensor]:
    return [param for group in all_groups(optimizer) for param in group["params"]]


def _grads_are_finite(optimizer: Any) -> bool:
    grads = [param.grad for param in _parameters(optimizer) if param.grad is not None]
    if any(map(is_dtensor, grads)):
        return all_finite(grads)
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    return bool(nn.utils.get_total_norm(dense, float("inf")).isfinite())


@HOOKS.register_module()
class GradientCumulativeOptimizerHook(OptimizerHook):
    """One update for every `cumulative_iters` batches, from the mean of their gradients."""

    def __init__(self, cumulative_iters: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cumulative_iters = whole_number("cumulative_iters", cumulative_iters)
        self._runner: Any = None

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        self._runner = runner
        self.zero_grad(runner)
        if self.cumulative_iters > 1 and any(
            isinstance(layer, _BatchNorm) for layer in runner.model.modules()
        ):
            runner.logger.warning("BatchNorm sees one small batch at a time, whatever cumulative_iters is.")

    def after_train_iter(self, runner: Any) -> None:
        size = self.cumulative_iters
        if runner.max_iters is not None:  # The run's last group may be short.
            size = min(size, runner.max_iters - runner.iter // size * size)
        self.backward(runner, self._loss(runner) / size)
        if self.every_n_iters(runner, self.cumulative_iters) or self.is_last_iter(runner):
            self.update(runner)
            self.zero_grad(runner)

    def state_dict(self) -> dict[str, Any]:
        params = [] if self._runner is None else _parameters(self._runner.optimizer)
        grads = {index: param.grad for index, param in enumerate(params) if param.grad is not None}
        return {**super().state_dict(), "grads": grads}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for index, param in enumerate(_parameters(self._runner.optimizer)):
            grad = state["grads"].get(index)
            param.grad = None if grad is None else laid_out_like(grad, param).to(param.device)


@HOOKS.register_module()
class Fp16OptimizerHook(OptimizerHook):
    """Runs the train and val steps under autocast, in `dtype` "float16" or "bfloat16".

    `loss_scale` is a fixed number, "dynamic", or a dict of `GradScaler`'s arguments. bfloat16 needs none.
    DDP reduces the gradients, so `coalesce`, `bucket_size_mb` and `distributed` have no effect.
    """

    def __init__(
        self,
        grad_clip: Mapping[str, Any] | None = None,
        coalesce: bool = True,
        bucket_size_mb: int = -1,
        loss_scale: float | str | Mapping[str, Any] = 512.0,
        distributed: bool = True,
        dtype: str | torch.dtype = "float16",
        **kwargs: Any,
    ) -> None:
        super().__init__(grad_clip, **kwargs)
        dtypes = {
            "float16": torch.float16,
            "fp16": torch.float16,
            "bfloat16": torch.bfloat16,
            "bf16": torch.bfloat16,
        }
        self.dtype = dtypes[one_of("dtype", str(dtype).removeprefix("torch."), dtypes)]
        self._scale_update_param: float | None = None
        """The fixed scale, under the name by which mmcv's subclasses pass it to `loss_scaler.update`."""
        self._scaler_options: dict[str, Any] = {}
        if isinstance(loss_scale, Mapping):
            reject_unknown("loss_scale", loss_scale, argument_names(GradScaler) - {"device"})
            self._scaler_options = dict(loss_scale)
        elif isinstance(loss_scale, str):
            one_of("loss_scale", loss_scale, ("dynamic",))
        else:
            self._scale_update_param = number("loss_scale", loss_scale, 0, strict=True)
            self._scaler_options = {"init_scale": self._scale_update_param}
        self._scaler_options.setdefault("enabled", self.dtype is torch.float16)
        self.loss_scaler = GradScaler("cpu", **self._scaler_options)

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        device = device_of(runner.model).type
        self.loss_scaler = GradScaler(device, **self._scaler_options)
        runner.step_contexts.append(partial(torch.autocast, device, self.dtype))

    def backward(self, runner: Any, loss: Tensor) -> None:
        super().backward(runner, self.loss_scaler.scale(loss))

    def update(self, runner: Any) -> None:
        scaler = self.loss_scaler
        if not scaler.is_enabled():
            super().update(runner)
            return
        optimizers = [
            optimizer
            for optimizer in named_optimizers(runner.optimizer).values()
            if any(param.grad is not None for param in _parameters(optimizer))
        ]
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        self._clip(runner)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update(self._scale_update_param)

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"]["fp16"] = {"loss_scaler": self.loss_scaler.state_dict()}

    def after_resume(self, runner: Any) -> None:
        # Kept where mmcv keeps it, so that one path reads both its checkpoints and ours.
        saved = runner.resumed.meta.get("fp16", {}).get("loss_scaler")
        if saved and "scale" in saved:
            self.loss_scaler.load_state_dict(saved)


@HOOKS.register_module()
class GradientCumulativeFp16OptimizerHook(GradientCumulativeOptimizerHook, Fp16OptimizerHook):
    pass
