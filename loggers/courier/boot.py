"""Run by path, with `python -P`: loads the `loggers` that this file belongs to, whatever else has that name."""

import importlib.util
import sys
from pathlib import Path


def boot() -> None:
    spec = importlib.util.spec_from_file_location("loggers", Path(__file__).parents[1] / "__init__.py")
    if spec is None or spec.loader is None:
        raise ImportError(f"no loggers package around {__file__}")
    sys.modules["loggers"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    importlib.import_module("loggers.courier.process").main(
        report_fd=int(sys.argv[1]), trainer=int(sys.argv[2])
    )


if __name__ == "__main__":
    boot()
