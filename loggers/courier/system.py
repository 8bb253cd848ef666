"""CPU, memory and GPU figures, sampled in the courier so that the trainer does not pay for them."""

from __future__ import annotations

import os
import threading
from typing import Any

from loggers._util.notices import describe
from loggers.courier.protocol import Notice, Reporter, SystemSample
from loggers.errors import is_installed

_MB = 1 << 20


def sample_forever(interval: float, ended: threading.Event, report: Reporter) -> None:
    try:
        import psutil

        trainer, nvml = psutil.Process(os.getppid()), _open_nvml()
        psutil.cpu_percent(), trainer.cpu_percent()  # each call measures the time since the previous one
        while not ended.wait(interval) and trainer.is_running():
            values = {
                "cpu_percent": psutil.cpu_percent(),
                "memory_percent": psutil.virtual_memory().percent,
                "process_cpu_percent": trainer.cpu_percent(),
                "process_memory_mb": trainer.memory_info().rss / _MB,
            }
            report(SystemSample(values | (_sample_gpus(nvml) if nvml else {})))
    except Exception as error:
        report(Notice(f"system metrics stopped: {describe(error)}"))


def _open_nvml() -> Any:
    if not is_installed("pynvml"):
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return None  # a machine without a GPU
    return pynvml


def _sample_gpus(nvml: Any) -> dict[str, float]:
    values = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        device = nvml.nvmlDeviceGetHandleByIndex(index)
        values[f"gpu{index}_percent"] = float(nvml.nvmlDeviceGetUtilizationRates(device).gpu)
        values[f"gpu{index}_memory_mb"] = nvml.nvmlDeviceGetMemoryInfo(device).used / _MB
    return values
