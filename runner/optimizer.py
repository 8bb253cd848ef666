"""Building an optimizer from a config."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from runner.arguments import check, mapping, reject_unknown
from runner.models import unwrap
from runner.registry import OPTIMIZER_BUILDERS, OPTIMIZERS

_NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_DECAY_KEYS = ("bias_decay_mult", "norm_decay_mult", "dwconv_decay_mult")
_PARAMWISE_KEYS = ("custom_keys", "bias_lr_mult", "dcn_offset_lr_mult", "bypass_duplicate", *_DECAY_KEYS)

for _name, _class in vars(torch.optim).items():
    if isinstance(_class, type) and issubclass(_class, torch.optim.Optimizer) and _name != "Optimizer":
        OPTIMIZERS.register_module(_name, module=_class)


@OPTIMIZER_BUILDERS.register_module()
class DefaultOptimizerConstructor:
    """With `paramwise_cfg`, each parameter gets a group of its own, in the model's order."""

    def __init__(
        self, optimizer_cfg: Mapping[str, Any], paramwise_cfg: Mapping[str, Any] | None = None
    ) -> None:
        self.optimizer_cfg = mapping("The optimizer's config", optimizer_cfg)
        self.paramwise_cfg = mapping("paramwise_cfg", paramwise_cfg or {})
        self.base_lr = self.optimizer_cfg.get("lr")
        self.base_wd = self.optimizer_cfg.get("weight_decay")
        if type(self).add_params is DefaultOptimizerConstructor.add_params:
            self._check_paramwise_cfg()

    def _check_paramwise_cfg(self) -> None:
        reject_unknown("paramwise_cfg", self.paramwise_cfg, _PARAMWISE_KEYS)
        keys = set(self.paramwise_cfg)
        for name, options in mapping("custom_keys", self.paramwise_cfg.get("custom_keys", {})).items():
            keys.update(mapping(f"custom_keys[{name!r}]", options))
        for suffix, argument, base in (
            ("decay_mult", "weight_decay", self.base_wd),
            ("lr_mult", "lr", self.base_lr),
        ):
            check(
                base is not None or not any(key.endswith(suffix) for key in keys),
                f"paramwise_cfg has a {suffix}, so the optimizer's config needs {argument} to multiply.",
            )

    def add_params(self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "") -> None:
        """Append the groups of `module`. A shared parameter is added once, under its first name."""
        modules = dict(module.named_modules(prefix=prefix))
        for name, parameter in module.named_parameters(prefix=prefix):
            options = self._options(name, modules) if parameter.requires_grad else {}
            params.append({"params": [parameter], **options})

    def _options(self, name: str, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
        custom = self.paramwise_cfg.get("custom_keys", {})
        # The leading dot lets a key such as ".bias" match at the top level too.
        matches = sorted((key for key in custom if key in f".{name}"), key=lambda key: (-len(key), key))
        options = dict(custom[matches[0]]) if matches else self._multipliers(name, modules)
        lr_mult, decay_mult = options.pop("lr_mult", None), options.pop("decay_mult", None)
        if lr_mult is not None:
            options["lr"] = self.base_lr * lr_mult
        if decay_mult is not None:
            options["weight_decay"] = self.base_wd * decay_mult
        return options

    def _multipliers(self, name: str, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
        path, _, leaf = name.rpartition(".")
        owner = modules[path]
        is_offset = path.rpartition(".")[2] == "conv_offset" and isinstance(owner, nn.Conv2d)
        lr_key = decay_key = ""
        if isinstance(owner, _NORMS):
            decay_key = "norm_decay_mult"
        elif is_offset:
            lr_key = "dcn_offset_lr_mult"
        elif leaf == "bias":
            lr_key, decay_key = "bias_lr_mult", "bias_decay_mult"
        if isinstance(owner, nn.Conv2d) and owner.in_channels == owner.groups:
            decay_key = "dwconv_decay_mult"
        return {"lr_mult": self.paramwise_cfg.get(lr_key), "decay_mult": self.paramwise_cfg.get(decay_key)}

    def __call__(self, model: nn.Module) -> Any:
        module = unwrap(model)
        params: list[Any] = []
        if self.paramwise_cfg:
            self.add_params(params, module)
        else:
            params.extend(module.parameters())
        return OPTIMIZERS.build({**self.optimizer_cfg, "params": params})


def build_optimizer_constructor(cfg: Mapping[str, Any]) -> Any:
    return OPTIMIZER_BUILDERS.build(cfg)


def build_optimizer(model: nn.Module, cfg: Mapping[str, Any]) -> Any:
    """`cfg` holds the optimizer's `type` and arguments, and optionally `paramwise_cfg` and `constructor`."""
    optimizer_cfg = mapping("The optimizer's config", cfg)
    kind = optimizer_cfg.pop("constructor", "DefaultOptimizerConstructor")
    paramwise_cfg = optimizer_cfg.pop("paramwise_cfg", None)
    constructor = {"type": kind, "optimizer_cfg": optimizer_cfg, "paramwise_cfg": paramwise_cfg}
    return build_optimizer_constructor(constructor)(model)
