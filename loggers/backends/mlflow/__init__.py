"""MLflow as a destination."""

from loggers.backends.mlflow.backend import MlflowBackend
from loggers.backends.mlflow.runs import STATUS

__all__ = ["STATUS", "MlflowBackend"]
