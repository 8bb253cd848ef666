"""One training run, configured as an mmcv user would."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hookline.demo.digits import DigitNet, make_loaders
from runner import EpochBasedRunner, Hook, build_optimizer, set_random_seed

BATCH_SIZE = 32
OPTIMIZER = {"type": "SGD", "lr": 0.02, "momentum": 0.9, "weight_decay": 5e-4}
SCHEDULES: dict[str, dict[str, dict[str, Any]]] = {
    "cyclic": {
        "lr_config": {"policy": "cyclic", "target_ratio": (4, 0.1), "cyclic_times": 3},
        "momentum_config": {"policy": "cyclic", "target_ratio": (0.85 / 0.9, 1), "cyclic_times": 3},
    },
    "warmup-cosine": {
        "lr_config": {
            "policy": "CosineAnnealing",
            "by_epoch": False,
            "min_lr": 2e-7,
            "warmup": "linear",
            "warmup_iters": 40,
        },
        "momentum_config": {"policy": "CosineAnnealing", "by_epoch": False, "min_momentum": 0.8},
    },
    "one-cycle": {
        "lr_config": {"policy": "OneCycle", "max_lr": 0.1},
        "momentum_config": {"policy": "OneCycle"},
    },
}


@dataclass(frozen=True)
class Places:
    out: Path
    tracking_uri: str
    store: str


def train(name: str, epochs: int, places: Places, progress: Hook) -> None:
    set_random_seed(0)
    model, work_dir = DigitNet(), places.out / name
    work_dir.mkdir(parents=True, exist_ok=True)
    config = {"optimizer": OPTIMIZER, "batch_size": BATCH_SIZE, "epochs": epochs, **SCHEDULES[name]}
    runner = EpochBasedRunner(
        model,
        optimizer=build_optimizer(model, OPTIMIZER),
        work_dir=work_dir,
        logger=_file_logger(work_dir / "train.log"),
        meta={"config_dict": config},
        max_epochs=epochs,
    )
    hooks = [
        {"type": "TextLoggerHook"},
        {"type": "TensorboardLoggerHook"},
        {"type": "MlflowLoggerHook", "exp_name": "hookline-demo", "tracking_uri": places.tracking_uri},
        {"type": "WandbLoggerHook", "init_kwargs": {"project": "hookline-demo"}},
        {"type": "PaviLoggerHook", "store": places.store, "add_last_ckpt": True},
    ]
    runner.register_training_hooks(
        lr_config=SCHEDULES[name]["lr_config"],
        momentum_config=SCHEDULES[name]["momentum_config"],
        optimizer_config={"grad_clip": {"max_norm": 5}},
        checkpoint_config={"interval": 5, "max_keep_ckpts": 2},
        log_config={"interval": 5, "hooks": hooks},
    )
    runner.register_hook(progress)
    runner.run(make_loaders(BATCH_SIZE), [("train", 1), ("val", 1)])


def _file_logger(path: Path) -> logging.Logger:
    """The console belongs to the progress bar."""
    logger = logging.Logger(path.parent.name, logging.INFO)
    logger.addHandler(logging.FileHandler(path, encoding="utf-8"))
    return logger
