"""Every built-in hook. Importing this package fills `HOOKS`."""

from loggers import (
    ClearMLLoggerHook,
    DvcliveLoggerHook,
    LoggerHook,
    MlflowLoggerHook,
    PaviLoggerHook,
    TensorboardLoggerHook,
    TextLoggerHook,
    WandbLoggerHook,
)
from loggers.hooks import LOGGER_HOOKS
from loggers.hooks.hook import Hook
from runner.hooks.checkpoint import CheckpointHook
from runner.hooks.debugging import AlertsHook, WatchHook
from runner.hooks.early_stopping import EarlyStoppingHook
from runner.hooks.ema import EMAHook
from runner.hooks.evaluation import DistEvalHook, EvalHook
from runner.hooks.lr_updater import (
    ChainLrUpdaterHook,
    CosineAnnealingCooldownLrUpdaterHook,
    CosineAnnealingLrUpdaterHook,
    CosineRestartLrUpdaterHook,
    CyclicLrUpdaterHook,
    ExpLrUpdaterHook,
    FixedLrUpdaterHook,
    FlatCosineAnnealingLrUpdaterHook,
    InverseSqrtLrUpdaterHook,
    InvLrUpdaterHook,
    LinearAnnealingLrUpdaterHook,
    LrUpdaterHook,
    OneCycleLrUpdaterHook,
    PolyLrUpdaterHook,
    StepLrUpdaterHook,
    WarmupStableDecayLrUpdaterHook,
    YOLOXLrUpdaterHook,
)
from runner.hooks.misc import (
    CheckInvalidLossHook,
    ClosureHook,
    DistSamplerSeedHook,
    EmptyCacheHook,
    IterTimerHook,
    SimSiamHook,
    SyncBuffersHook,
)
from runner.hooks.momentum_updater import (
    CosineAnnealingMomentumUpdaterHook,
    CyclicMomentumUpdaterHook,
    LinearAnnealingMomentumUpdaterHook,
    MomentumUpdaterHook,
    OneCycleMomentumUpdaterHook,
    StepMomentumUpdaterHook,
)
from runner.hooks.optimizer import (
    Fp16OptimizerHook,
    GradientCumulativeFp16OptimizerHook,
    GradientCumulativeOptimizerHook,
    OptimizerHook,
)
from runner.hooks.param_scheduler import ParamSchedulerHook
from runner.hooks.precise_bn import PreciseBNHook
from runner.hooks.profiler import ProfilerHook
from runner.registry import HOOKS

for _name, _class in LOGGER_HOOKS.items():
    HOOKS.register_module(_name, module=_class)

__all__ = [
    "HOOKS",
    "AlertsHook",
    "ChainLrUpdaterHook",
    "CheckInvalidLossHook",
    "CheckpointHook",
    "ClearMLLoggerHook",
    "ClosureHook",
    "CosineAnnealingCooldownLrUpdaterHook",
    "CosineAnnealingLrUpdaterHook",
    "CosineAnnealingMomentumUpdaterHook",
    "CosineRestartLrUpdaterHook",
    "CyclicLrUpdaterHook",
    "CyclicMomentumUpdaterHook",
    "DistEvalHook",
    "DistSamplerSeedHook",
    "DvcliveLoggerHook",
    "EMAHook",
    "EarlyStoppingHook",
    "EmptyCacheHook",
    "EvalHook",
    "ExpLrUpdaterHook",
    "FixedLrUpdaterHook",
    "FlatCosineAnnealingLrUpdaterHook",
    "Fp16OptimizerHook",
    "GradientCumulativeFp16OptimizerHook",
    "GradientCumulativeOptimizerHook",
    "Hook",
    "InvLrUpdaterHook",
    "InverseSqrtLrUpdaterHook",
    "IterTimerHook",
    "LinearAnnealingLrUpdaterHook",
    "LinearAnnealingMomentumUpdaterHook",
    "LoggerHook",
    "LrUpdaterHook",
    "MlflowLoggerHook",
    "MomentumUpdaterHook",
    "OneCycleLrUpdaterHook",
    "OneCycleMomentumUpdaterHook",
    "OptimizerHook",
    "ParamSchedulerHook",
    "PaviLoggerHook",
    "PolyLrUpdaterHook",
    "PreciseBNHook",
    "ProfilerHook",
    "SimSiamHook",
    "StepLrUpdaterHook",
    "StepMomentumUpdaterHook",
    "SyncBuffersHook",
    "TensorboardLoggerHook",
    "TextLoggerHook",
    "WandbLoggerHook",
    "WarmupStableDecayLrUpdaterHook",
    "WatchHook",
    "YOLOXLrUpdaterHook",
]
