"""Weights & Biases as a destination."""

from loggers.backends.wandb.backend import SUMMARIES, WandbBackend
from loggers.backends.wandb.content import without_references
from loggers.backends.wandb.sdk import EXIT_CODE, init_or_go_offline

__all__ = ["EXIT_CODE", "SUMMARIES", "WandbBackend", "init_or_go_offline", "without_references"]
