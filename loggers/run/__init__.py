"""`Run`, and what it needs on the training thread."""

from loggers.run.run import Run, StrPath

__all__ = ["Run", "StrPath"]
